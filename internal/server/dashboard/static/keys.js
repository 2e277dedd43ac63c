// The top keys, by request count or by refusal count.

/** @import {TopKey} from "./api.js" */
import { callApi, getTargetId, requestRefresh } from "./api.js";
import { openKeyDialog } from "./dialog.js";
import { createElement, createKeyedList, createMeter, findElement, setBadge, setText } from "./dom.js";
import { describeOverride, formatNumber } from "./format.js";
import { createKeyActions, createKeyButton, findOverride } from "./overrides.js";
import { RateEstimator } from "./rates.js";

const [collapsedRowCount, maxRowCount] = [6, 50];
const list = findElement("#key-list");
const expandButton = findElement("#keys-expand");

let expanded = false;
/** @type {TopKey[]} */
let visibleKeys = [];

const showRows = createKeyedList(list, getTargetId, (/** @type {TopKey} */ initialKey) => {
  let latest = initialKey;
  const rateEstimator = new RateEstimator();
  const [badge, refused, requests, bar] = [
    createElement("span"),
    createElement("b"),
    createElement("span"),
    createMeter(0, "refused"),
  ];
  const row = createElement(
    "li",
    "",
    createElement(
      "div",
      "row-summary",
      createElement("p", "title", createElement("span", "key", initialKey.key.text), badge),
      createElement("p", "note", initialKey.limit),
    ),
    createElement("div", "refusal-ratio note", createElement("p", "", refused, requests), bar),
    createElement(
      "div",
      "actions",
      createKeyButton("Why", initialKey, () => openKeyDialog(latest, rateEstimator.getRate())),
      ...createKeyActions(initialKey),
    ),
  );
  return [
    row,
    (/** @type {TopKey} */ topKey) => {
      latest = topKey;
      rateEstimator.addSample(topKey.requests);
      setBadge(badge, ...describeOverride(findOverride(topKey) ?? {}));
      setText(refused, formatNumber(topKey.refused));
      setText(requests, ` of ${formatNumber(topKey.requests)} refused`);
      bar.style.setProperty("--fraction", String(topKey.refused / topKey.requests));
    },
  ];
});

findElement("#keys-order").addEventListener("change", requestRefresh);
expandButton.addEventListener("click", () => {
  expanded = !expanded;
  requestRefresh();
});

/**
 * @param {string} limit a limit name, or "" for all limits
 * @returns {Promise<{keys: TopKey[]}>}
 */
export function fetchKeys(limit) {
  const refused = findElement("#keys-order").querySelector("[value=refused]:checked") !== null;
  return callApi(`top?${new URLSearchParams({ limit, refused: String(refused), n: String(maxRowCount) })}`);
}

/**
 * @param {TopKey[]} keys
 * @param {string} limit
 */
export function showKeys(keys, limit) {
  // Freeze the row order during hover or keyboard focus, so that a click cannot block the wrong key.
  const isInteracting =
    (list.matches(":hover") && matchMedia("(hover)").matches) || list.matches(":has(:focus-visible)");
  if (isInteracting && visibleKeys.length > 0) {
    const latest = new Map(keys.map((topKey) => [getTargetId(topKey), topKey]));
    visibleKeys = visibleKeys.map((topKey) => latest.get(getTargetId(topKey)) ?? topKey);
  } else {
    visibleKeys = keys.slice(0, expanded ? maxRowCount : collapsedRowCount);
  }
  showRows(visibleKeys);
  setText(
    findElement("#keys-scope"),
    `${limit ? `Of ${limit}, last` : "Last"} 1–2 min${isInteracting ? " · order held" : ""}`,
  );
  expandButton.hidden = keys.length <= collapsedRowCount;
  setText(expandButton, expanded ? "Show fewer" : `Show ${keys.length - collapsedRowCount} more`);
}
