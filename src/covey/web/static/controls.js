// Buttons and keyboard shortcuts that send no request. A button names its action in data-action.

import { showToast } from "./messages.js";

const getTarget = (button) => document.getElementById(button.dataset.target);

const ACTIONS = {
  openDialog: (button) => getTarget(button).showModal(),
  closeDialog: (button) => button.closest("dialog").close(),
  addRow(button) {
    const list = getTarget(button);
    list.append(list.querySelector("template").content.cloneNode(true));
    list.lastElementChild.querySelector("select, input").focus();
  },
  removeRow(button, event) {
    // The second click of a double click lands on the next row.
    if (event.detail > 1) return;
    const row = button.closest("li");
    const neighbour = [row.nextElementSibling, row.previousElementSibling].find((sibling) => sibling?.matches("li"));
    row.remove();
    neighbour?.querySelector("select, textarea").focus();
  },
  applySuggestion(button) {
    getTarget(button).value = button.textContent.trim();
    getTarget(button).focus();
  },
  async copyText(button) {
    getSelection().selectAllChildren(getTarget(button));
    try {
      await navigator.clipboard.writeText(getTarget(button).textContent.trim());
      showToast("Copied");
    } catch {
      showToast("Selected. Copy it with your keyboard.");
    }
  },
  toggleTheme() {
    const { dataset } = document.documentElement;
    const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const nextTheme = (dataset.theme || systemTheme) === "dark" ? "light" : "dark";
    dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
    document.cookie = `covey_theme=${dataset.theme}; path=/; max-age=31536000; samesite=lax`;
  },
};

export function handleControls() {
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    if (button) ACTIONS[button.dataset.action](button, event);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea")) return;
    if (event.target.matches("[data-single-line]")) event.preventDefault();
    if (event.metaKey || event.ctrlKey || (event.target.matches("[data-submit-on-enter]") && !event.shiftKey)) {
      event.preventDefault();
      event.target.form.requestSubmit();
    }
  });
}
