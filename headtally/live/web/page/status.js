// The state of one camera as the page shows it. A fault and a crowd are separate conditions.

import { describeFault, describeThreshold, formatInterval, formatNumber } from "./format.js";
import { renderList, setText } from "./dom.js";

export const getCameraLink = (name) => `#/camera?${new URLSearchParams({ name })}`;

/** Return `{kind, label, row, fault, firing}`. `row` is null unless its count is current. */
export function getCameraStatus(camera, isOnline) {
  if (!isOnline) return { kind: "unknown", label: "Unknown", row: null, fault: null, firing: [] };
  const firing = camera.alerts.filter((alert) => alert.firing && alert.kind === "threshold");
  if (!camera.row) return { kind: "unknown", label: "Connecting", row: null, fault: null, firing };
  if (camera.row.count === null || camera.stale) {
    const { error } = camera.row;
    const fault = { ...describeFault(error ? camera.fault : "stale"), error };
    return { kind: "fault", label: "Camera fault", row: null, fault, firing };
  }
  const alertLabel = firing.some((alert) => alert.above != null) ? "Crowded" : "Too few people";
  const [kind, label] = firing.length ? ["alert", alertLabel] : ["normal", "Counting"];
  return { kind, label, row: camera.row, fault: null, firing };
}

export const countConditions = (statuses) => ({
  alertCount: statuses.flatMap(({ firing }) => firing).length,
  faultCount: statuses.filter(({ fault }) => fault).length,
});

/** Fill a clone of `reading-template` with a row's count, interval and warning. */
export function renderCount(parts, row) {
  const interval = formatInterval(row?.low, row?.high);
  setText(parts.count, formatNumber(row?.count));
  setText(parts.unit, row ? (Math.round(row.count) === 1 ? "person" : "people") : "no count");
  setText(parts.interval, interval && `likely ${interval} (90% interval)`);
  setText(parts.warning, row?.warning);
}

export function renderStatus(parts, { kind, label, row, fault, firing }) {
  renderCount(parts, row);
  parts.status.dataset.kind = kind;
  setText(parts.status, label);
  parts.fault.hidden = !fault;
  setText(parts.faultTitle, fault?.title);
  setText(parts.faultAdvice, fault?.advice);
  setText(parts.faultError, fault?.error);
  renderList(parts.firingList, "item-template", firing, (node, alert) => {
    setText(node, `${row ? "" : "At the last count: "}${describeThreshold(alert)}`);
  });
}
