// The period and the statistic of all charts.

import { getElement } from "./dom.js";

const form = getElement("period");

/** Return `{start, end, statistic}`, with times in Unix seconds. A date is a day in this browser's time zone. */
export function getPeriod(now) {
  const { seconds, date, statistic } = form.elements;
  if (!date.value) return { start: Math.floor(now - seconds.value), end: Math.ceil(now), statistic: statistic.value };
  const start = new Date(`${date.value}T00:00`);
  const end = new Date(start).setDate(start.getDate() + 1);
  return { start: start / 1000, end: end / 1000, statistic: statistic.value };
}

/** A value that changes whenever the user changes the form. */
export const getPeriodKey = () => String(new URLSearchParams(new FormData(form)));

export function mountPeriodForm(container) {
  if (form.parentElement !== container) container.append(form);
}

export const listenForPeriodChange = (listener) => form.addEventListener("change", listener);

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  const { seconds, date } = form.elements;
  if (target.name === "seconds") date.value = "";
  if (target === date) seconds.forEach((radio) => (radio.checked = !date.value && radio.defaultChecked));
});
