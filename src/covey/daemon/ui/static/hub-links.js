// Follows a link to the hub's pages with a one-time sign-in secret, and with this origin for the links back.

import { fetchWithSession } from "./session.js";

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-hub-link]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const url = new URL(link.href);
  url.searchParams.set("node", location.origin);
  // Without a secret, the hub shows its own sign-in form.
  const result = await fetchWithSession("/hub-link", { method: "POST" }).then((response) => response.json(), () => ({}));
  url.hash = result.secret ?? "";
  location.assign(url);
});
