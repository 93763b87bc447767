// <covey-plan> wraps a form whose <ol> lists a plan's subtasks. A removed subtask stays in place, disabled, so that
// it can be restored. The form's values are kept in sessionStorage until it is submitted.

const MAX_SUBTASK_NUMBER = 99;

const getFieldset = (row) => row.querySelector("fieldset");
const getNumber = (row) => Number(getFieldset(row).elements.number.value);
const getPlannedDependencies = (row) => JSON.parse(row.dataset.dependsOn);
const getValueProperty = (field) => (field.type === "checkbox" ? "checked" : "value");
const readValues = (fields) => fields.map((field) => field[getValueProperty(field)]);

function writeValues(fields, values) {
  if (fields.length === values.length) fields.forEach((field, index) => (field[getValueProperty(field)] = values[index]));
}

class PlanEditor extends HTMLElement {
  #form;
  #list;

  get #rows() {
    return [...this.#list.querySelectorAll(":scope > li")];
  }

  get #storageKey() {
    return `covey-plan ${location.pathname}`;
  }

  get #subtaskFields() {
    return [...this.#list.querySelectorAll("textarea")];
  }

  // The form's other fields, such as the reward.
  get #optionFields() {
    return [...this.#form.querySelectorAll("select, input:not([type=hidden])")];
  }

  connectedCallback() {
    if (this.#form) return;
    this.#form = this.querySelector("form");
    this.#list = this.querySelector("ol");
    this.#restoreDraft();
    this.addEventListener("input", () => this.#saveDraft());
    this.addEventListener("submitted", () => sessionStorage.removeItem(this.#storageKey));
    this.addEventListener("click", (event) => {
      const button = event.target.closest("[data-plan-action]");
      // The second click of a double click would undo the first.
      if (!button || event.detail > 1) return;
      if (button.dataset.planAction === "add") this.#addRow()?.querySelector("textarea").focus();
      else this.#toggleRow(button.closest("li"));
      this.#updateRows();
      this.#saveDraft();
    });
  }

  #addRow() {
    const number = Math.max(0, ...this.#rows.map(getNumber)) + 1;
    if (number > MAX_SUBTASK_NUMBER) return null;
    const html = this.#list.querySelector("template").innerHTML.replaceAll("{number}", number);
    this.#list.insertAdjacentHTML("beforeend", html);
    return this.#list.lastElementChild;
  }

  #toggleRow(row) {
    const fieldset = getFieldset(row);
    fieldset.disabled = !fieldset.disabled;
    row.querySelector(`[data-plan-action=${fieldset.disabled ? "restore" : "remove"}]`).focus();
  }

  // The dependents of a removed subtask inherit its dependencies.
  #updateRows() {
    const removedRows = new Map(this.#rows.filter((row) => getFieldset(row).disabled).map((row) => [getNumber(row), row]));
    const resolveDependencies = (row) =>
      getPlannedDependencies(row).flatMap((number) => (removedRows.has(number) ? resolveDependencies(removedRows.get(number)) : number));
    for (const row of this.#rows) {
      const dependencies = [...new Set(resolveDependencies(row))];
      getFieldset(row).elements.depends_on.value = JSON.stringify(dependencies);
      row.querySelector("[data-dependencies]").textContent = dependencies.length ? `After ${dependencies.join(", ")}` : "";
      row.querySelector("[data-plan-action=remove]").disabled = this.#rows.length - removedRows.size === 1;
    }
  }

  #saveDraft() {
    const draft = {
      planId: this.id,
      removed: this.#rows.map((row) => getFieldset(row).disabled),
      subtasks: readValues(this.#subtaskFields),
      options: readValues(this.#optionFields),
    };
    sessionStorage.setItem(this.#storageKey, JSON.stringify(draft));
  }

  // The options also apply to a later plan of the same page.
  #restoreDraft() {
    const draft = JSON.parse(sessionStorage.getItem(this.#storageKey));
    if (draft) writeValues(this.#optionFields, draft.options);
    if (draft?.planId === this.id) {
      draft.removed.forEach((isRemoved, index) => (getFieldset(this.#rows[index] ?? this.#addRow()).disabled = isRemoved));
      writeValues(this.#subtaskFields, draft.subtasks);
    }
    this.#updateRows();
  }
}

customElements.define("covey-plan", PlanEditor);
