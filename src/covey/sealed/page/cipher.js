// AES-256-GCM with WebCrypto. It writes IV, ciphertext, tag, and reads the runner's IV, tag, ciphertext.
const IV = 12;
const TAG = 16;
const joined = async (...parts) => new Uint8Array(await new Blob(parts).arrayBuffer());

export async function deriveKeys(master = crypto.getRandomValues(new Uint8Array(32))) {
  const mac = await crypto.subtle.importKey("raw", master, { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const keys = { master };
  for (const use of ["data", "logic", "result"]) {
    const raw = await crypto.subtle.sign("HMAC", mac, new TextEncoder().encode(use));
    keys[use] = await crypto.subtle.importKey("raw", raw, "AES-GCM", false, ["encrypt", "decrypt"]);
  }
  return keys;
}

export async function encrypt(key, plaintext) {
  const iv = crypto.getRandomValues(new Uint8Array(IV));
  return joined(iv, await crypto.subtle.encrypt({ name: "AES-GCM", iv }, key, plaintext));
}

export async function decrypt(key, packed) {
  const body = await joined(packed.subarray(IV + TAG), packed.subarray(IV, IV + TAG));
  return crypto.subtle.decrypt({ name: "AES-GCM", iv: packed.subarray(0, IV) }, key, body);
}

export function toBase64(bytes) {
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(binary);
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
