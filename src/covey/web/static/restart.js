// Moves an open page to the origin of a restarted node, with its session and the input that has not been sent.
// Both travel in the URL's fragment. boot.js looks for the same prefix.

import { fetchWithSession, isNodePage, saveSessionKey } from "./session.js";

const FRAGMENT_PREFIX = "#resume=";

const isCheckable = ({ type }) => type === "checkbox" || type === "radio";
const isEditable = (field) => field.name && (field.type === "hidden" ? "preserve" in field.dataset : field.type !== "file");
const listFields = () => [...document.querySelectorAll("form :is(input, select, textarea)")].filter(isEditable);

// The hidden fields name the form's subject, so an answer is never restored under another question.
function getFieldKey(field) {
  const subject = [...field.form.querySelectorAll("[type=hidden]:not([data-preserve])")].map(({ value }) => value);
  return JSON.stringify([field.form.dataset.api, subject, field.name, isCheckable(field) && field.value]);
}

function isEdited(field) {
  if (isCheckable(field)) return field.checked !== field.defaultChecked;
  if (field.options) return field.selectedIndex !== Math.max(0, [...field.options].findIndex((option) => option.defaultSelected));
  return field.type === "hidden" || field.value !== field.defaultValue;
}

function leaveOrigin({ detail: { hostname, key } }) {
  const values = listFields().filter(isEdited).map((field) => [getFieldKey(field), isCheckable(field) ? field.checked : field.value]);
  const focusedField = listFields().find((field) => field === document.activeElement);
  const dialogUrl = document.querySelector("dialog[open]")?.dataset.url;
  const state = { key, values, dialogUrl, focusedKey: focusedField && getFieldKey(focusedField) };
  const hash = key ? FRAGMENT_PREFIX + encodeURIComponent(JSON.stringify(state)) : "";
  location.replace(Object.assign(new URL(location.href), { hostname, hash }));
}

// Returns the state that `leaveOrigin` sent. Any site can link here, so it counts only if the node accepts its key.
export async function resumeSession() {
  if (!isNodePage) return;
  addEventListener("noderestart", leaveOrigin, { once: true });
  if (!location.hash.startsWith(FRAGMENT_PREFIX)) return;
  const encodedState = location.hash.slice(FRAGMENT_PREFIX.length);
  history.replaceState(null, "", location.pathname + location.search);
  try {
    const state = JSON.parse(decodeURIComponent(encodedState));
    if (!(await fetchWithSession("/sign-in", { method: "HEAD" }, String(state.key))).headers.has("covey-secret")) return;
    saveSessionKey(state.key);
    return state;
  } catch (error) {
    console.warn(error);
  }
}

export async function restoreInput({ values, dialogUrl, focusedKey }) {
  const valuesByKey = new Map(values);
  const restoreFields = () => {
    for (const field of listFields()) {
      const key = getFieldKey(field);
      if (valuesByKey.has(key)) field[isCheckable(field) ? "checked" : "value"] = valuesByKey.get(key);
      if (key === focusedKey) field.focus();
      valuesByKey.delete(key);
    }
  };
  restoreFields();
  if (!dialogUrl) return;
  const { openDialog } = await import("./dialogs.js");
  await openDialog(dialogUrl);
  restoreFields();
}
