// The metered usage of one limit. A listing scans the store, so it is read less often than the rest of the page.

/** @import {Limit, Usage, UsageReport} from "./api.js" */
import { callApi } from "./api.js";
import {
  addClickHandler,
  createElement,
  createKeyedList,
  createMeter,
  findElement,
  formatError,
  setBadge,
  setText,
} from "./dom.js";
import { formatInteger, splitItems } from "./format.js";

const refreshIntervalMs = 15_000;
/** A listing ends at maxKeyCount keys or maxPageCount pages, which may be empty. */
const [maxKeyCount, maxPageCount] = [5000, 20];
const [collapsedRowCount, maxRowCount] = [6, 100];
const warningFraction = 0.8;

const section = findElement("#usage");
const list = findElement("#usage-list");
const expandButton = findElement("#usage-expand");
/** @type {HTMLFormElement} */
const form = findElement("#usage-form");
/** @type {HTMLSelectElement} */
const limitSelect = findElement("[name=limit]", form);
const errorText = findElement(".error", form);

const dateFormat = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeZone: "UTC" });
const timeFormat = new Intl.DateTimeFormat("en", {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
  timeZone: "UTC",
});

let expanded = false;
/** @type {Usage[]} */
let usages = [];
/** The parameters of the listing that is shown or being read. */
let query = "";
/** Identifies the latest listing, so that an earlier one never overwrites it. */
let listingId = 0;
let nextRefreshAt = 0;

/**
 * Returns the fraction of its quota that a key has used, or 0 if it is unlimited.
 * @param {Usage} usage
 */
function getFraction({ used, quota }) {
  return quota === null ? 0 : used / Math.max(quota, 1);
}

/** @param {Usage} usage */
function formatPeriod({ period_start, period_end }) {
  const isWholeDays = [period_start, period_end].every((time) => time.endsWith("T00:00:00Z"));
  const format = isWholeDays ? dateFormat : timeFormat;
  return `${format.format(new Date(period_start))} until ${format.format(new Date(period_end))}`;
}

const showRows = createKeyedList(
  list,
  (/** @type {Usage} */ usage) => JSON.stringify([usage.key, usage.period_start, usage.period_end]),
  (initialUsage) => {
    const [badge, used, quota, bar] = [
      createElement("span"),
      createElement("b"),
      createElement("span"),
      createMeter(0, "requests"),
    ];
    const row = createElement(
      "li",
      "",
      createElement(
        "div",
        "row-summary",
        createElement("p", "title", createElement("span", "key", initialUsage.key.join(", ") || "All clients"), badge),
        createElement("p", "note", formatPeriod(initialUsage)),
      ),
      createElement("div", "usage-ratio note", createElement("p", "", used, quota), bar),
    );
    return [
      row,
      (usage) => {
        const fraction = getFraction(usage);
        const colorClass = fraction >= 1 ? "refused" : fraction >= warningFraction ? "warning" : "requests";
        // Rounding down shows 100% only for a quota that is spent.
        const percent = Math.floor((usage.used * 100) / Math.max(usage.quota ?? 1, 1));
        if (usage.quota === null) setBadge(badge, "unlimited", "allowed");
        else setBadge(badge, `${formatInteger(percent)}%`, colorClass);
        setText(used, formatInteger(usage.used));
        setText(quota, usage.quota === null ? " used" : ` of ${formatInteger(usage.quota)} used`);
        bar.className = `meter ${colorClass}`;
        bar.hidden = usage.quota === null;
        bar.style.setProperty("--fraction", String(fraction));
      },
    ];
  },
);

const showLimitOptions = createKeyedList(limitSelect, String, (name) => [
  new Option(String(name), String(name)),
  () => {},
]);

function showUsages() {
  showRows(usages.slice(0, expanded ? maxRowCount : collapsedRowCount));
  expandButton.hidden = usages.length <= collapsedRowCount;
  const hiddenCount = Math.min(usages.length, maxRowCount) - collapsedRowCount;
  setText(expandButton, expanded ? "Show fewer" : `Show ${hiddenCount} more`);
}

/** Reads the listing that `query` selects, and shows it unless a later one has started. */
async function loadUsages() {
  const id = ++listingId;
  const parameters = new URLSearchParams(query);
  nextRefreshAt = Infinity;
  /** @type {Usage[]} */
  const loaded = [];
  let [summary, errorMessage] = ["", ""];
  try {
    for (let pageCount = 1; id === listingId && !summary; pageCount++) {
      /** @type {UsageReport} */
      const { usage, next_cursor } = await callApi(`usage?${parameters}`);
      loaded.push(...usage);
      const keyCount = `${formatInteger(loaded.length)} key${loaded.length === 1 ? "" : "s"}`;
      if (!next_cursor) summary = `${keyCount}, by share of quota`;
      else if (loaded.length < maxKeyCount && pageCount < maxPageCount) parameters.set("cursor", next_cursor);
      else summary = `Only ${keyCount} of a longer list; enter a key, or export all with weir usage`;
    }
  } catch (error) {
    [loaded.length, errorMessage] = [0, formatError(error)];
  }
  if (id !== listingId) return;
  nextRefreshAt = performance.now() + refreshIntervalMs;
  usages = loaded.sort((a, b) => getFraction(b) - getFraction(a) || b.used - a.used);
  setText(findElement("#usage-scope"), summary && `${summary} · times in UTC`);
  setText(errorText, errorMessage);
  list.hidden = errorMessage !== "";
  showUsages();
}

function applyForm() {
  const fields = new FormData(form);
  const parameters = new URLSearchParams({ limit: limitSelect.value, period: String(fields.get("period")) });
  for (const part of splitItems(String(fields.get("key")), "\n")) parameters.append("key", part);
  query = String(parameters);
  loadUsages();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  applyForm();
});
for (const select of form.querySelectorAll("select")) select.addEventListener("change", applyForm);
addClickHandler(expandButton, () => {
  expanded = !expanded;
  showUsages();
});

/**
 * Shows the section if any of `limits` is metered, and starts a listing if one is due.
 * @param {Limit[]} limits
 */
export function showUsage(limits) {
  const names = limits.filter(({ metered }) => metered).map(({ name }) => name);
  section.hidden = findElement("nav [href='#usage']").hidden = names.length === 0;
  showLimitOptions(names);
  if (section.hidden || document.hidden) return;
  if (new URLSearchParams(query).get("limit") !== limitSelect.value) applyForm();
  else if (performance.now() >= nextRefreshAt) loadUsages();
}
