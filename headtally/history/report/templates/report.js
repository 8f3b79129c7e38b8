// Draws each .chart from the JSON inside it: edges, offsets and step (seconds), peak, an optional mean, and thresholds.
"use strict";

const isElapsed = "elapsed" in document.documentElement.dataset;
const COLOURS = { mean: "#1f5fbf", peak: "#b9d0f1", bar: "#5b8fd9", partial: "#e9c36b", gap: "#e6e8ec", threshold: "#c4372b" };
const FONT = `12px ${getComputedStyle(document.body).fontFamily}`;
const PRINT_WIDTHS = { full: 664, column: 340 }; // the content widths in report.css
const DAY = 86400;
const MONTH = 30 * DAY;
const TICK_SPACE = 64;
const TICK_INCREMENTS = [
  ...[1, 60].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((amount) => amount * unit)),
  ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
  ...[1, 2, 4, 7, 14].map((days) => days * DAY),
  ...[1, 2, 3, 6, 12, 36].map((months) => months * MONTH),
];

// The formatters take wall-clock seconds, which include the report's UTC offset.
function getWallTime(data, index) {
  return data.edges[index] + data.offsets[index];
}

function createFormatter(options) {
  const formatter = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", hourCycle: "h23", ...options });
  return (seconds) => formatter.format(seconds * 1000);
}
const formatMonth = createFormatter({ month: "short", year: "numeric" });
const formatDay = createFormatter({ day: "numeric", month: "short" });
const formatWeekday = createFormatter({ weekday: "short", day: "numeric", month: "short" });
const formatMinute = createFormatter({ hour: "2-digit", minute: "2-digit" });
const formatSecond = createFormatter({ hour: "2-digit", minute: "2-digit", second: "2-digit" });

function formatElapsed(seconds) {
  return Math.floor(seconds / 3600) + formatSecond(seconds).slice(2);
}

// Ticks are chosen among the edges, because uPlot's own depend on the browser's DST changes.
function selectTicks(data, width) {
  const { edges, step } = data;
  const minimum = ((edges.at(-1) - edges[0]) * TICK_SPACE) / width;
  const increment = TICK_INCREMENTS.find((value) => value >= minimum && value % step === 0) ?? TICK_INCREMENTS.at(-1);
  const getPeriod = (time) => {
    const date = new Date(time * 1000);
    const months = date.getUTCFullYear() * 12 + date.getUTCMonth();
    return Math.floor(increment < MONTH ? time / increment : (months * MONTH) / increment);
  };
  const formatLabel = (time) => {
    if (isElapsed) return formatElapsed(time);
    if (increment >= MONTH) return formatMonth(time);
    if (increment >= DAY || time % DAY === 0) return formatDay(time);
    return increment >= 60 ? formatMinute(time) : formatSecond(time);
  };
  const isCentred = step === DAY && increment < MONTH;
  return edges.flatMap((edge, index) => {
    const time = getWallTime(data, index);
    const position = isCentred ? (edge + edges[index + 1]) / 2 : edge;
    const startsPeriod = getPeriod(time) !== getPeriod(index ? getWallTime(data, index - 1) : time - 1);
    return startsPeriod && !Number.isNaN(position) ? [{ position, label: formatLabel(time) }] : [];
  });
}

function describeInterval(data, index) {
  const start = getWallTime(data, index);
  const time = data.step === DAY ? "" : ` ${formatSecond(start)}`;
  const label = isElapsed ? formatElapsed(start) : formatWeekday(start) + time;
  if (data.peak[index] === null) return `${label}: no counts`;
  const digits = data.on === "density" ? 2 : 1;
  const mean = data.mean ? `average ${data.mean[index].toFixed(digits)}, ` : "";
  return `${label}: ${mean}peak ${data.peak[index].toFixed(digits)}`;
}

// Each interval is a rectangle between its edges, so that a gap has its true width.
function fillIntervals(plot, data, colour, getValue, padding = 0) {
  const { ctx, bbox } = plot;
  const bottom = bbox.top + bbox.height;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.beginPath();
  data.peak.forEach((peak, index) => {
    const value = getValue(peak, index);
    if (value === null) return;
    const [left, right] = [0, 1].map((side) => plot.valToPos(data.edges[index + side], "x", true));
    const inset = right - left > 4 ? (right - left) * padding : 0;
    const top = plot.valToPos(value, "y", true);
    const x = Math.round(left + inset);
    ctx.rect(x, top, Math.max(1, Math.round(right - inset) - x), bottom - top);
  });
  ctx.fillStyle = colour;
  ctx.fill();
  ctx.restore();
}

function drawThresholds(plot, thresholds) {
  const { ctx, bbox } = plot;
  const ratio = devicePixelRatio;
  ctx.save();
  ctx.font = FONT.replace("12px", `${11 * ratio}px`);
  ctx.textAlign = "right";
  ctx.textBaseline = "bottom";
  ctx.lineJoin = "round";
  for (const { level, label } of thresholds) {
    const y = Math.round(plot.valToPos(level, "y", true));
    const labelPosition = [bbox.left + bbox.width - 3 * ratio, y - 2 * ratio];
    ctx.setLineDash([]);
    ctx.strokeStyle = "#fff";
    ctx.lineWidth = 3 * ratio;
    ctx.strokeText(label, ...labelPosition);
    ctx.fillStyle = ctx.strokeStyle = COLOURS.threshold;
    ctx.fillText(label, ...labelPosition);
    ctx.lineWidth = ratio;
    ctx.setLineDash([5 * ratio, 4 * ratio]);
    ctx.beginPath();
    ctx.moveTo(bbox.left, y);
    ctx.lineTo(bbox.left + bbox.width, y);
    ctx.stroke();
  }
  ctx.restore();
}

function createLegend(data) {
  const legend = Object.assign(document.createElement("div"), { className: "legend" });
  const entries = data.mean ? [["Average", COLOURS.mean], ["Peak", COLOURS.peak]] : [["Peak", COLOURS.bar]];
  if (data.partial?.length) entries.push(["Part of the day counted", COLOURS.partial]);
  if (data.peak.includes(null)) entries.push(["No counts", COLOURS.gap]);
  for (const [label, colour] of entries) {
    const entry = legend.appendChild(document.createElement("span"));
    entry.appendChild(document.createElement("i")).style.background = colour;
    entry.append(label);
  }
  legend.append(document.createElement("output"));
  return legend;
}

function createChart(element) {
  const data = JSON.parse(element.textContent);
  const legend = createLegend(data);
  const { edges, thresholds } = data;
  const midpoints = data.peak.map((_, index) => (edges[index] + edges[index + 1]) / 2);
  const highest = [...data.peak, ...thresholds.map(({ level }) => level)].reduce((a, b) => Math.max(a, b), 0.1);
  const isIsolated = (index) => data.peak[index] !== null && (data.peak[index - 1] ?? data.peak[index + 1] ?? null) === null;
  const axis = { font: FONT, stroke: "#5d6b7e", ticks: { show: false }, grid: { stroke: "#17212f14", width: 1 } };
  const meanSeries = {
    stroke: COLOURS.mean,
    width: 1.5,
    points: { show: false, size: 4, fill: COLOURS.mean, filter: () => [...data.peak.keys()].filter(isIsolated) },
  };
  const barPadding = data.mean ? 0 : 0.14;
  const getTicks = (plot) => selectTicks(data, plot.bbox.width / devicePixelRatio);
  const options = {
    width: element.clientWidth,
    height: Number(element.dataset.height),
    padding: [10, 30, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    scales: { x: { time: false, range: [edges[0], edges.at(-1)] }, y: { range: [0, highest * 1.12] } },
    axes: [
      {
        ...axis,
        size: 28,
        splits: (plot) => getTicks(plot).map(({ position }) => position),
        values: (plot) => getTicks(plot).map(({ label }) => label),
        grid: { ...axis.grid, show: Boolean(data.mean) },
      },
      { ...axis, size: highest < 1000 ? 40 : 56, space: 28 },
    ],
    series: [{}, data.mean ? meanSeries : { paths: () => null, points: { show: false } }],
    hooks: {
      drawClear: [
        (plot) => fillIntervals(plot, data, COLOURS.gap, (peak) => (peak === null ? plot.scales.y.max : null)),
        (plot) => fillIntervals(plot, data, data.mean ? COLOURS.peak : COLOURS.bar, (peak) => peak, barPadding),
        (plot) => fillIntervals(plot, data, COLOURS.partial, (peak, index) => (data.partial?.includes(index) ? peak : null), barPadding),
      ],
      draw: [(plot) => drawThresholds(plot, thresholds)],
      setCursor: [({ cursor }) => (legend.lastChild.value = cursor.idx == null ? "" : describeInterval(data, cursor.idx))],
    },
  };
  const plot = new uPlot(options, [midpoints, data.mean ?? data.peak], element);
  element.append(legend);

  const setWidth = (width) => plot.batch(() => plot.setSize({ width, height: options.height }));
  new ResizeObserver(() => setWidth(element.clientWidth)).observe(element);
  // A page is laid out for printing without a call to any observer.
  addEventListener("beforeprint", () => setWidth(element.closest(".columns") ? PRINT_WIDTHS.column : PRINT_WIDTHS.full));
  addEventListener("afterprint", () => setWidth(element.clientWidth));
}

document.querySelectorAll(".chart").forEach(createChart);
