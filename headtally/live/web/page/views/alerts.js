// The list of recent alerts, and the notification that announces a new one in every view.

import { fetchBody } from "../api.js";
import { getElement, getParts, renderList, setText } from "../dom.js";
import { runAction } from "../editor/draft.js";
import { describeFault, describeThreshold, formatQuantity, formatTime } from "../format.js";
import { getCameraLink } from "../status.js";

const notification = getElement("notification");
const notificationParts = getParts(notification);
let events = [];
// Kept for the tab's lifetime, so that a reload neither repeats a notification nor drops one.
let seenIds = JSON.parse(sessionStorage.getItem("seen-alerts"));

const isFaultEvent = (event) => !("value" in event);

function describeEvent(event) {
  const isFiring = event.state === "firing";
  if (isFaultEvent(event)) {
    return isFiring
      ? { kind: "fault", label: "Camera fault", text: describeFault(event.reason).title }
      : { kind: "normal", label: "Cleared", text: `Camera fault${event.reason ? ` (${event.reason})` : " is over"}` };
  }
  const detail = event.value === null ? event.reason : `counted ${formatQuantity(event.value, event.on)}`;
  const text = `${describeThreshold({ ...event, name: event.alert })} (${detail})`;
  return isFiring ? { kind: "alert", label: "Alert", text } : { kind: "normal", label: "Cleared", text };
}

function markEventsSeen() {
  seenIds = events.map((event) => event.id);
  sessionStorage.setItem("seen-alerts", JSON.stringify(seenIds));
  notification.hidden = true;
}

export function renderNotification(state) {
  if (!state.isOnline) return;
  events = state.events;
  if (seenIds === null) markEventsSeen();
  const unseenEvents = events.filter((event) => event.state === "firing" && !seenIds.includes(event.id));
  // A crowd takes priority over a newer fault.
  const event = unseenEvents.find((other) => !isFaultEvent(other)) ?? unseenEvents[0];
  notification.hidden = !event;
  if (!event) return;
  const { kind, label, text } = describeEvent(event);
  const latestEvent = events.find(({ source, alert }) => source === event.source && alert === event.alert);
  const notes = [formatTime(event.time)];
  if (latestEvent.state === "cleared") notes.push("since cleared");
  if (unseenEvents.length > 1) notes.push(`and ${unseenEvents.length - 1} more`);
  notification.dataset.kind = kind;
  notificationParts.link.href = unseenEvents.length > 1 ? "#/alerts" : getCameraLink(event.source);
  setText(notificationParts.title, `${label}: ${event.source}`);
  setText(notificationParts.text, text);
  setText(notificationParts.notes, notes.join(", "));
}

export function renderAlerts(state) {
  getElement("no-events").hidden = state.events.length > 0;
  renderList(getElement("events"), "event-template", state.events, ({ parts }, event) => {
    const { kind, label, text } = describeEvent(event);
    parts.status.dataset.kind = kind;
    parts.camera.href = getCameraLink(event.source);
    parts.snapshot.hidden = !event.snapshot;
    parts.snapshot.onclick = () => runAction("Loading…", parts.error, showSnapshot(event));
    setText(parts.status, label);
    setText(parts.camera, event.source);
    setText(parts.text, text);
    setText(parts.time, formatTime(event.time));
  });
}

async function showSnapshot(event) {
  const blob = await fetchBody(`v1/snapshots/${encodeURIComponent(event.snapshot)}`);
  const { image, caption } = getParts(getElement("snapshot"));
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
  setText(caption, `${event.source}, ${formatTime(event.time)}`);
  getElement("snapshot").showModal();
}

notificationParts.dismiss.addEventListener("click", markEventsSeen);
notificationParts.link.addEventListener("click", markEventsSeen);
