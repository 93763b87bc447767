// Submits a form to the hub's API, or to a node's action, as JSON.
//
// Form attributes:
//   data-api              the method and path, such as "POST /org"
//   data-redirect         the URL to open on success; {name} is replaced by that field of the response
//   data-success-message  the toast to show on success
//   data-reset            reset the form on success
//   data-auto-submit      submit on every change
//   data-changed-only     send only the hidden fields, and those that the user changed
//   data-preview          the id of an element that shows the response's `html`, if it has one, until the next edit
//   data-include          the id of another element whose fields are sent too
// Fieldset attribute:
//   data-item             the array to which its fields are appended as one object
// Field attributes:
//   data-json             parse the value as JSON
//   data-list             split the value at commas
//   data-scale            multiply the value by this factor
//   data-blank            the JSON to send if the value is empty
//   data-blank-flag       a field to set to true if the value is empty
//   data-error-codes      the API's error codes that are shown at this field
// A file input is sent as attachments. After a success the form dispatches `submitted`.

import { clearFieldErrors, findErrorField, rejectBlankField, showFieldError } from "./field-errors.js";
import { openStream } from "./live.js";
import { formatApiError, NETWORK_ERROR_MESSAGE, renderMessage, showToast } from "./messages.js";
import { deleteSessionKey, fetchWithSession, saveSessionKey } from "./session.js";

const pendingRequests = new WeakMap();
const formsChangedWhileBusy = new WeakSet();

async function readAttachment(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }).readAsDataURL(file));
  return { filename: file.name, content_base64: file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "" };
}

function parseField(field) {
  const { dataset, type, value } = field;
  if (type === "file") return Promise.all([...field.files].map(readAttachment));
  if (type === "checkbox") return field.checked;
  if (!value.trim()) return "blank" in dataset ? JSON.parse(dataset.blank) : undefined;
  if ("json" in dataset) return JSON.parse(value);
  if ("list" in dataset) return value.split(",").map((item) => item.trim()).filter(Boolean);
  if ("scale" in dataset) return Math.round(value * dataset.scale);
  return type === "number" ? Number(value) : value;
}

function isUnchanged(field) {
  if (field.type === "checkbox") return field.checked === field.defaultChecked;
  if (field.options) return [...field.options].every((option) => option.selected === option.defaultSelected);
  return field.type !== "hidden" && field.value === field.defaultValue;
}

function listFields(form) {
  const included = document.getElementById(form.dataset.include)?.querySelectorAll("fieldset, input, textarea");
  return [...form.elements, ...(included ?? [])];
}

async function buildRequestBody(form, submitter) {
  const body = {};
  const items = new Map();
  for (const field of listFields(form)) {
    if (field.dataset.item && !field.disabled) {
      items.set(field, {});
      (body[field.dataset.item] ??= []).push(items.get(field));
    }
    const isSkipped = field.type === "radio" ? !field.checked : field.type === "submit" && field !== submitter;
    if (!field.name || field.matches(":disabled") || isSkipped) continue;
    if ("changedOnly" in form.dataset && isUnchanged(field)) continue;
    (items.get(field.closest("[data-item]")) ?? body)[field.name] = await parseField(field);
    if (field.dataset.blankFlag && !field.value.trim()) body[field.dataset.blankFlag] = true;
  }
  return body;
}

async function sendRequest(form, body) {
  const [method, path] = form.dataset.api.split(" ");
  // An identical request reuses its idempotency key until it gets a response, so that a retry cannot pay twice.
  if (pendingRequests.get(form)?.body !== body) {
    pendingRequests.set(form, { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  const headers = { "content-type": "application/json", "idempotency-key": pendingRequests.get(form).key };
  try {
    const response = await fetchWithSession(path, { method, headers, body });
    const result = await response.json();
    pendingRequests.delete(form);
    if (response.status === 401) location.assign("/sign-in");
    return response.ok ? { result } : { result, errorMessage: formatApiError(result) };
  } catch {
    return { errorMessage: NETWORK_ERROR_MESSAGE };
  }
}

// A message that quotes a JSON path is for programs, so its field shows only the fix.
function showApiError(form, result) {
  const field = result && findErrorField(listFields(form), result);
  const isSchemaError = result?.correction.problem.includes(`$.${result.field}`);
  return field && showFieldError(field, isSchemaError ? result.correction.fix : formatApiError(result));
}

function handleSuccess(form, result) {
  form.dispatchEvent(new Event("submitted", { bubbles: true }));
  const { api, redirect, successMessage } = form.dataset;
  if (api === "POST /sign-in") {
    saveSessionKey(result.key);
    return location.pathname === "/sign-in" ? location.replace(form.dataset.home ?? "/swarm") : location.reload();
  }
  if (form.dataset.preview && result.html) {
    const preview = document.getElementById(form.dataset.preview);
    preview.innerHTML = result.html;
    form.addEventListener("input", () => preview.replaceChildren(), { once: true });
    return preview.querySelector("button")?.focus();
  }
  if (api === "POST /web/sign-out") deleteSessionKey();
  if (form.hasAttribute("data-reset")) form.reset();
  const nextUrl = redirect?.replace(/{(\w+)}/g, (_, name) => encodeURIComponent(result[name]));
  if (nextUrl && nextUrl !== location.pathname) {
    // Stay busy until the page unloads, so that a second click does not submit again.
    form.ariaBusy = "true";
    addEventListener("pagehide", () => (form.ariaBusy = null), { once: true });
    return location.assign(nextUrl);
  }
  for (const output of form.querySelectorAll("[data-response-field]")) {
    output.textContent = result[output.dataset.responseField];
  }
  if (successMessage) showToast(successMessage);
  form.closest("dialog")?.close();
  openStream();
}

async function handleSubmit(event) {
  const form = event.target;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  clearFieldErrors(form);
  const errorElement = form.querySelector(".error");
  if (errorElement) errorElement.textContent = "";
  if (rejectBlankField(listFields(form))) return;
  form.ariaBusy = "true";
  const { result, errorMessage } = await buildRequestBody(form, event.submitter).then(
    (body) => sendRequest(form, JSON.stringify(body)),
    () => ({ errorMessage: "An attached file could not be read. Remove it, and attach it again." }),
  );
  form.ariaBusy = null;
  if (formsChangedWhileBusy.delete(form)) return form.requestSubmit();
  if (!errorMessage) return handleSuccess(form, result);
  if (form.hasAttribute("data-auto-submit")) form.reset();
  if (showApiError(form, result)) return;
  if (errorElement) renderMessage(errorElement, errorMessage);
  else showToast(errorMessage);
}

export function signInFromLink() {
  const form = document.getElementById("sign-in");
  const secret = location.hash.slice(1);
  if (!secret.startsWith("covey_")) return;
  history.replaceState(null, "", location.pathname);
  // There is no form if the browser is already signed in.
  if (!form) return;
  form.elements.secret.value = secret;
  form.requestSubmit();
}

export function handleForms() {
  document.addEventListener("submit", handleSubmit);
  document.addEventListener("change", ({ target: { form } }) => {
    if (!form?.hasAttribute("data-auto-submit")) return;
    if (form.ariaBusy) formsChangedWhileBusy.add(form);
    else form.requestSubmit();
  });
}
