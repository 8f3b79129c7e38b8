// Requests to the service, the sign-in form, and the progress indicator.

import { getElement, setText } from "./dom.js";

const DEFAULT_TIMEOUT_MS = 15_000;
const activities = new Set();

/** `status` is 0 if there was no response. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Resolve to `{body, headers}`, with a JSON body parsed and any other as a Blob. Throws `ApiError`. */
export async function fetchApi(path, { query = {}, json, timeoutMs = DEFAULT_TIMEOUT_MS, ...options } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json !== undefined) [options.body, headers["Content-Type"]] = [JSON.stringify(json), "application/json"];
  let response, body;
  try {
    const url = `${path}?${new URLSearchParams(query)}`;
    response = await fetch(url, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) });
    body = await (response.headers.get("Content-Type") === "application/json" ? response.json() : response.blob());
  } catch {
    throw new ApiError("The service does not respond.", 0);
  }
  if (token === sessionStorage.getItem("token") && (response.ok || response.status === 401)) {
    getElement("login").hidden = response.ok;
    setText(getElement("login-error"), token ? "That token is wrong." : "");
  }
  if (!response.ok) throw new ApiError(body.error ?? `HTTP status ${response.status}`, response.status);
  return { body, headers: response.headers };
}

export const fetchBody = async (path, options) => (await fetchApi(path, options)).body;

/** Show `label` in the fixed progress indicator until `promise` settles. */
export async function showProgress(label, promise) {
  const activity = { label };
  const render = () => setText(getElement("progress"), [...activities].at(-1)?.label);
  activities.add(activity);
  render();
  try {
    return await promise;
  } finally {
    activities.delete(activity);
    render();
  }
}

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(
    "token",
    getElement("token")
      .value.trim()
      .replace(/[^!-~]/g, "?"),
  );
  getElement("token").value = "";
});
