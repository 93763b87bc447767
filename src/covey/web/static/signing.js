// Authenticates a node to its page, and derives a session's key. See daemon/ui/sessions.py.

const encodeText = (text) => new TextEncoder().encode(text);

export async function computeHmac(secret, message) {
  const key = await crypto.subtle.importKey("raw", encodeText(secret), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign("HMAC", key, encodeText(message)));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export async function isSignedBy(keyHex, message, signature) {
  const keyBytes = Uint8Array.from(keyHex.match(/../g), (pair) => parseInt(pair, 16));
  const key = await crypto.subtle.importKey("raw", keyBytes, "Ed25519", false, ["verify"]);
  const signatureBytes = Uint8Array.from(atob(signature), (character) => character.charCodeAt(0));
  return crypto.subtle.verify("Ed25519", key, signatureBytes, encodeText(message));
}
