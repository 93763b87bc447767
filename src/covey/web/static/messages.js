// Displays toasts and error messages.

const TOAST_DURATION_MS = 4000;

export const NETWORK_ERROR_MESSAGE = document.documentElement.dataset.serverKey
  ? "The node did not answer. Run `covey up`, then try again."
  : "The hub did not answer. Check that it is running, then try again.";

export const formatApiError = ({ correction }) => `${correction.problem} ${correction.fix}`;

// Sets the content of `element` to `text`, with each span between backticks as a code element.
export function renderMessage(element, text) {
  const createCode = (textContent) => Object.assign(document.createElement("code"), { textContent });
  element.replaceChildren(...text.split("`").map((segment, index) => (index % 2 ? createCode(segment) : segment)));
}

export function showToast(text) {
  const toast = document.createElement("p");
  renderMessage(toast, text);
  document.getElementById("toasts").replaceChildren(toast);
  setTimeout(() => (toast.hidden = true), TOAST_DURATION_MS);
}
