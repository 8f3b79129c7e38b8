// One camera: its live picture with the editors, and its chart.

import { fetchBody } from "../api.js";
import { Chart } from "../chart.js";
import { cloneTemplate, getElement, getParts, setText } from "../dom.js";
import { runAction } from "../editor/draft.js";
import { ShapeEditor } from "../editor/shapes.js";
import { CameraStore } from "../editor/stores.js";
import { ThresholdEditor } from "../editor/thresholds.js";
import { mountPeriodForm } from "../period.js";
import { LivePicture } from "../picture.js";
import { getCameraStatus, renderStatus } from "../status.js";

const container = getElement("camera");
const views = new Map();

class CameraView {
  node = cloneTemplate("camera-template");

  constructor(name) {
    this.node.querySelector("[data-part=reading]").append(cloneTemplate("reading-template"));
    this.parts = getParts(this.node);
    setText(this.parts.title, name);
    this.store = new CameraStore(name, () => [this.shapes, this.thresholds].forEach((editor) => editor.render()));
    this.picture = new LivePicture(this.parts.stage, { refreshSeconds: 0.5, maxSide: 1920 });
    this.shapes = new ShapeEditor(this.store, ["zones", "masks"], this.parts);
    this.thresholds = new ThresholdEditor(this.store, this.parts.thresholds);
    this.chart = new Chart(this.parts.chart);
    this.parts.acceptView.addEventListener("click", () => {
      const request = fetchBody("v1/setup/accept-view", { method: "POST", query: { camera: name } });
      runAction("Saving…", this.parts.acceptError, request);
    });
  }

  render(camera, { time, isOnline, pictures }) {
    const status = getCameraStatus(camera, isOnline);
    const { name, backend, precision, scale } = camera.model;
    const isSynchronised = camera.revision === this.store.setup.revision;
    // A failure is shown by the offline notice, and the next poll retries.
    if (isOnline && !isSynchronised) this.store.synchronise().catch(() => {});
    mountPeriodForm(this.parts.period);
    renderStatus(this.parts, status);
    setText(this.parts.model, `${name} on ${backend} (${precision}), scale ${scale}, every ${camera.every} s`);
    this.parts.picturesOff.hidden = pictures;
    this.parts.heatmap.parentElement.hidden = !pictures;
    this.parts.acceptView.hidden = !status.fault || camera.fault !== "moved";
    this.picture.update(camera, Boolean(status.row), this.parts.heatmap.checked);
    this.shapes.showCounts(
      status.row,
      status.firing.map((alert) => alert.zone),
    );
    this.thresholds.showStates(isOnline && isSynchronised ? camera.alerts : []);
    if (isOnline) this.chart.update(camera, time);
  }
}

export function renderCamera(name, state) {
  const camera = state.cameras.find((other) => other.name === name);
  if (camera && !views.has(name)) views.set(name, new CameraView(name));
  const view = camera && views.get(name);
  const content = container.lastElementChild;
  getElement("camera-missing").hidden = Boolean(camera) || !state.isOnline;
  if (content.firstElementChild !== view?.node) content.replaceChildren(...(view ? [view.node] : []));
  view?.render(camera, state);
}
