// A navigation carries no credential, so pages and downloads are requested again with the session key.

import { formatApiError, NETWORK_ERROR_MESSAGE, showToast } from "./messages.js";
import { fetchWithSession, isNodePage } from "./session.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

// Saves the body of `response` if it is an attachment, and returns whether it was.
async function saveAttachment(response) {
  const filename = response.headers.get("content-disposition")?.split("UTF-8''")[1];
  if (filename === undefined) return false;
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: decodeURIComponent(filename) }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
  return true;
}

async function replacePage() {
  const response = await fetchWithSession(location.href, { headers: { accept: "text/html" } });
  if (await saveAttachment(response)) {
    history.replaceState(null, "", isNodePage ? "/" : "/swarm");
    return replacePage();
  }
  if (!response.headers.get("content-type").startsWith("text/html")) {
    return showToast(formatApiError(await response.json()));
  }
  if (response.redirected) history.replaceState(null, "", response.url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = page.title;
  document.body.replaceWith(page.body);
}

export async function loadPage() {
  const { dataset } = document.documentElement;
  if (!("loading" in dataset)) return;
  await replacePage().catch(() => showToast(NETWORK_ERROR_MESSAGE));
  delete dataset.loading;
  document.querySelector("[autofocus]:not(dialog *)")?.focus();
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}

export function handleDownloads() {
  document.addEventListener("click", async (event) => {
    const link = event.target.closest("a[data-download]");
    if (!link) return;
    event.preventDefault();
    try {
      // Any other response is an error page or the sign-in form, so navigate to it.
      if (!(await saveAttachment(await fetchWithSession(link.href)))) location.assign(link.href);
    } catch {
      showToast(NETWORK_ERROR_MESSAGE);
    }
  });
}
