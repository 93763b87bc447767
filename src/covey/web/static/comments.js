// Selects lines of a <covey-diff> and edits comments on them, by pointer or keyboard.
//
// The comments are JSON in the field `comments` of the form whose id is data-form, and the node keeps a copy for the
// task data-draft-key. Resetting that form removes them. Its [data-comment-count] shows their number.

import { fetchWithSession } from "./session.js";

const MAX_CODE_LENGTH = 10_000;
const KEY_STEPS = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };

// A line is represented by its gutter, which holds its numbers. A file with no lines has one gutter with none.
const listGutters = (file) => [...file.querySelectorAll(".diff-lines i")];
const getCode = (gutters) => gutters.map((gutter) => gutter.nextElementSibling.textContent).join("\n").slice(0, MAX_CODE_LENGTH);
const getPath = (file, side) => (side === "old" ? file.dataset.oldPath : file.dataset.path);

function describeLocation({ line, endLine, side }) {
  if (!line) return "this file";
  return `${side === "old" ? "removed " : ""}${endLine > line ? `lines ${line}–${endLine}` : `line ${line}`}`;
}

export class CommentEditor {
  #root;
  #form;
  #channel;
  #isSaving = false;
  #boxes = new Map();
  #anchor;
  #cursor;

  constructor(root, signal) {
    this.#root = root;
    this.#form = document.getElementById(root.dataset.form);
    this.#channel = new BroadcastChannel(`covey_review:${root.dataset.draftKey}`);
    // Shift-click must extend the range of lines, and not the selection of text.
    root.addEventListener("mousedown", (event) => event.target.matches(".diff-lines i") && event.preventDefault());
    root.addEventListener("click", (event) => this.#handleClick(event));
    root.addEventListener("keydown", (event) => this.#handleKey(event));
    root.addEventListener("input", () => this.#saveComments());
    // This outlives `signal`: a live update may remove the diff and the form before the form's response arrives.
    this.#form.addEventListener("reset", () => {
      this.#showComments("[]");
      this.#channel.postMessage("changed");
    });
    // Another tab has changed the draft.
    this.#channel.addEventListener("message", () => this.#exchangeDraft().then((json) => json && this.#showComments(json)), { signal });
    this.#showComments(this.#form.elements.comments.value);
    // After a restart of the node, the field may have comments that it never received.
    if (this.#boxes.size) this.#saveComments();
  }

  #handleClick({ target, shiftKey }) {
    const box = target.closest(".diff-comment");
    if (box && target.dataset.commentAction) {
      if (target.dataset.commentAction === "delete") box.querySelector("textarea").value = "";
      this.#closeBox(box);
    } else if (target.matches(".diff-lines i")) {
      this.#selectLine(target, shiftKey);
      this.#openBox();
    }
  }

  #handleKey(event) {
    const { key, target, ctrlKey, metaKey, altKey, shiftKey } = event;
    if (target.matches("textarea")) {
      if (event.isComposing || !(key === "Escape" || (key === "Enter" && (ctrlKey || metaKey)))) return;
      this.#closeBox(target.closest(".diff-comment"));
    } else if (target.matches(".diff-lines") && !(ctrlKey || metaKey || altKey)) {
      const step = KEY_STEPS[key] ?? KEY_STEPS[key.toLowerCase()];
      if (!step && key !== "Enter" && key !== "c") return;
      const gutters = listGutters(target.parentElement);
      const index = gutters.indexOf(this.#cursor);
      this.#selectLine(index < 0 ? gutters[0] : (gutters[index + (step ?? 0)] ?? this.#cursor), shiftKey || !step);
      if (step) this.#cursor.parentElement.scrollIntoView({ block: "nearest" });
      else this.#openBox();
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }

  #selectLine(gutter, extendsRange) {
    const isSameFile = this.#anchor?.closest(".diff-file") === gutter.closest(".diff-file");
    this.#cursor = gutter;
    if (!(extendsRange && isSameFile)) this.#anchor = gutter;
    for (const row of this.#root.querySelectorAll("[data-selected]")) delete row.dataset.selected;
    for (const each of this.#listSelection()) each.parentElement.dataset.selected = "";
  }

  #listSelection() {
    const gutters = listGutters(this.#cursor.closest(".diff-file"));
    const indexes = [gutters.indexOf(this.#anchor), gutters.indexOf(this.#cursor)];
    return gutters.slice(Math.min(...indexes), Math.max(...indexes) + 1);
  }

  #openBox() {
    for (const box of this.#boxes.keys()) {
      if (!box.querySelector("textarea").value.trim()) this.#removeBox(box);
    }
    const selection = this.#listSelection();
    const side = selection.some(({ dataset }) => dataset.old) && !selection.some(({ dataset }) => dataset.new) ? "old" : "new";
    const gutters = selection.filter(({ dataset }) => dataset[side]);
    const [line, endLine] = [gutters[0], gutters.at(-1)].map((gutter) => Number(gutter?.dataset[side] ?? 0));
    const comment = { path: getPath(this.#cursor.closest(".diff-file"), side), line, endLine, side, code: getCode(gutters) };
    const isSame = ([, other]) => ["path", "line", "endLine", "side"].every((name) => other[name] === comment[name]);
    const box = [...this.#boxes].find(isSame)?.[0] ?? this.#addBox(comment, selection.at(-1));
    box.querySelector("textarea").focus();
  }

  #closeBox(box) {
    (box.closest(".diff-lines") ?? this.#root.querySelector("summary"))?.focus({ preventScroll: true });
    if (!box.querySelector("textarea").value.trim()) this.#removeBox(box);
    this.#saveComments();
  }

  // Without `gutter`, the commented code is no longer in the diff, and the box goes above the files.
  #addBox(comment, gutter) {
    const box = this.#root.querySelector("template").content.firstElementChild.cloneNode(true);
    const location = describeLocation(comment);
    box.querySelector("label span").textContent = gutter ? `Comment on ${location}` : `Comment on an earlier version: ${comment.path}, ${location}`;
    box.querySelector("textarea").value = comment.text ?? "";
    if (gutter) gutter.parentElement.after(box);
    else this.#root.prepend(box);
    this.#boxes.set(box, comment);
    return box;
  }

  #removeBox(box) {
    box.remove();
    this.#boxes.delete(box);
  }

  #findGutter({ path, line, endLine, side, code }) {
    for (const file of this.#root.querySelectorAll(".diff-file")) {
      if (getPath(file, side) !== path) continue;
      const gutters = listGutters(file).filter(({ dataset }) => (line ? dataset[side] >= line && dataset[side] <= endLine : true));
      if (!line || getCode(gutters) === code) return gutters.at(-1);
    }
  }

  #listComments() {
    const comments = [...this.#boxes].map(([box, comment]) => ({ ...comment, text: box.querySelector("textarea").value }));
    return comments.filter(({ text }) => text.trim()).sort((a, b) => a.path.localeCompare(b.path) || a.line - b.line);
  }

  #showComments(json) {
    for (const box of this.#boxes.keys()) this.#removeBox(box);
    for (const comment of JSON.parse(json)) this.#addBox(comment, this.#findGutter(comment));
    this.#updateForm();
  }

  // Saves `comments` if given. Returns the node's copy, or undefined if the request fails.
  async #exchangeDraft(comments) {
    const body = JSON.stringify({ task_id: this.#root.dataset.draftKey, comments });
    const result = await fetchWithSession("/drafts", { method: "POST", body }).then((response) => response.json()).catch(() => ({}));
    return result.comments;
  }

  // One request runs at a time, so an older draft never replaces a newer one.
  async #saveComments() {
    this.#updateForm();
    if (this.#isSaving) return;
    this.#isSaving = true;
    const field = this.#form.elements.comments;
    for (let sentJson; sentJson !== field.value; ) await this.#exchangeDraft((sentJson = field.value));
    this.#isSaving = false;
    this.#channel.postMessage("changed");
  }

  #updateForm() {
    const comments = this.#listComments();
    this.#form.elements.comments.value = JSON.stringify(comments);
    this.#form.querySelector("[data-comment-count]").textContent = `${comments.length || "No"} line comment${comments.length === 1 ? "" : "s"}`;
  }
}
