// A button with data-dialog-url opens the HTML at that URL in the page's one dialog, so that a list needs no form
// for each of its rows.

import { formatApiError, NETWORK_ERROR_MESSAGE, showToast } from "./messages.js";
import { fetchWithSession } from "./session.js";

async function loadDialog(url) {
  const response = await fetchWithSession(url);
  if (response.status === 401) return location.assign("/sign-in");
  if (!response.ok) return showToast(formatApiError(await response.json()));
  const dialog = document.getElementById("dialog");
  dialog.innerHTML = await response.text();
  dialog.dataset.url = url;
  dialog.showModal();
  dialog.querySelector("[autofocus]")?.focus();
}

export const openDialog = (url) => loadDialog(url).catch(() => showToast(NETWORK_ERROR_MESSAGE));

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-dialog-url]");
  if (button) openDialog(button.dataset.dialogUrl);
});
