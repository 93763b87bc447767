// <covey-diff src="URL"> loads a diff from `covey.web.diff_view`, and highlights it as it is scrolled.
// With data-form and data-draft-key, its lines take comments: see comments.js.

import { CommentEditor } from "./comments.js";
import { formatApiError, NETWORK_ERROR_MESSAGE, renderMessage } from "./messages.js";
import { fetchWithSession } from "./session.js";

const MAX_RETRY_DELAY_MS = 8000;

class DiffElement extends HTMLElement {
  #abortController;
  #linesByFile = new Map();

  connectedCallback() {
    // A live update may move the element, which must not discard what it has loaded.
    if (!this.#abortController) this.#loadDiff((this.#abortController = new AbortController()).signal);
  }

  disconnectedCallback() {
    queueMicrotask(() => this.isConnected || this.#abortController.abort());
  }

  async #loadDiff(signal, retryDelayMs = 500) {
    let message = NETWORK_ERROR_MESSAGE;
    try {
      const response = await fetchWithSession(this.getAttribute("src"), { signal });
      // A 202 says why there is no diff yet.
      if (response.status === 200) return this.#showDiff(await response.text(), signal);
      message = formatApiError(await response.json());
    } catch {
      if (signal.aborted) return;
    }
    const paragraph = Object.assign(document.createElement("p"), { className: "card padded muted" });
    renderMessage(paragraph, message);
    this.replaceChildren(paragraph);
    setTimeout(() => this.#loadDiff(signal, Math.min(2 * retryDelayMs, MAX_RETRY_DELAY_MS)), retryDelayMs);
  }

  #showDiff(html, signal) {
    this.innerHTML = html;
    const observer = new IntersectionObserver(
      (entries) => entries.forEach(({ isIntersecting, target }) => isIntersecting && this.#highlightBlock(target)),
      { scrollMargin: "100%" },
    );
    for (const block of this.querySelectorAll("[data-plain-from]")) observer.observe(block);
    signal.addEventListener("abort", () => observer.disconnect());
    this.querySelector(".diff-index")?.addEventListener("click", ({ target }) => {
      const file = this.querySelector(`[data-index="${target.closest("button")?.dataset.fileIndex}"]`);
      if (!file) return;
      file.open = true;
      file.scrollIntoView();
      file.querySelector("summary").focus({ preventScroll: true });
    });
    if (this.dataset.form) new CommentEditor(this, signal);
  }

  async #highlightBlock(block) {
    const { index } = block.closest(".diff-file").dataset;
    if (!this.#linesByFile.has(index)) this.#linesByFile.set(index, this.#fetchLines(index));
    const lines = await this.#linesByFile.get(index);
    // The block stays plain, and is requested again when it next comes into view.
    if (!lines) return this.#linesByFile.delete(index);
    if (!("plainFrom" in block.dataset)) return;
    const start = Number(block.dataset.plainFrom);
    block.querySelectorAll("code").forEach((code, offset) => (code.innerHTML = lines[start + offset]));
    delete block.dataset.plainFrom;
  }

  async #fetchLines(index) {
    const url = new URL(this.getAttribute("src"), location.href);
    url.searchParams.set("file", index);
    return fetchWithSession(url.href).then((response) => response.status === 200 && response.json()).catch(() => false);
  }
}

customElements.define("covey-diff", DiffElement);
