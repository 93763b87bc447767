// Patches a DOM tree in place to match another, which preserves focus, scroll positions, input and open states.
// An element with data-preserve is not patched while its id is unchanged.

// The server never renders a field's error message, so it is neither matched nor removed.
const FIELD_ERROR_KEY = "field-error";

function getNodeKey(node) {
  if (node.classList?.contains("field-error")) return FIELD_ERROR_KEY;
  return `${node.nodeName}#${node.getAttribute?.(node.nodeName === "OPTION" ? "value" : "id") ?? ""}`;
}

export function morphNode(current, next) {
  if (current.isEqualNode(next)) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = next.nodeValue;
  } else if (!(current.hasAttribute("data-preserve") && next.hasAttribute("data-preserve"))) {
    syncFieldValue(current, next);
    copyAttributes(current, next);
    morphChildren(current, next);
  }
}

// A dirty field ignores changes to its attributes, and would submit a stale value.
function syncFieldValue(field, next) {
  if (field.form?.ariaBusy) return;
  if (field.defaultChecked !== next.defaultChecked) field.checked = next.defaultChecked;
  if (field.defaultSelected !== next.defaultSelected) field.selected = next.defaultSelected;
  if (field.defaultValue !== next.defaultValue && field !== document.activeElement) field.value = next.defaultValue;
}

function copyAttributes(current, next) {
  const isClientState = (name) => ["open", "aria-busy", "aria-invalid"].includes(name);
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name) && !isClientState(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) !== value && !isClientState(name)) current.setAttribute(name, value);
  }
}

function morphChildren(current, next) {
  const candidates = Map.groupBy(current.childNodes, getNodeKey);
  candidates.delete(FIELD_ERROR_KEY);
  const pairs = [...next.childNodes].map((nextChild) => [candidates.get(getNodeKey(nextChild))?.shift(), nextChild]);
  for (const unused of [...candidates.values()].flat()) unused.remove();
  let cursor = current.firstChild;
  for (const [existing, nextChild] of pairs) {
    // Remove preceding text nodes rather than move the element, which would lose its focus.
    while (existing?.nodeType === Node.ELEMENT_NODE && cursor?.nodeType === Node.TEXT_NODE) {
      const text = cursor;
      cursor = cursor.nextSibling;
      text.remove();
    }
    if (existing && existing === cursor) cursor = cursor.nextSibling;
    else current.insertBefore(existing ?? nextChild, cursor);
    if (existing) morphNode(existing, nextChild);
  }
}
