// The session key. It is in localStorage, which is scoped to one origin, because a cookie would be sent to every
// port of the host. boot.js reads the same item.
//
// A node's key is valid only for that process, which has an origin of its own. See daemon/ui/sessions.py.

import { computeHmac, isSignedBy } from "./signing.js";

const STORAGE_KEY = "covey-key";

export const saveSessionKey = (key) => localStorage.setItem(STORAGE_KEY, key);
export const deleteSessionKey = () => localStorage.removeItem(STORAGE_KEY);

const { serverKey } = document.documentElement.dataset;
export const isNodePage = Boolean(serverKey);

// The secret outlives the node process, so it must never be stored.
let session;

function fetchWithKey(url, { headers, ...options }, key) {
  return fetch(url, { ...options, headers: { ...headers, ...(key && { authorization: `Bearer ${key}` }) } });
}

// Another program may take a stopped node's port, so the page uses only a response that the node has signed.
async function fetchFromNode(url, { headers, ...options }, key) {
  const nonce = crypto.randomUUID();
  const response = await fetchWithKey(url, { ...options, headers: { ...headers, "covey-nonce": nonce } }, key);
  const [hostname, signature, secret] = ["hostname", "signature", "secret"].map((name) => response.headers.get(`covey-${name}`));
  if (!(await isSignedBy(serverKey, `${nonce} ${hostname}`, signature ?? ""))) throw new TypeError("The response is not from the node.");
  if (hostname === location.hostname) {
    if (secret) session = { id: key.split(".")[0], secret };
    return response;
  }
  // The node has restarted and ignored the request. restart.js leaves this page.
  const nextKey = session && `${session.id}.${await computeHmac(session.secret, hostname)}`;
  dispatchEvent(new CustomEvent("noderestart", { detail: { hostname, key: nextKey } }));
  return new Promise(() => {});
}

export function fetchWithSession(url, options = {}, key = localStorage.getItem(STORAGE_KEY)) {
  return (isNodePage ? fetchFromNode : fetchWithKey)(url, options, key);
}
