// <covey-transcript src="URL"> shows the end of a transcript, follows it, and loads earlier pages on demand.
// Every value is inserted as text, until the node has rendered a finished message's Markdown, in which HTML stays text.
// See pages/transcripts.py for the format.

import { renderMessage } from "./messages.js";
import { fetchWithSession } from "./session.js";

const MAX_ROW_COUNT = 3000;
const MAX_JOINED_LENGTH = 20_000;
const RETRY_DELAY_MS = 1000;
const FOLLOW_DISTANCE_PX = 24;
const MARKDOWN_SYNTAX = /[*_`#|[~>]|^\s*(-|\d+\.) /m;
const STREAM_LABELS = { message: "Agent", thought: "Thought", output: "Output" };
const LABELS = { ...STREAM_LABELS, prompt: "Covey", note: "Covey", tool: "Tool", check: "Check", end: "End" };
const TONE_LABELS = { working: "running", failed: "failed" };
const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function createBody({ body, edits = [] }) {
  const createLine = (line) => createElement({ "+": "ins", "-": "del" }[line[0]] ?? "span", "", line);
  const diffs = edits.map(([path, lines]) => createElement("pre", "edit", createElement("b", "", path), ...lines.map(createLine)));
  return [...diffs, ...(body ? [createElement("pre", "", body)] : [])];
}

function createContent(row, isOpen) {
  const status = row.kind === "tool" && TONE_LABELS[row.tone];
  const text = createElement("div", "text", row.text, ...(status ? [createElement("span", "tool-status", status)] : []));
  if (!row.body && !row.edits) return text;
  const details = createElement("details", "", createElement("summary", "", text));
  // Most rows are never expanded, so their bodies are not built.
  const appendBody = () => details.append(...createBody(row));
  details.open = isOpen || (row.kind === "check" && row.tone === "failed");
  if (details.open) appendBody();
  else details.addEventListener("toggle", appendBody, { once: true });
  return details;
}

const getRowClass = ({ kind, tone }) => `entry entry-${kind}${tone ? ` is-${tone}` : ""}`;

function createRow(row) {
  const time = createElement("span", "entry-time", timeFormat.format(row.at));
  const element = createElement("div", getRowClass(row), time, createElement("span", "entry-label", LABELS[row.kind]), createContent(row));
  return Object.assign(element, { row });
}

const canJoin = (first, second) =>
  first && second && first.kind === second.kind && first.kind in STREAM_LABELS && first.text.length + second.text.length < MAX_JOINED_LENGTH;

async function* readBatches(url, signal) {
  const response = await fetchWithSession(url, { signal });
  if (response.status !== 200) throw new Error(`The transcript's status is ${response.status}`);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (buffer + chunk.value).split("\n");
    buffer = lines.pop();
    for (const line of lines) if (!signal?.aborted) yield JSON.parse(line);
  }
}

class TranscriptElement extends HTMLElement {
  #earlierButton = Object.assign(createElement("button", "button ghost", "Show earlier entries"), { hidden: true });
  #endButton = Object.assign(createElement("button", "button jump", "Jump to the end"), { hidden: true });
  #rows = createElement("div", "entries");
  #scroller = createElement("div", "transcript-scroll", this.#earlierButton, this.#rows);
  #callRows = new Map();
  #startOffset;
  #endOffset;
  #isFinished = false;
  #isFollowing = true;
  #abortController;

  connectedCallback() {
    if (!this.#scroller.isConnected) this.#buildContent();
    document.addEventListener("visibilitychange", this.#followStream);
    this.#followStream();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#followStream);
    this.#abortController?.abort();
  }

  #buildContent() {
    const scroller = Object.assign(this.#scroller, { tabIndex: 0, role: "log", ariaLabel: "Transcript", ariaLive: "off" });
    this.replaceChildren(scroller, this.#endButton);
    this.#earlierButton.addEventListener("click", () => this.#loadEarlierPage());
    this.#endButton.addEventListener("click", () => {
      scroller.focus({ preventScroll: true });
      scroller.scrollTop = scroller.scrollHeight;
    });
    let previousTop = 0;
    scroller.addEventListener("scroll", () => {
      // New rows also move the end away, so only an upward scroll stops the following.
      if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_DISTANCE_PX) this.#isFollowing = true;
      else if (scroller.scrollTop < previousTop) this.#isFollowing = false;
      previousTop = scroller.scrollTop;
      this.#endButton.hidden = this.#isFollowing;
      if (scroller.scrollTop < scroller.clientHeight && !this.#isFollowing) this.#loadEarlierPage();
    });
  }

  // A browser allows six connections to a host, so a hidden tab releases its own.
  #followStream = async () => {
    this.#abortController?.abort();
    const { signal } = (this.#abortController = new AbortController());
    while (!(this.#isFinished || signal.aborted || document.hidden)) {
      const query = this.#endOffset === undefined ? "" : `&after=${this.#endOffset}`;
      try {
        for await (const batch of readBatches(this.getAttribute("src") + query, signal)) this.#appendBatch(batch);
      } catch {
        // The page's own indicator shows that the node is unreachable.
        await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      }
    }
  };

  #appendBatch({ rows, start, end, first, isLast, errorMessage }) {
    this.#isFinished = Boolean(isLast);
    if (errorMessage) return this.#rows.append(this.#createNotice(errorMessage));
    if (this.#endOffset === undefined) this.#setStart(start, first);
    else if (start > this.#endOffset) this.#rows.append(this.#createGapNotice());
    this.#endOffset = end;
    for (const [index, row] of rows.entries()) {
      const [last, call] = [this.#rows.lastElementChild, this.#callRows.get(row.callId)];
      if (canJoin(last?.row, row)) {
        last.lastElementChild.firstChild.appendData(row.text);
        last.row.text += row.text;
      } else if (call?.row.tone === "working") {
        Object.assign(call, { row, className: getRowClass(row) });
        call.lastElementChild.replaceWith(createContent(row, call.lastElementChild.open));
      } else {
        this.#rows.append(Object.assign(createRow(row), { startOffset: index ? undefined : start }));
        if (row.callId) this.#callRows.set(row.callId, this.#rows.lastElementChild);
      }
    }
    this.#renderMessages();
    if (!this.#isFollowing) return;
    this.#removeOldRows(first);
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  // The last row may still grow, so it stays text until another follows or the transcript ends.
  async #renderMessages() {
    const selector = `.entry-message:not([data-final])${this.#isFinished ? "" : ":not(:last-child)"}`;
    const finalElements = [...this.#rows.querySelectorAll(selector)];
    for (const element of finalElements) element.dataset.final = "";
    const elements = finalElements.filter(({ row }) => MARKDOWN_SYNTAX.test(row.text));
    if (!elements.length) return;
    const body = JSON.stringify(elements.map(({ row }) => row.text.toWellFormed()));
    const fragments = await fetchWithSession("/transcript/markdown", { method: "POST", body }).then((response) => response.json()).catch(() => []);
    for (const [index, element] of elements.entries()) {
      if (fragments[index]) Object.assign(element.lastElementChild, { className: "text prose", innerHTML: fragments[index] });
    }
    if (this.#isFollowing) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #removeOldRows(firstOffset) {
    if (this.#rows.childElementCount <= MAX_ROW_COUNT) return;
    const elements = [...this.#rows.children];
    const keptIndex = elements.findIndex((element, index) => index > elements.length / 2 && element.startOffset);
    if (keptIndex < 0) return;
    for (const element of elements.slice(0, keptIndex)) {
      element.remove();
      if (this.#callRows.get(element.row?.callId) === element) this.#callRows.delete(element.row.callId);
    }
    this.#setStart(elements[keptIndex].startOffset, firstOffset);
  }

  async #loadEarlierPage() {
    const [button, offset] = [this.#earlierButton, this.#startOffset];
    if (button.hidden || button.ariaBusy) return;
    button.ariaBusy = "true";
    const [batch] = await Array.fromAsync(readBatches(`${this.getAttribute("src")}&before=${offset}`)).catch(() => []);
    button.ariaBusy = null;
    if (!batch || offset !== this.#startOffset) return;
    const distanceFromEnd = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#prependRows(batch.rows);
    this.#renderMessages();
    if (batch.errorMessage) this.#rows.prepend(this.#createNotice(batch.errorMessage));
    this.#setStart(batch.start, batch.first);
    this.#scroller.scrollTop = this.#scroller.scrollHeight - distanceFromEnd;
  }

  #prependRows(rows) {
    for (const row of rows.toReversed()) {
      const next = this.#rows.firstElementChild;
      if (canJoin(row, next?.row)) {
        next.replaceWith(createRow({ ...row, text: row.text + next.row.text }));
      } else if (!(row.tone === "working" && this.#callRows.has(row.callId))) {
        this.#rows.prepend(createRow(row));
        if (row.callId) this.#callRows.set(row.callId, this.#rows.firstElementChild);
      }
    }
  }

  #setStart(offset, firstOffset) {
    this.#startOffset = offset;
    this.#earlierButton.hidden = offset <= firstOffset;
    if (offset <= firstOffset && firstOffset) this.#rows.prepend(this.#createGapNotice());
  }

  #createGapNotice() {
    return this.#createNotice("Entries were dropped here, at the size limit of a transcript.");
  }

  #createNotice(text) {
    const paragraph = createElement("p", "entry-notice");
    renderMessage(paragraph, text);
    return paragraph;
  }
}

customElements.define("covey-transcript", TranscriptElement);
