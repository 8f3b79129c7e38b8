// The editor of zones and masks, for a camera or an uploaded image.

import { fetchBody } from "../api.js";
import { cloneTemplate, downloadText, getParts, listenForFile, renderList, setText } from "../dom.js";
import { describeZoneDetails, formatNumber, getZoneColour, getZoneValue } from "../format.js";
import { DraftForm, replaceOrAppend, runAction } from "./draft.js";
import { Stage } from "./stage.js";

const SECTIONS = {
  zones: { title: "Zones", noun: "zone", description: "A zone is a part of the picture with its own count." },
  masks: {
    title: "Masks",
    noun: "mask",
    description: "Nobody is counted inside a mask. Use one for mannequins, posters and screens.",
  },
};
const MASK_COLOUR = "#1f2937";

const createDraft = (section, shape) => ({
  section,
  originalName: shape?.name ?? null,
  name: shape?.name ?? "",
  area: String(shape?.area_m2 ?? ""),
  corners: shape?.polygon ?? [],
  closed: Boolean(shape),
});

export class ShapeEditor {
  #store;
  #stage;
  #draft;
  #form;
  #panels;
  #row = null;
  #firingZones = [];

  /**
   * `store` has a unique `key`, the current `setup` (`{zones, masks, alerts}`), and `edit(getChanges)`,
   * which saves the sections that `getChanges(latestSetup)` returns.
   */
  constructor(store, sections, { stage, toolbar, panels }) {
    const [overlay, form] = [cloneTemplate("overlay-template"), cloneTemplate("shape-form-template")];
    stage.append(overlay);
    toolbar.append(form);
    [this.#store, this.#form] = [store, getParts(form)];
    this.#draft = new DraftForm(
      form,
      `shape:${store.key}`,
      (draft) => this.#saveDraft(draft),
      () => this.render(),
    );
    this.#stage = new Stage(overlay, (outline) => {
      if (!this.#draft.isSaving) this.#draft.update({ ...(this.#draft.value ?? createDraft("zones")), ...outline });
    });
    this.#form.undo.addEventListener("click", () => {
      const { corners, closed } = this.#draft.value;
      this.#draft.update(closed ? { closed: false } : { corners: corners.slice(0, -1) });
    });
    this.#panels = sections.map((section) => [section, this.#createPanel(section, panels)]);
  }

  get hasDraft() {
    return Boolean(this.#draft.value);
  }

  /** Show the counts of `row`, and highlight the zones that are named in `firingZones`. */
  showCounts(row, firingZones = []) {
    [this.#row, this.#firingZones] = [row, firingZones];
    this.render();
  }

  render() {
    const draft = this.#draft.value;
    const shapes = this.#panels.flatMap(([section, panel]) => {
      const items = this.#store.setup[section].map((shape, index) => this.#describeShape(section, shape, index));
      renderList(panel.list, "shape-row-template", items, (node, item) => this.#renderRow(node, item));
      panel.description.hidden = items.length > 0;
      panel.add.disabled = Boolean(draft);
      panel.save.disabled = !items.length;
      return items.filter(({ name }) => section !== draft?.section || name !== draft.originalName);
    });
    this.#stage.render(shapes, draft);
    this.#draft.render();
    if (draft) this.#renderForm(draft);
  }

  #startDraft(section, shape) {
    this.#draft.open(createDraft(section, shape));
    this.#stage.scrollIntoView();
  }

  #createPanel(section, container) {
    const panel = getParts(container.appendChild(cloneTemplate("shape-panel-template")));
    const { title, noun, description } = SECTIONS[section];
    panel.list.parentElement.dataset.section = section;
    setText(panel.title, title);
    setText(panel.description, description);
    setText(panel.add, `Draw ${noun}`);
    panel.add.addEventListener("click", () => this.#startDraft(section));
    panel.save.addEventListener("click", () => {
      const lines = this.#store.setup[section].map((shape) => JSON.stringify(shape, (_, value) => value ?? undefined));
      downloadText(`${section}.json`, `{"zones": [\n  ${lines.join(",\n  ")}\n]}\n`);
    });
    panel.open.addEventListener("click", () => panel.file.click());
    listenForFile(panel.file, (file) => runAction("Opening…", panel.error, this.#importFile(section, file)));
    return panel;
  }

  #describeShape(section, shape, index) {
    const common = { section, shape, name: shape.name, polygon: shape.polygon };
    if (section === "masks")
      return { ...common, label: `${shape.name}: not counted`, colour: MASK_COLOUR, className: "mask" };
    const count = formatNumber(getZoneValue(this.#row?.zones, shape.name));
    const className = this.#firingZones.includes(shape.name) ? "firing" : "";
    const details = describeZoneDetails(this.#row, shape.name);
    return { ...common, count, details, className, label: `${shape.name}: ${count}`, colour: getZoneColour(index) };
  }

  #renderRow(node, { section, shape, name, count, details, colour }) {
    const { parts } = node;
    if (parts.name.textContent !== name) setText(parts.error, "");
    node.style.setProperty("--colour", colour);
    setText(parts.name, name);
    setText(parts.count, count);
    setText(parts.details, details);
    parts.edit.disabled = parts.remove.disabled = Boolean(this.#draft.value);
    parts.edit.onclick = () => this.#startDraft(section, shape);
    parts.remove.onclick = () => {
      if (confirm(`Remove the ${SECTIONS[section].noun} “${name}”?`)) {
        runAction("Saving…", parts.error, this.#removeShape(section, name));
      }
    };
  }

  #renderForm({ section, originalName, corners, closed }) {
    const { noun } = SECTIONS[section];
    const openHint =
      corners.length < 3
        ? "Tap or click each corner on the picture. Draw around heads, not feet."
        : "Add corners, or close the shape on its first corner.";
    setText(this.#form.title, originalName === null ? `New ${noun}` : `Edit ${noun}`);
    setText(this.#form.hint, closed ? "Drag a corner to move it. Tap or click near an edge to add one." : openHint);
    setText(this.#form.submit, `Apply ${noun}`);
    this.#form.areaField.hidden = section !== "zones";
    this.#form.submit.disabled = corners.length < 3;
    this.#form.undo.disabled = !corners.length;
  }

  #saveDraft({ section, originalName, name, area, corners }) {
    const shape = { name: name.trim(), polygon: corners, ...(area && { area_m2: Number(area) }) };
    return this.#store.edit((setup) => {
      const changes = { [section]: replaceOrAppend(setup[section], (other) => other.name === originalName, shape) };
      const isRenamed = section === "zones" && originalName !== null && originalName !== shape.name;
      if (isRenamed && setup.alerts.some((rule) => rule.zone === originalName)) {
        changes.alerts = setup.alerts.map((rule) =>
          rule.zone === originalName ? { ...rule, zone: shape.name } : rule,
        );
      }
      return changes;
    });
  }

  #removeShape(section, name) {
    return this.#store.edit((setup) => {
      if (section === "zones" && setup.alerts.some((rule) => rule.zone === name)) {
        throw new Error("A threshold uses this zone. Remove the threshold first.");
      }
      return { [section]: setup[section].filter((shape) => shape.name !== name) };
    });
  }

  // A file adds to the existing shapes, and replaces only those with the same name.
  async #importFile(section, file) {
    const { zones } = await fetchBody("v1/zones/validate", { method: "POST", body: file });
    const mergeShape = (shapes, shape) => replaceOrAppend(shapes, ({ name }) => name === shape.name, shape);
    await this.#store.edit((setup) => ({ [section]: zones.reduce(mergeShape, setup[section]) }));
  }
}
