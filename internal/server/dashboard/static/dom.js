// DOM helpers. Strings are inserted only as text nodes, never parsed as HTML.

/**
 * Returns the first element under `root` that matches `selector`, and throws if there is none.
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} selector
 * @param {ParentNode} [root]
 * @returns {T}
 */
export function findElement(selector, root = document) {
  const element = root.querySelector(selector);
  if (!element) throw new Error(`no element matches selector ${selector}`);
  return /** @type {T} */ (element);
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string} [className]
 * @param {(Node | string)[]} children
 */
export function createElement(tag, className = "", ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * Skips an unchanged `text`, to preserve the selection and avoid repeated screen reader announcements.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * @param {Element} element
 * @param {string} text
 * @param {string} colorClass
 */
export function setBadge(element, text, colorClass) {
  setText(element, text);
  element.className = `badge ${colorClass}`;
}

/**
 * @param {number} fraction from 0 to 1
 * @param {string} colorClass
 */
export function createMeter(fraction, colorClass) {
  const bar = createElement("span", `meter ${colorClass}`);
  bar.style.setProperty("--fraction", String(fraction));
  return bar;
}

/**
 * Returns a function that renders items into `list`. Rows are reused by ID across
 * calls, which preserves the keyboard focus.
 * @template T
 * @param {HTMLElement} list
 * @param {(item: T) => string} getId
 * @param {(item: T) => [HTMLElement, (item: T) => void]} createRow returns a row and its update function
 * @returns {(items: T[]) => void}
 */
export function createKeyedList(list, getId, createRow) {
  /** @type {Map<string, ReturnType<typeof createRow>>} */
  let rows = new Map();
  return (items) => {
    const previousRows = rows;
    rows = new Map(items.map((item) => [getId(item), previousRows.get(getId(item)) ?? createRow(item)]));
    for (const [id, [row]] of previousRows) if (!rows.has(id)) row.remove();
    [...rows.values()].forEach(([row, update], i) => {
      if (list.children[i] !== row) list.insertBefore(row, list.children[i] ?? null);
      update(items[i]);
    });
  };
}

/** @param {unknown} error */
export function formatError(error) {
  const text = error instanceof Error ? error.message : String(error);
  return `The operation failed: ${text}.`;
}

/**
 * Runs `action` on each click, and shows its error in a toast. Ignores clicks while `action` is pending.
 * @param {HTMLElement} element
 * @param {() => unknown} action
 */
export function addClickHandler(element, action) {
  element.addEventListener("click", async () => {
    if (element.ariaDisabled) return;
    element.ariaDisabled = "true"; // the disabled attribute would remove the focus
    try {
      await action();
    } catch (error) {
      showToast(formatError(error));
    }
    element.ariaDisabled = null;
  });
}

/**
 * @param {string} label
 * @param {() => unknown} action
 */
export function createButton(label, action) {
  const element = createElement("button", "", label);
  element.type = "button";
  addClickHandler(element, action);
  return element;
}

/**
 * Calls `action` with the fields of `form` on submit, and shows its error in the form.
 * @param {HTMLFormElement} form
 * @param {(fields: Record<string, string>) => Promise<void>} action
 */
export function addSubmitHandler(form, action) {
  const error = findElement(".error", form);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setText(error, "");
    const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));
    action(fields).catch((cause) => setText(error, formatError(cause)));
  });
}

/**
 * Shows `text` until it is dismissed or the next toast replaces it.
 * @param {string} text
 * @param {() => Promise<void>} [undo]
 */
export function showToast(text, undo) {
  const container = findElement("#toast");
  const dismissButton = createButton("Dismiss", () => container.replaceChildren());
  dismissButton.className = "text-button";
  container.replaceChildren(createElement("span", "", text), undo ? createButton("Undo", undo) : "", dismissButton);
}
