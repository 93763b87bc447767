// Shows a validation message at its field. It is the last child of the field's label or fieldset.

import { renderMessage } from "./messages.js";

const REQUIRED_MESSAGE = "Fill this in.";

export function clearFieldErrors(root) {
  for (const message of root.querySelectorAll(".field-error")) message.remove();
  for (const field of root.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

export function showFieldError(field, text) {
  const container = field.closest(".field, .setting, [data-item]");
  const message = container
    ? container.appendChild(Object.assign(document.createElement("span"), { className: "error field-error", role: "alert" }))
    : field.form.querySelector(".error");
  if (!message) return false;
  renderMessage(message, text);
  field.ariaInvalid = "true";
  field.focus();
  return true;
}

// Uses the field's own limits, so the message is in the unit that the field shows.
function describeInvalidField({ validity, validationMessage, min, max, step }) {
  if (validity.valueMissing) return REQUIRED_MESSAGE;
  if (validity.rangeOverflow || validity.rangeUnderflow) {
    if (min && max) return `Enter a number from ${min} to ${max}.`;
    return min ? `Enter a number of at least ${min}.` : `Enter a number of at most ${max}.`;
  }
  if (validity.stepMismatch) return Number(step || 1) === 1 ? "Enter a whole number." : `Enter a multiple of ${step}.`;
  return validationMessage;
}

// The browser accepts white space in a required field.
export function rejectBlankField(fields) {
  const blankField = fields.find((field) => field.required && field.willValidate && !field.value.trim());
  return blankField !== undefined && showFieldError(blankField, REQUIRED_MESSAGE);
}

// Returns the field that an API error concerns: the one at its path, such as subtasks[1].title, or one that lists
// its code in data-error-codes.
export function findErrorField(fields, { error, field: path = "" }) {
  const [, item, index, name] = path.match(/^(?:(\w+)\[(\d+)\]\.)?(\w+)/) ?? [];
  const enabledFields = fields.filter((field) => !field.matches(":disabled, [type=hidden]"));
  const fieldset = enabledFields.filter((field) => item && field.dataset.item === item)[index] ?? null;
  return enabledFields.find(
    (field) =>
      (field.name === name && field.closest("[data-item]") === fieldset) ||
      field.dataset.errorCodes?.split(" ").includes(error),
  );
}

export function handleFieldErrors() {
  document.addEventListener(
    "invalid",
    (event) => {
      const { form } = event.target;
      if (!form?.dataset.api) return;
      // The event fires for each invalid field. Only the first gets the message and the focus.
      const isFirst = event.target === [...form.elements].find((field) => field.willValidate && !field.validity.valid);
      if (isFirst) clearFieldErrors(form);
      if (!isFirst || showFieldError(event.target, describeInvalidField(event.target))) event.preventDefault();
    },
    { capture: true },
  );
  document.addEventListener("input", ({ target }) => {
    if (!target.ariaInvalid) return;
    clearFieldErrors(target.form);
    target.form.querySelector(".error")?.replaceChildren();
  });
}
