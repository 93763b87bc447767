// <covey-attachments> wraps a file input. Each choice or drop adds to its files, which are listed as buttons that
// remove them.

const MAX_TOTAL_BYTES = 16 * 2 ** 20;
const SIZE_MESSAGE = "These files exceed 16 MiB in all. Send larger ones with covey swarm --file.";

class AttachmentPicker extends HTMLElement {
  #input;
  #files = new Map();

  connectedCallback() {
    if (this.#input) return;
    this.#input = this.querySelector("input");
    const { form } = this.#input;
    this.#input.addEventListener("change", () => this.#addFiles(this.#input.files));
    // A cancelled dialog may clear the input.
    this.#input.addEventListener("cancel", () => this.#addFiles([]));
    form.addEventListener("reset", () => this.#setFiles(new Map()));
    form.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    form.addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#addFiles(event.dataTransfer.files);
    });
  }

  #addFiles(addedFiles) {
    const files = new Map([...this.#files, ...[...addedFiles].map((file) => [file.name, file])]);
    const isTooLarge = [...files.values()].reduce((sum, file) => sum + file.size, 0) > MAX_TOTAL_BYTES;
    this.#input.form.querySelector(".error:not(.field-error)").textContent = isTooLarge ? SIZE_MESSAGE : "";
    this.#setFiles(isTooLarge ? this.#files : files);
  }

  #setFiles(files) {
    this.#files = files;
    const transfer = new DataTransfer();
    for (const file of files.values()) transfer.items.add(file);
    this.#input.files = transfer.files;
    this.querySelector("span").replaceChildren(...[...files.keys()].map((name) => this.#createButton(name)));
  }

  #createButton(name) {
    const button = this.querySelector("template").content.firstElementChild.cloneNode(true);
    button.ariaLabel = `Remove ${name}`;
    button.querySelector("bdi").textContent = name;
    button.addEventListener("click", (event) => {
      if (event.detail > 1) return;
      this.#files.delete(name);
      this.#setFiles(this.#files);
      this.#input.focus();
    });
    return button;
  }
}

customElements.define("covey-attachments", AttachmentPicker);
