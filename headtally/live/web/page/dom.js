// DOM helpers. Names are user input, so they are only ever inserted as text nodes.

export const getElement = (id) => document.getElementById(id);

export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);

/** Return the descendants of `root` that have a `data-part` attribute, keyed by its value. */
export const getParts = (root) =>
  Object.fromEntries([...root.querySelectorAll("[data-part]")].map((node) => [node.dataset.part, node]));

/** Write `text` only if it differs, so that polling neither clears a selection nor repeats an ARIA alert. */
export function setText(node, text) {
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
}

/**
 * Render `items` as clones of a template. Nodes are reused by index, so that polling does not
 * replace a node between the press and the release of a click.
 */
export function renderList(container, templateId, items, updateNode) {
  while (container.children.length > items.length) container.lastElementChild.remove();
  items.forEach((item, index) => {
    const node = container.children[index] ?? container.appendChild(cloneTemplate(templateId));
    node.parts ??= getParts(node);
    updateNode(node, item, index);
  });
}

export function isNearViewport(node, marginPixels = 0) {
  const { top, bottom } = node.getBoundingClientRect();
  return !document.hidden && bottom > -marginPixels && top < innerHeight + marginPixels;
}

export function downloadText(fileName, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text]));
  link.download = fileName;
  link.click();
  URL.revokeObjectURL(link.href);
}

/** Call `handleFile` for each selection, even if the same file is selected twice. */
export function listenForFile(input, handleFile) {
  input.addEventListener("change", () => {
    if (input.files.length) handleFile(input.files[0]);
    input.value = "";
  });
}

export const readStored = (key) => JSON.parse(localStorage.getItem(`headtally:${key}`));

export function writeStored(key, value) {
  if (value === null) localStorage.removeItem(`headtally:${key}`);
  else localStorage.setItem(`headtally:${key}`, JSON.stringify(value));
}
