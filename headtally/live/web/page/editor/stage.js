// The overlay on a picture: labelled polygons, and the corners of the polygon that is being edited.
// Coordinates are [x, y] in fractions of the picture's width and height.

import { getParts, renderList, setText } from "../dom.js";

const SNAP_PIXELS = 10;
const DRAG_THRESHOLD_PIXELS = 4;
const MIN_CORNERS = 3;
const ARROW_STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const toFraction = (value) => Number(Math.min(1, Math.max(0, value)).toFixed(4));
const listEdges = (corners) => corners.map((corner, index) => [corner, corners[(index + 1) % corners.length]]);

export class Stage {
  #root;
  #parts;
  #onChange;
  #shapes = [];
  #outline = { corners: [], closed: false };

  /** `onChange` receives the edited outline, `{corners, closed}`. */
  constructor(root, onChange) {
    [this.#root, this.#parts, this.#onChange] = [root, getParts(root), onChange];
    this.#parts.surface.addEventListener("click", (event) => this.#addCorner(event));
    // The stylesheet limits the picture's height through its width, so that the overlay stays aligned.
    root.parentElement.querySelector("img").addEventListener("load", ({ target }) => {
      root.parentElement.style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
    });
  }

  /** Each shape is `{polygon, label, colour, className}`. `outline` is null unless one is being edited. */
  render(shapes, outline) {
    [this.#shapes, this.#outline] = [shapes, outline ?? { corners: [], closed: false }];
    const { corners, closed } = this.#outline;
    renderList(this.#parts.shapes, "shape-template", shapes, renderShape);
    this.#parts.outline.setAttribute("points", (closed ? [...corners, corners[0]] : corners).join(" "));
    renderList(this.#parts.corners, "corner-template", corners, (node, [x, y], index) => {
      const closesPolygon = index === 0 && !closed && corners.length >= MIN_CORNERS;
      Object.assign(node.style, { left: `${100 * x}%`, top: `${100 * y}%` });
      node.classList.toggle("closes", closesPolygon);
      node.ariaLabel = closesPolygon ? "Close the shape" : `Corner ${index + 1}`;
      node.onpointerdown = (event) => this.#startDrag(node, index, event);
      node.onkeydown = (event) => this.#handleKey(index, event);
      node.ondblclick = () => this.#removeCorner(index);
    });
  }

  scrollIntoView() {
    this.#root.scrollIntoView({ block: "nearest" });
  }

  #addCorner(event) {
    const { corners, closed } = this.#outline;
    const corner = this.#snapCorner(event);
    const index = closed ? findNearestEdge(corners, corner, this.#root.getBoundingClientRect()) + 1 : corners.length;
    this.#onChange({ corners: corners.toSpliced(index, 0, corner), closed });
  }

  #moveCorner(index, corner) {
    this.#onChange({ corners: this.#outline.corners.with(index, corner), closed: this.#outline.closed });
  }

  #removeCorner(index) {
    const { corners, closed } = this.#outline;
    // A double click on the first corner closes the polygon, and must not then remove that corner.
    if (index > 0 && closed && corners.length > MIN_CORNERS) {
      this.#onChange({ corners: corners.toSpliced(index, 1), closed });
    }
  }

  #closeAtCorner(index) {
    const { corners } = this.#outline;
    if (index === 0 && corners.length >= MIN_CORNERS) this.#onChange({ corners, closed: true });
  }

  #startDrag(node, index, start) {
    let hasMoved = false;
    node.setPointerCapture(start.pointerId);
    node.onpointermove = (event) => {
      hasMoved ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > DRAG_THRESHOLD_PIXELS;
      if (hasMoved) this.#moveCorner(index, this.#snapCorner(event));
    };
    node.onpointerup = () => hasMoved || this.#closeAtCorner(index);
    node.onlostpointercapture = () => (node.onpointermove = node.onpointerup = null);
  }

  #handleKey(index, event) {
    const step = ARROW_STEPS[event.key];
    const corner = this.#outline.corners[index];
    if (step)
      this.#moveCorner(
        index,
        corner.map((value, axis) => toFraction(value + 0.005 * step[axis])),
      );
    else if (event.key === "Enter") this.#closeAtCorner(index);
    else if (event.key === "Delete") this.#removeCorner(index);
    else return;
    event.preventDefault();
  }

  // A corner near the border or near another polygon's corner snaps to it, so that zones can partition a frame.
  #snapCorner(event) {
    const box = this.#parts.surface.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const isNear = ([u, v]) => Math.hypot(u * box.width - x, v * box.height - y) < SNAP_PIXELS;
    const snapToBorder = (offset, length) =>
      offset < SNAP_PIXELS ? 0 : offset > length - SNAP_PIXELS ? 1 : toFraction(offset / length);
    const existingCorner = this.#shapes.flatMap((shape) => shape.polygon).find(isNear);
    return existingCorner ?? [snapToBorder(x, box.width), snapToBorder(y, box.height)];
  }
}

function renderShape(node, { polygon, label, colour, className }) {
  const [x, y] = findLabelPosition(polygon);
  node.className = `shape ${className}`;
  node.style.setProperty("--colour", colour);
  node.parts.polygon.setAttribute("points", polygon.join(" "));
  setText(node.parts.label, label);
  const centreWithinPicture = (fraction, unit) =>
    `clamp(${-100 * fraction}${unit}, -50%, ${100 - 100 * fraction}${unit} - 100%)`;
  const translate = `${centreWithinPicture(x, "cqw")} ${centreWithinPicture(y, "cqh")}`;
  Object.assign(node.parts.label.style, { left: `${100 * x}%`, top: `${100 * y}%`, translate });
}

/** The middle of the widest interior span at half height. A concave polygon's centroid may be outside it. */
function findLabelPosition(polygon) {
  const heights = polygon.map(([, y]) => y);
  const y = (Math.min(...heights) + Math.max(...heights)) / 2;
  const crossings = listEdges(polygon)
    .filter(([start, end]) => start[1] > y !== end[1] > y)
    .map(([[x0, y0], [x1, y1]]) => x0 + ((y - y0) / (y1 - y0)) * (x1 - x0))
    .sort((a, b) => a - b);
  let [left, right] = crossings;
  for (let index = 2; index < crossings.length; index += 2) {
    if (crossings[index + 1] - crossings[index] > right - left) [left, right] = crossings.slice(index);
  }
  return [(left + right) / 2, y];
}

/** The index of the edge whose length in pixels grows least if it is routed through `point`. */
function findNearestEdge(corners, point, { width, height }) {
  const measure = (a, b) => Math.hypot((a[0] - b[0]) * width, (a[1] - b[1]) * height);
  const detours = listEdges(corners).map(([a, b]) => measure(a, point) + measure(point, b) - measure(a, b));
  return detours.indexOf(Math.min(...detours));
}
