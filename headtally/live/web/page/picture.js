// A camera's last frame, labelled with its age.

import { fetchApi } from "./api.js";
import { cloneTemplate, getParts, isNearViewport, setText } from "./dom.js";
import { formatDuration } from "./format.js";

const LIVE_SECONDS = 5;
const PRELOAD_PIXELS = 200;

export class LivePicture {
  #root;
  #parts;
  #refreshSeconds;
  #maxSide;
  #frameTime = null; // on this browser's clock, in ms
  #requestTime = -Infinity;
  #isLoading = false;

  constructor(root, { refreshSeconds, maxSide }) {
    root.prepend(cloneTemplate("picture-template"));
    [this.#root, this.#parts] = [root, getParts(root.firstElementChild)];
    [this.#refreshSeconds, this.#maxSide] = [refreshSeconds, maxSide];
  }

  async update(camera, isCurrent, heatmap = false) {
    this.#renderAge(isCurrent);
    const isDue = performance.now() - this.#requestTime >= 1000 * this.#refreshSeconds;
    if (!camera.picture || this.#isLoading || !isDue || !isNearViewport(this.#root, PRELOAD_PIXELS)) return;
    [this.#isLoading, this.#requestTime] = [true, performance.now()];
    try {
      const { body, headers } = await fetchApi(`v1/cameras/${camera.index}/picture`, {
        query: { max_side: this.#maxSide, heatmap },
      });
      const previousUrl = this.#parts.image.src;
      this.#frameTime = Date.now() - 1000 * Number(headers.get("X-Frame-Age"));
      this.#parts.image.src = URL.createObjectURL(body);
      URL.revokeObjectURL(previousUrl);
    } catch {
      // The previous frame stays, and its label shows that it is old.
    }
    this.#isLoading = false;
    this.#renderAge(isCurrent);
  }

  #renderAge(isCurrent) {
    const hasFrame = this.#frameTime !== null;
    const age = (Date.now() - this.#frameTime) / 1000;
    const isLive = isCurrent && age < LIVE_SECONDS + this.#refreshSeconds;
    this.#parts.image.hidden = this.#parts.age.hidden = !hasFrame;
    this.#parts.placeholder.hidden = hasFrame;
    this.#root.classList.toggle("faded", hasFrame && !isCurrent);
    this.#parts.age.classList.toggle("live", isLive);
    if (hasFrame) setText(this.#parts.age, isLive ? "Live" : `Picture from ${formatDuration(age)} ago`);
  }
}
