// Shows, on a hub's page, the links to the pages of the node from which the user came.

const STORAGE_KEY = "covey-node";
const LOOPBACK_ORIGIN = /^http:\/\/covey-[0-9a-f]+\.localhost:\d+$/;

export function saveNodeOrigin() {
  const url = new URL(location.href);
  if (!LOOPBACK_ORIGIN.test(url.searchParams.get("node"))) return;
  localStorage.setItem(STORAGE_KEY, url.searchParams.get("node"));
  url.searchParams.delete("node");
  history.replaceState(null, "", url);
}

export function showNodeLinks() {
  const origin = localStorage.getItem(STORAGE_KEY);
  const navigation = document.getElementById("node-links");
  if (!origin || !navigation) return;
  for (const link of navigation.querySelectorAll("a")) link.href = origin + link.pathname;
  navigation.hidden = false;
}
