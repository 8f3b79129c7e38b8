// A form whose unsaved contents survive a reload.

import { showProgress } from "../api.js";
import { getParts, readStored, setText, writeStored } from "../dom.js";
import { capitalise } from "../format.js";

// The service names the item at fault, such as "zone 3: ". In a form, the item is the draft.
const LOCATION_PREFIX = /^(the file: )?((zone|mask|alert) (\d+|'.*'|".*"): )?/;

export class DraftForm {
  /** The form's fields by name, and any further state. Null while the form is closed. */
  value;
  #form;
  #key;
  #parts;
  #onChange;

  /** `save(value)` rejects if the draft is refused. The draft is kept until it resolves. */
  constructor(form, key, save, onChange) {
    [this.#form, this.#key, this.#parts, this.#onChange] = [form, key, getParts(form), onChange];
    this.value = readStored(key);
    form.addEventListener("input", ({ target }) => {
      this.update({ [target.name]: target.type === "checkbox" ? target.checked : target.value });
    });
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(save);
    });
    this.#parts.cancel.addEventListener("click", () => this.replace(null));
  }

  get isSaving() {
    return this.#parts.fields.disabled;
  }

  open(value) {
    this.replace(value);
    this.#form.scrollIntoView({ block: "nearest" });
  }

  update(changes) {
    this.replace({ ...this.value, ...changes });
  }

  replace(value) {
    this.value = value;
    writeStored(this.#key, value);
    setText(this.#parts.error, "");
    this.#onChange();
  }

  render() {
    this.#form.hidden = !this.value;
    for (const field of this.value ? this.#form.querySelectorAll("[name]") : []) {
      const property = field.type === "checkbox" ? "checked" : "value";
      if (field[property] !== this.value[field.name]) field[property] = this.value[field.name];
    }
  }

  async #submit(save) {
    this.#parts.fields.disabled = true;
    setText(this.#parts.error, "");
    try {
      await showProgress("Saving…", save(this.value));
      this.replace(null);
    } catch (error) {
      setText(this.#parts.error, capitalise(error.message.replace(LOCATION_PREFIX, "")));
      this.#parts.error.scrollIntoView({ block: "nearest" });
    } finally {
      this.#parts.fields.disabled = false;
    }
  }
}

/** Await `promise` with the progress indicator, and show any error in `errorNode`. */
export async function runAction(label, errorNode, promise) {
  setText(errorNode, "");
  await showProgress(label, promise).catch((error) => setText(errorNode, capitalise(error.message)));
}

/** Replace the first item for which `isOriginal` holds, or append if another user has removed it. */
export function replaceOrAppend(items, isOriginal, item) {
  const index = items.findIndex(isOriginal);
  return index < 0 ? [...items, item] : items.with(index, item);
}
