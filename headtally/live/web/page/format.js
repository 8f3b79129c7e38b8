// Numbers, times, faults and alerts as text for the user.

const FAULT_TEXTS = new Map(
  Object.entries({
    dead: ["No picture from the camera", "Check its power and its network cable."],
    frozen: ["The picture is frozen", "Restart the camera or its recorder."],
    blinded: ["The camera cannot see", "It is too dark, dazzled, covered or out of focus."],
    moved: ["The camera was turned", "Turn it back, or accept the new view and check its zones."],
    damaged: ["The picture is damaged", "Check the network between the camera and this computer."],
    stale: ["No recent count", "The last count is too old to show."],
    failed: ["Counting failed", "See the service's log."],
  }),
);
// Red and amber are reserved for alerts and faults.
const ZONE_COLOURS = ["#0d9488", "#9333ea", "#4d8f0b", "#0284c7", "#c026a3", "#8a6a4a", "#6366f1", "#64748b"];

export const WHOLE_VIEW = "Whole view";

export const getZoneColour = (index) => ZONE_COLOURS[index % ZONE_COLOURS.length];

export const formatNumber = (value, digits = 0) =>
  value == null ? "–" : value.toLocaleString(undefined, { maximumFractionDigits: digits });

export const formatInterval = (low, high) => (low == null ? "" : `${formatNumber(low)}–${formatNumber(high)}`);

export const formatTime = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const pluralise = (noun, count) => (count === 1 ? noun : `${noun}s`);

export const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function formatQuantity(value, on) {
  if (on === "density") return `${formatNumber(value, 2)} people per m²`;
  return `${formatNumber(value, 1)} ${value === 1 ? "person" : "people"}`;
}

/** Describe a threshold rule, an alert's state or an alert event: "Queue: more than 12 people". */
export function describeThreshold({ name, zone, on, above, below }) {
  const condition =
    above == null ? `fewer than ${formatQuantity(below, on)}` : `more than ${formatQuantity(above, on)}`;
  const hasCustomName = name && !/(^|: )(count|density) (above|below) \S+$/.test(name);
  return `${hasCustomName ? `${name} – ` : ""}${zone ?? WHOLE_VIEW}: ${condition}`;
}

/** Return `{title, advice}` for a fault's kind, or for an error that starts with "kind:". */
export function describeFault(kindOrError) {
  const [title, advice] = FAULT_TEXTS.get(kindOrError?.split(":")[0]) ?? FAULT_TEXTS.get("failed");
  return { title, advice };
}

/** Read `table[name]`. A zone may be called "constructor" or "__proto__". */
export const getZoneValue = (table, name) => (table && Object.hasOwn(table, name) ? table[name] : null);

/** The interval and the density of a zone in `row`, where it has them. */
export function describeZoneDetails(row, name) {
  const interval = formatInterval(getZoneValue(row?.zone_low, name), getZoneValue(row?.zone_high, name));
  const density = getZoneValue(row?.density, name);
  return [interval && `likely ${interval}`, density != null && `${formatNumber(density, 2)}/m²`]
    .filter(Boolean)
    .join(" · ");
}
