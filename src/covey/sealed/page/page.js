import { decrypt, deriveKeys, encrypt, fromBase64, toBase64 } from "./cipher.js";

const MAX_TOTAL_BYTES = 180 * 2 ** 20;
const MAX_SHOWN = 2000;
// The id under which the local client knows this tab's job. No key or plaintext is stored in the browser.
const RUN_ID_KEY = "covey-sealed-run";
const [form, status, bar, table, save] = ["form", "#status", "progress", "table", "#save"].map((selector) =>
  document.querySelector(selector),
);

async function encryptJob(keys) {
  const files = [...form.files.files];
  if (files.reduce((sum, file) => sum + file.size, 0) > MAX_TOTAL_BYTES) {
    throw new Error("This page takes 180 MiB at once. Use `covey sealed run` for more.");
  }
  const blobs = [];
  for (const file of files) {
    blobs.push({ name: file.name, ciphertext: toBase64(await encrypt(keys.data, await file.arrayBuffer())) });
  }
  const tool = await encrypt(keys.logic, new TextEncoder().encode(form.tool.value));
  return { master_key: toBase64(keys.master), tool: toBase64(tool), blobs };
}

async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = read.value.split("\n");
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts.map((line) => JSON.parse(line));
  }
}

async function decryptResult(keys, { file, ciphertext }) {
  const [header, result] = new TextDecoder().decode(await decrypt(keys.result, fromBase64(ciphertext))).split("\n");
  const { error, log } = JSON.parse(header);
  const ending = result ? { result: JSON.parse(result) } : { error: error || "The tool failed." };
  return { file, ...ending, ...(log && { log }) };
}

function show(outcome) {
  const row = table.tBodies[0].insertRow();
  const text = outcome.error ?? JSON.stringify(outcome.result);
  row.insertCell().textContent = outcome.file;
  row.insertCell().textContent = text.length > MAX_SHOWN ? `${text.slice(0, MAX_SHOWN)}…` : text;
  row.classList.toggle("failed", "error" in outcome);
  table.hidden = false;
}

async function startJob(outcomes) {
  status.textContent = "Encrypting…";
  const keys = await deriveKeys();
  const job = await encryptJob(keys);
  sessionStorage.setItem(RUN_ID_KEY, crypto.randomUUID());
  await followJob("/run", job, outcomes, keys);
}

async function resumeJob(outcomes) {
  status.textContent = "Resuming…";
  await followJob("/resume", {}, outcomes);
}

async function followJob(path, fields, outcomes, keys) {
  const body = JSON.stringify({ ...fields, run_id: sessionStorage.getItem(RUN_ID_KEY) });
  const headers = { authorization: `Bearer ${location.hash.slice(1)}` };
  const response = await fetch(path, { method: "POST", headers, body });
  if (!response.ok) throw new Error("This link is not valid. Open the one that `covey sealed page` printed.");
  let resume = "";
  for await (const event of readJsonLines(response)) {
    if (event.finished) return;
    if (event.failure) throw new Error(event.failure + (event.ended ? "" : resume));
    if (event.job) resume = ` To go on: covey sealed resume ${event.job}`;
    if (event.master_key) keys = await deriveKeys(fromBase64(event.master_key));
    if (event.stage) {
      status.textContent = `${event.stage === "running" ? "Running" : "Uploading"}: ${event.done} of ${event.total}`;
      Object.assign(bar, { max: event.total, value: event.done, hidden: false });
    }
    if (event.ciphertext) {
      outcomes.push(await decryptResult(keys, event));
      show(outcomes.at(-1));
    }
  }
  throw new Error(`The local client stopped.${resume}`);
}

async function showJob(runJob) {
  const outcomes = [];
  table.tBodies[0].replaceChildren();
  form.start.disabled = table.hidden = save.hidden = true;
  try {
    await runJob(outcomes);
    const failed = outcomes.filter((outcome) => "error" in outcome).length;
    status.textContent = `Done: ${outcomes.length - failed} succeeded, ${failed} failed.`;
  } catch (error) {
    status.textContent = error.message;
  }
  URL.revokeObjectURL(save.href);
  save.href = URL.createObjectURL(new Blob(outcomes.map((outcome) => `${JSON.stringify(outcome)}\n`)));
  save.hidden = !outcomes.length;
  form.start.disabled = false;
  bar.hidden = true;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  showJob(startJob);
});
if (sessionStorage.getItem(RUN_ID_KEY)) showJob(resumeJob);
