// Counting of an uploaded image. Zones are saved first and counted afterwards, so a recount cannot lose an edit.

import { fetchBody, showProgress } from "../api.js";
import { cloneTemplate, getElement, getParts, listenForFile, setText } from "../dom.js";
import { ShapeEditor } from "../editor/shapes.js";
import { ImageStore } from "../editor/stores.js";
import { renderCount } from "../status.js";

const COUNT_TIMEOUT_MS = 600_000;

const root = getElement("image");
root.querySelector("[data-part=reading]").append(cloneTemplate("reading-template"));
const parts = getParts(root);
const store = new ImageStore(countImage);
const editor = new ShapeEditor(store, ["zones"], parts);
let [imageFile, latestRequestId] = [null, 0];

function openImage(file) {
  imageFile = file;
  parts.image.hidden = true;
  location.hash = "#/image";
  renderRow(null);
  countImage();
}

async function countImage() {
  editor.showCounts(null); // a zone's previous count is not that of its new polygon
  parts.workspace.hidden &&= !imageFile;
  if (!imageFile) return;
  const { zones } = store.setup;
  const body = new FormData();
  body.append("file", imageFile);
  if (zones.length) body.append("zones", new Blob([JSON.stringify({ zones })]));
  const query = { heatmap: true, confidence: parts.confidence.checked, points: parts.points.checked };
  const requestId = ++latestRequestId;
  const request = fetchBody("v1/count", { method: "POST", body, query, timeoutMs: COUNT_TIMEOUT_MS });
  const row = await showProgress("Counting…", request).catch((error) => ({ error: error.message }));
  if (requestId !== latestRequestId) return;
  if (!row.error) [parts.image.src, parts.image.hidden] = [row.heatmap, false];
  renderRow(row.error ? null : row);
  setText(parts.imageError, row.error && `${imageFile.name}: ${row.error}`);
}

function renderRow(row) {
  setText(parts.imageError, "");
  setText(parts.source, imageFile?.name ?? "No image is open");
  parts.placeholder.hidden = !parts.image.hidden;
  renderCount(parts, row);
  parts.heads.parentElement.setAttribute("viewBox", `0 0 ${row?.width ?? 1} ${row?.height ?? 1}`);
  parts.heads.setAttribute("d", (row?.points ?? []).map(([x, y]) => `M${x} ${y}h0`).join(""));
  editor.showCounts(row);
}

listenForFile(parts.imageFile, openImage);
parts.choose.addEventListener("click", () => parts.imageFile.click());
parts.options.addEventListener("change", countImage);
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) openImage(event.dataTransfer.files[0]);
});

parts.workspace.hidden = !store.setup.zones.length && !editor.hasDraft;
renderRow(null);
