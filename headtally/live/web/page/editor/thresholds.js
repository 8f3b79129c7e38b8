// The editor of a camera's alert rules.

import { getParts, renderList, setText } from "../dom.js";
import { WHOLE_VIEW, describeThreshold, formatDuration } from "../format.js";
import { DraftForm, replaceOrAppend, runAction } from "./draft.js";

const DEFAULT_HOLD_SECONDS = 10;
const CLEAR_KEYS = { above: "clear_below", below: "clear_above" };

const createDraft = (rule = {}) => ({
  original: JSON.stringify(rule),
  name: rule.name ?? "",
  zone: rule.zone ?? "",
  direction: rule.below == null ? "above" : "below",
  threshold: String(rule.above ?? rule.below ?? ""),
  on: rule.on ?? "count",
  hold: String(rule.hold ?? DEFAULT_HOLD_SECONDS),
  clear: String(rule.clear_below ?? rule.clear_above ?? ""),
  snapshot: rule.snapshot ?? false,
});

const buildRule = ({ name, zone, direction, threshold, on, hold, clear, snapshot }) => ({
  [direction]: Number(threshold),
  on,
  hold: Number(hold),
  snapshot,
  ...(name.trim() && { name: name.trim() }),
  ...(zone && { zone }),
  ...(clear && { [CLEAR_KEYS[direction]]: Number(clear) }),
});

// The service checks these too, but its messages name the keys of the file, not the fields of the form.
function checkDraft({ zone, direction, threshold, on, clear }, zones) {
  if (on === "density" && !zones.find(({ name }) => name === zone)?.area_m2) {
    throw new Error("For people per m², choose a zone that has a floor area.");
  }
  if (clear && (direction === "above" ? clear - threshold : threshold - clear) > 0) {
    throw new Error(`“Clears at” must be ${direction === "above" ? "at most" : "at least"} ${threshold}.`);
  }
}

export class ThresholdEditor {
  #store;
  #parts;
  #draft;
  #alertStates = [];

  /** `store` is as for `ShapeEditor`. */
  constructor(store, root) {
    [this.#store, this.#parts] = [store, getParts(root)];
    const saveDraft = (draft) =>
      store.edit(({ alerts, zones }) => {
        checkDraft(draft, zones);
        return { alerts: replaceOrAppend(alerts, (rule) => JSON.stringify(rule) === draft.original, buildRule(draft)) };
      });
    this.#draft = new DraftForm(this.#parts.form, `threshold:${store.key}`, saveDraft, () => this.render());
    this.#parts.add.addEventListener("click", () => this.#draft.open(createDraft()));
  }

  /** `alertStates` are in the order of the setup's rules. */
  showStates(alertStates) {
    this.#alertStates = alertStates;
    this.render();
  }

  render() {
    const { zones, alerts } = this.#store.setup;
    const draft = this.#draft.value;
    renderList(this.#parts.list, "threshold-row-template", alerts, (node, rule, index) =>
      this.#renderRow(node, rule, index),
    );
    // The draft's zone stays selectable after its removal, so that the rule is refused, not retargeted.
    const zoneNames = [...new Set(["", ...zones.map((zone) => zone.name), draft?.zone ?? ""])];
    renderList(this.#parts.zone, "option-template", zoneNames, (option, name) => {
      if (option.getAttribute("value") !== name) option.value = name;
      setText(option, name || WHOLE_VIEW);
    });
    this.#parts.description.hidden = alerts.length > 0 || Boolean(draft);
    this.#parts.add.hidden = Boolean(draft);
    this.#draft.render();
  }

  #renderRow({ parts }, rule, index) {
    const description = describeThreshold(rule);
    const hold = rule.hold ?? DEFAULT_HOLD_SECONDS;
    if (parts.name.textContent !== description) setText(parts.rowError, "");
    setText(parts.name, description);
    setText(parts.details, hold ? `for ${formatDuration(hold)}` : "at once");
    parts.firing.hidden = !this.#alertStates[index]?.firing;
    parts.edit.disabled = parts.remove.disabled = Boolean(this.#draft.value);
    parts.edit.onclick = () => this.#draft.open(createDraft(rule));
    parts.remove.onclick = () => {
      if (!confirm(`Remove the threshold “${description}”?`)) return;
      const isOther = (other) => JSON.stringify(other) !== JSON.stringify(rule);
      runAction(
        "Saving…",
        parts.rowError,
        this.#store.edit(({ alerts }) => ({ alerts: alerts.filter(isOther) })),
      );
    };
  }
}
