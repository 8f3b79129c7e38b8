// A camera's stored counts, with its zones, thresholds and alerts. A gap in the data is a gap in the line.

import { fetchBody } from "./api.js";
import { cloneTemplate, getParts, isNearViewport, renderList, setText } from "./dom.js";
import { WHOLE_VIEW, capitalise, formatDuration, formatNumber, getZoneColour } from "./format.js";
import { getPeriod, getPeriodKey } from "./period.js";

const MIN_REFRESH_SECONDS = 5;
const MAX_REFRESH_SECONDS = 60;
const FONT_FAMILY = "system-ui, sans-serif";
const SECONDS_PER_DAY = 86_400;

const getThemeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export class Chart {
  #parts;
  #plot = null;
  #content = { lines: [], thresholds: [], alertTimes: [] };
  #requestKey = null;
  #refreshTime = 0;

  constructor(container) {
    this.#parts = getParts(container.appendChild(cloneTemplate("chart-template")));
    new ResizeObserver(() => this.#parts.plot.clientWidth && this.#plot?.setSize(this.#getSize())).observe(
      this.#parts.plot,
    );
  }

  async update(camera, now) {
    const key = `${camera.name}\n${camera.revision}\n${getPeriodKey()}`;
    const isVisible = isNearViewport(this.#parts.plot, innerHeight);
    if (!isVisible || (key === this.#requestKey && performance.now() < this.#refreshTime)) return;
    this.#parts.plot.ariaBusy = String(key !== this.#requestKey);
    [this.#requestKey, this.#refreshTime] = [key, Infinity];
    const period = getPeriod(now);
    const query = { camera: camera.name, start: period.start, end: period.end };
    const history = await fetchBody("v1/history", { query }).catch((error) => ({ error }));
    if (key !== this.#requestKey) return;
    const refreshSeconds = Math.min(Math.max(history.step ?? 0, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS);
    this.#refreshTime = performance.now() + 1000 * refreshSeconds;
    this.#parts.plot.ariaBusy = "false";
    if (history.error) this.#showError(history.error);
    else this.#render(camera, history, period);
  }

  #getSize() {
    return { width: this.#parts.plot.clientWidth, height: this.#parts.plot.clientHeight };
  }

  #showError(error) {
    this.#plot?.destroy();
    this.#plot = null;
    this.#parts.legend.replaceChildren();
    setText(this.#parts.summary, "");
    setText(this.#parts.message, capitalise(error.message));
  }

  #render(camera, history, period) {
    const previousLines = this.#content.lines;
    const lines = listLines(camera, history, period.statistic);
    const alertTimes = history.alerts
      .filter((event) => event.state === "firing" && "value" in event)
      .map((event) => Date.parse(event.time) / 1000);
    this.#content = { lines, alertTimes, period, step: history.step, thresholds: listThresholds(camera, lines) };
    const data = [history.time, ...lines.map((line) => line.values)];
    const getIdentity = (items) => JSON.stringify(items.map(({ label, colour }) => [label, colour]));
    if (this.#plot && getIdentity(lines) === getIdentity(previousLines)) {
      this.#plot.setData(data);
    } else {
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#buildOptions(), data, this.#parts.plot);
    }
    const summary = summariseHistory(history);
    setText(this.#parts.summary, summary);
    setText(this.#parts.message, summary ? "" : "No counts in this period");
    renderLines(this.#parts.legend, lines, () => "");
    this.#parts.legend.classList.toggle("has-alerts", alertTimes.length > 0);
  }

  #buildOptions() {
    const axis = {
      font: `11px ${FONT_FAMILY}`,
      stroke: () => getThemeColour("muted"),
      grid: { stroke: () => getThemeColour("grid"), width: 1 },
      ticks: { show: false },
    };
    const getCountRange = (_, __, peak) => {
      const top = Math.max(5, peak ?? 0, ...this.#content.thresholds.map(({ count }) => count));
      return [0, 1.18 * top];
    };
    return {
      ...this.#getSize(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { range: () => [this.#content.period.start, this.#content.period.end] },
        y: { range: getCountRange },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 70,
          values: (_, times, __, ___, step) => times.map((time) => formatTick(time, step)),
        },
        { ...axis, size: 46 },
      ],
      series: [{}, ...this.#content.lines.map(buildSeriesOptions)],
      hooks: {
        draw: [(plot) => drawAnnotations(plot, this.#content)],
        setCursor: [(plot) => this.#renderTooltip(plot)],
      },
    };
  }

  #renderTooltip({ cursor, data, over }) {
    const { tooltip, tooltipTime, tooltipLines } = this.#parts;
    const { lines, step, period } = this.#content;
    tooltip.hidden = data[0][cursor.idx] == null;
    if (tooltip.hidden) return;
    tooltip.classList.toggle("left", cursor.left > over.clientWidth / 2);
    const statistic = period.statistic === "peak" ? "peak" : "average";
    setText(tooltipTime, `${formatChartTime(data[0][cursor.idx], step < 60)}, ${formatDuration(step)} ${statistic}`);
    renderLines(tooltipLines, lines, (line) => formatNumber(line.values[cursor.idx]));
  }
}

function listLines(camera, history, statistic) {
  const zoneNames = [
    ...new Set([...camera.zones.map((zone) => zone.name), ...history.series.map((series) => series.zone)]),
  ];
  return history.series
    .filter((series) => series.on === "count")
    .filter(
      ({ zone, mean }) =>
        zone === null || camera.zones.some(({ name }) => name === zone) || mean.some((value) => value !== null),
    )
    .map((series) => ({
      zone: series.zone,
      label: series.zone ?? WHOLE_VIEW,
      colour: series.zone === null ? getThemeColour("accent") : getZoneColour(zoneNames.indexOf(series.zone)),
      values: series[statistic],
    }));
}

// A threshold on density is drawn at the count that gives that density, so the chart needs one axis.
function listThresholds(camera, lines) {
  return camera.alerts
    .filter((alert) => alert.kind === "threshold")
    .map(({ zone, on, above, below }) => {
      const area = on === "density" ? camera.zones.find(({ name }) => name === zone)?.area_m2 : 1;
      const condition = `${above == null ? "<" : ">"} ${formatNumber(above ?? below, 2)}${on === "density" ? "/m²" : ""}`;
      const colour = lines.find((line) => line.zone === zone)?.colour ?? getThemeColour("muted");
      return { count: (above ?? below) * (area ?? 0), label: `${zone ?? WHOLE_VIEW} ${condition}`, colour };
    });
}

function buildSeriesOptions({ zone, label, colour }) {
  // A value between two gaps has no line segment, so it is drawn as a point.
  const findIsolatedPoints = ({ data }, seriesIndex) => {
    const values = data[seriesIndex];
    return [...values.keys()].filter(
      (index) => values[index] != null && values[index - 1] == null && values[index + 1] == null,
    );
  };
  const points = { show: false, size: 4, fill: colour, filter: findIsolatedPoints };
  return { label, points, stroke: colour, width: 1.5, fill: zone === null ? `${colour}1c` : undefined };
}

function drawAnnotations(plot, { thresholds, alertTimes }) {
  const { ctx: context, bbox: box } = plot;
  const scale = devicePixelRatio;
  context.save();
  Object.assign(context, { font: `600 ${11 * scale}px ${FONT_FAMILY}`, textAlign: "left", textBaseline: "bottom" });
  let previousLabel = { right: 0, y: -Infinity };
  for (const { count, label, colour } of thresholds.toSorted((a, b) => b.count - a.count)) {
    const y = Math.round(plot.valToPos(count, "y", true));
    const x = (y - previousLabel.y < 13 * scale ? previousLabel.right : box.left) + 6 * scale;
    previousLabel = { right: x + context.measureText(label).width, y };
    Object.assign(context, { strokeStyle: colour, lineWidth: scale });
    context.setLineDash([5 * scale, 4 * scale]);
    context.stroke(new Path2D(`M${box.left} ${y}h${box.width}`));
    context.fillStyle = `${getThemeColour("panel")}e0`;
    context.fillRect(x - 3 * scale, y - 15 * scale, previousLabel.right - x + 6 * scale, 14 * scale);
    context.fillStyle = colour;
    context.fillText(label, x, y - 2 * scale);
  }
  context.fillStyle = getThemeColour("alert");
  for (const time of alertTimes) {
    context.fill(new Path2D(`M${plot.valToPos(time, "x", true)} ${box.top}l${4 * scale} ${-7 * scale}h${-8 * scale}z`));
  }
  context.restore();
}

function formatChartTime(time, withSeconds = false) {
  const options = { weekday: "short", month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  return new Date(1000 * time).toLocaleString(undefined, { ...options, second: withSeconds ? "2-digit" : undefined });
}

function formatTick(time, step) {
  const date = new Date(1000 * time);
  const isMidnight = date.getHours() === 0 && date.getMinutes() === 0;
  if (step > 2 * SECONDS_PER_DAY) return date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
  if (step >= SECONDS_PER_DAY || isMidnight)
    return date.toLocaleDateString(undefined, { weekday: "short", day: "numeric" });
  return date.toLocaleTimeString(undefined, { hour: "numeric", minute: "2-digit" });
}

function summariseHistory({ time, series: [{ mean, peak, rows }] }) {
  const indexes = [...peak.keys()].filter((index) => peak[index] !== null);
  if (!indexes.length) return "";
  const sumOver = (getValue) => indexes.reduce((total, index) => total + getValue(index), 0);
  const peakIndex = indexes.reduce((best, index) => (peak[index] > peak[best] ? index : best));
  const average = sumOver((index) => mean[index] * rows[index]) / sumOver((index) => rows[index]);
  return `Average ${formatNumber(average)}, peak ${formatNumber(peak[peakIndex])} around ${formatChartTime(time[peakIndex])}`;
}

function renderLines(container, lines, getValueText) {
  renderList(container, "line-template", lines, (node, line) => {
    node.style.setProperty("--colour", line.colour);
    setText(node.parts.name, line.label);
    setText(node.parts.value, getValueText(line));
  });
}
