// Routing by URL fragment, and polling of the cameras' state.

import { fetchBody } from "./api.js";
import { getElement, renderList, setText } from "./dom.js";
import { pluralise } from "./format.js";
import { listenForPeriodChange } from "./period.js";
import { countConditions, getCameraStatus } from "./status.js";
import { renderAlerts, renderNotification } from "./views/alerts.js";
import { renderCamera } from "./views/camera.js";
import "./views/image.js";
import { renderOverview } from "./views/overview.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
const HTTP_UNAUTHORIZED = 401;

let state = { cameras: [], events: [], problems: [], isOnline: false };
let hasLoaded = false;
let responseTime = 0;

function parseRoute() {
  const [path, query] = location.hash.slice(2).split("?");
  const view = ["overview", "camera", "alerts", "image"].includes(path) ? path : "overview";
  const isImageOnly = hasLoaded && !state.cameras.length;
  return { view: isImageOnly ? "image" : view, cameraName: new URLSearchParams(query).get("name") };
}

function render() {
  const { view, cameraName } = parseRoute();
  for (const section of document.querySelectorAll("main > section")) section.hidden = !hasLoaded || section.id !== view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.views.split(" ").includes(view) ? "page" : null;
  }
  getElement("navigation").hidden = !state.cameras.length;
  renderList(getElement("problems"), "item-template", state.isOnline ? state.problems : [], setText);
  renderBadges();
  renderNotification(state);
  if (view === "overview") renderOverview(state);
  if (view === "camera") renderCamera(cameraName, state);
  if (view === "alerts") renderAlerts(state);
}

function renderBadges() {
  const statuses = state.cameras.map((camera) => getCameraStatus(camera, state.isOnline));
  const { alertCount, faultCount } = countConditions(statuses);
  setText(getElement("alert-badge"), alertCount ? String(alertCount) : "");
  setText(getElement("fault-badge"), faultCount ? String(faultCount) : "");
  const titleParts = [
    hasLoaded && !state.isOnline && "Offline",
    alertCount && `${alertCount} ${pluralise("alert", alertCount)}`,
    faultCount && `${faultCount} ${pluralise("fault", faultCount)}`,
    "headtally",
  ];
  document.title = titleParts.filter(Boolean).join(" · ");
}

async function pollState() {
  try {
    const response = await fetchBody("v1/cameras", { query: { history: false }, timeoutMs: POLL_TIMEOUT_MS });
    state = { ...response, cameras: response.cameras.map((camera, index) => ({ ...camera, index })), isOnline: true };
    [hasLoaded, responseTime] = [true, Date.now()];
    setText(getElement("offline"), "");
  } catch (error) {
    state.isOnline = false; // an old count must not appear current
    const message = error.status ? error.message : "The service does not respond, so no count is known.";
    setText(getElement("offline"), error.status === HTTP_UNAUTHORIZED ? "" : message);
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
  render();
}

addEventListener("hashchange", () => {
  scrollTo(0, 0);
  render();
});
// A phone suspends a background page, whose counts are then old.
document.addEventListener("visibilitychange", () => {
  state.isOnline &&= Date.now() - responseTime < POLL_INTERVAL_MS + POLL_TIMEOUT_MS;
  render();
});
listenForPeriodChange(render);
pollState();
