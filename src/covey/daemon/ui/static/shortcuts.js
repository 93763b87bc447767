// A single key activates the control that names it in aria-keyshortcuts. J and K move between items, and / searches.

function moveFocus(offset) {
  const links = [...document.querySelectorAll("main [data-item-link]")];
  const item = document.activeElement.closest("li, article, tr, .step");
  const index = links.findIndex((link) => item?.contains(link));
  links[index < 0 ? 0 : index + offset]?.focus();
}

document.addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  // The focus can stay in a dialog that has just closed.
  if (hasModifier || event.target.closest("input, textarea, select, dialog")?.checkVisibility()) return;
  if (event.key === "j" || event.key === "k") return moveFocus(event.key === "j" ? 1 : -1);
  const searchField = event.key === "/" && document.querySelector("[role=search] [type=search]");
  if (searchField) {
    event.preventDefault();
    searchField.focus();
    return searchField.select();
  }
  const control = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!control) return;
  event.preventDefault();
  control.click();
});
