// All cameras at once.

import { Chart } from "../chart.js";
import { cloneTemplate, getElement, getParts, renderList, setText } from "../dom.js";
import { describeZoneDetails, formatNumber, getZoneColour, getZoneValue, pluralise } from "../format.js";
import { mountPeriodForm } from "../period.js";
import { LivePicture } from "../picture.js";
import { countConditions, getCameraLink, getCameraStatus, renderStatus } from "../status.js";

const parts = getParts(getElement("overview"));
const cards = new Map();

export function renderOverview({ cameras, time, isOnline, pictures }) {
  mountPeriodForm(parts.period);
  const statuses = cameras.map((camera) => getCameraStatus(camera, isOnline));
  const nodes = cameras.map((camera, index) => {
    if (!cards.has(camera.name)) cards.set(camera.name, createCard(camera.name));
    const card = cards.get(camera.name);
    card.parts.stage.hidden = !pictures;
    renderCard(card, camera, statuses[index]);
    return card.node;
  });
  const { children } = parts.cards;
  if (nodes.length !== children.length || nodes.some((node, index) => node !== children[index])) {
    parts.cards.replaceChildren(...nodes);
  }
  cameras.forEach((camera, index) => {
    const { picture, chart } = cards.get(camera.name);
    picture.update(camera, Boolean(statuses[index].row));
    if (isOnline) chart.update(camera, time);
  });
  renderTotals(statuses, isOnline);
}

function createCard(name) {
  const node = cloneTemplate("card-template");
  node.querySelector("[data-part=reading]").append(cloneTemplate("reading-template"));
  const cardParts = getParts(node);
  setText(cardParts.link, name);
  cardParts.link.href = cardParts.stage.href = cardParts.setup.href = getCameraLink(name);
  const picture = new LivePicture(cardParts.stage, { refreshSeconds: 3, maxSide: 480 });
  return { node, picture, parts: cardParts, chart: new Chart(cardParts.chart) };
}

function renderCard(card, camera, status) {
  card.node.dataset.kind = status.kind;
  renderStatus(card.parts, status);
  setText(card.parts.model, camera.model.name);
  renderList(card.parts.zones, "line-template", camera.zones, (node, zone, index) => {
    node.style.setProperty("--colour", getZoneColour(index));
    setText(node.parts.name, zone.name);
    setText(node.parts.value, formatNumber(getZoneValue(status.row?.zones, zone.name)));
    setText(node.parts.details, describeZoneDetails(status.row, zone.name));
  });
}

function renderTotals(statuses, isOnline) {
  const counts = statuses.filter(({ row }) => row).map(({ row }) => row.count);
  setText(parts.people, formatNumber(counts.length ? counts.reduce((a, b) => a + b) : null));
  setText(
    parts.peopleLabel,
    `people seen by ${counts.length} of ${statuses.length} ${pluralise("camera", statuses.length)}`,
  );
  const { alertCount, faultCount } = countConditions(statuses);
  for (const [node, count, kind, noun] of [
    [parts.alertCount, alertCount, "alert", "active alert"],
    [parts.faultCount, faultCount, "fault", "camera fault"],
  ]) {
    setText(node.nextElementSibling, pluralise(noun, count));
    setText(node, formatNumber(isOnline ? count : null));
    node.parentElement.dataset.kind = count ? kind : "normal";
  }
}
