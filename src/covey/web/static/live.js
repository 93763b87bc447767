// Subscribes to the event stream at the page's own URL, in which each message is the whole page.
// It uses fetch, because EventSource cannot send an Authorization header.

import { morphNode } from "./morph.js";
import { fetchWithSession } from "./session.js";
import { renderTimes } from "./times.js";

const STATE_LABELS = { live: "Live", reconnecting: "Reconnecting", offline: "Offline" };
const FAILURES_BEFORE_OFFLINE = 6;
const MAX_RETRY_DELAY_MS = 15_000;
const IDLE_TIMEOUT_MS = 20_000;

let abortController;
let timer;
let failureCount = 0;
let autoScrollLeft = 0;

function showConnectionState(state) {
  for (const indicator of document.querySelectorAll(".connection")) {
    if (indicator.dataset.state === state) continue;
    indicator.dataset.state = state;
    indicator.textContent = STATE_LABELS[state];
  }
}

function closeStream() {
  abortController?.abort();
  clearTimeout(timer);
}

function scheduleReconnect() {
  closeStream();
  showConnectionState(failureCount < FAILURES_BEFORE_OFFLINE ? "reconnecting" : "offline");
  const delayMs = Math.min(MAX_RETRY_DELAY_MS, 250 * 2 ** failureCount++);
  timer = setTimeout(openStream, delayMs * (0.75 + Math.random() / 4));
}

function resetIdleTimer() {
  clearTimeout(timer);
  timer = setTimeout(scheduleReconnect, IDLE_TIMEOUT_MS);
}

// Scrolls an overflowing graph to its first active step, or to its start, unless the user has scrolled it.
function scrollToActiveStep() {
  const canvas = document.querySelector(".canvas");
  if (canvas?.scrollLeft !== autoScrollLeft) return;
  const step = canvas.querySelector(".step.is-working, .step.is-open");
  const getRightEdge = (element) => element.getBoundingClientRect().right;
  canvas.scrollLeft = step ? canvas.scrollLeft + getRightEdge(step) + 48 - getRightEdge(canvas) : 0;
  autoScrollLeft = canvas.scrollLeft;
}

function reloadPage() {
  closeStream();
  location.reload();
}

function handleEvent(eventText) {
  if (eventText.startsWith("event: moved")) return reloadPage();
  if (eventText.startsWith("data: ")) {
    const page = new DOMParser().parseFromString(JSON.parse(eventText.slice("data: ".length)), "text/html");
    // The static files differ after an upgrade of the hub.
    if (page.body.dataset.live !== document.body.dataset.live) return reloadPage();
    renderTimes(page);
    document.title = page.title;
    morphNode(document.body, page.body);
    scrollToActiveStep();
  }
  failureCount = 0;
  showConnectionState("live");
  resetIdleTimer();
}

async function readStream(signal) {
  const response = await fetchWithSession(location.href, { signal, headers: { accept: "text/event-stream" } });
  if (!response.ok) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const eventTexts = (buffer + chunk.value).split("\n\n");
    buffer = eventTexts.pop();
    for (const eventText of eventTexts) {
      if (!signal.aborted) handleEvent(eventText);
    }
  }
}

export async function openStream() {
  closeStream();
  // A browser allows six connections to a host, so a hidden tab releases its own.
  if (document.hidden || !document.body.dataset.live) return;
  const { signal } = (abortController = new AbortController());
  resetIdleTimer();
  // A network error and the end of the stream both lead to a reconnect.
  await readStream(signal).catch((error) => signal.aborted || console.warn(error));
  if (!signal.aborted) scheduleReconnect();
}

export function startLiveUpdates() {
  document.addEventListener("visibilitychange", openStream);
  addEventListener("online", openStream);
  addEventListener("pagehide", closeStream);
  addEventListener("pageshow", (event) => event.persisted && openStream());
  openStream();
}
