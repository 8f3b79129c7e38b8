// Where edits are saved: the service for a camera, and this browser for uploaded images.
// An edit is a function of the latest setup, so edits from two pages do not overwrite each other.

import { fetchBody } from "../api.js";
import { readStored, writeStored } from "../dom.js";

const MAX_ATTEMPTS = 5;
const HTTP_CONFLICT = 409;

export class CameraStore {
  setup = { revision: null, zones: [], masks: [], alerts: [] };
  #query;
  #onChange;

  constructor(cameraName, onChange) {
    [this.key, this.#query, this.#onChange] = [`camera:${cameraName}`, { camera: cameraName }, onChange];
  }

  /** Fetch the setup, or with `options`, change it. Resolves to the resulting setup. */
  async synchronise(options = {}) {
    this.setup = await fetchBody("v1/setup", { query: this.#query, ...options });
    this.#onChange();
    return this.setup;
  }

  async edit(getChanges) {
    for (let attempt = 1; ; attempt++) {
      const setup = await this.synchronise();
      try {
        return await this.synchronise({ method: "PATCH", json: { revision: setup.revision, ...getChanges(setup) } });
      } catch (error) {
        if (error.status !== HTTP_CONFLICT || attempt === MAX_ATTEMPTS) throw error;
      }
    }
  }
}

export class ImageStore {
  key = "image";
  #onChange;
  #lastEdit = Promise.resolve();

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get setup() {
    return { zones: readStored("zones") ?? [], alerts: [] };
  }

  edit(getChanges) {
    const applyEdit = async () => {
      const { zones } = getChanges(this.setup);
      if (zones.length) await fetchBody("v1/zones/validate", { method: "POST", json: { zones } });
      writeStored("zones", zones);
      this.#onChange();
    };
    return (this.#lastEdit = this.#lastEdit.then(applyEdit, applyEdit));
  }
}
