// The table of limits. The selected limit also shows its rule and a form that sets its mode.

/** @import {Limit} from "./api.js" */
import { postChange, requestRefresh } from "./api.js";
import {
  addSubmitHandler,
  createButton,
  createElement,
  createKeyedList,
  findElement,
  setBadge,
  setText,
  showToast,
} from "./dom.js";
import { describeOverride, formatNumber } from "./format.js";
import { getRates, rateHistory } from "./rates.js";

/** @type {Limit} */
const allRequests = { name: "", mode: "", description: [] };
/** @type {HTMLFormElement} */
const form = findElement("#mode-form");

/** The name of the limit that filters the chart and the top keys, or "" for all limits. */
export let selectedLimit = "";

const showRows = createKeyedList(
  findElement("#limit-list"),
  (/** @type {Limit} */ limit) => limit.name,
  ({ name }) => {
    const selectButton = createButton(name || "All requests", () => {
      selectedLimit = name;
      requestRefresh();
    });
    const [mode, allowed, refused] = [
      createElement("span"),
      createElement("td", "number"),
      createElement("td", "number"),
    ];
    const row = createElement(
      "tr",
      "",
      createElement("th", "", selectButton),
      createElement("td", "", mode),
      allowed,
      refused,
    );
    return [
      row,
      (limit) => {
        const rates = getRates(rateHistory.at(-1), name);
        selectButton.ariaPressed = String(name === selectedLimit);
        row.classList.toggle("idle", rates.allowed + rates.refused === 0);
        setBadge(mode, ...describeOverride(limit));
        setText(allowed, formatNumber(rates.allowed));
        setText(refused, formatNumber(rates.refused));
      },
    ];
  },
);

const showRule = createKeyedList(findElement("#limit-rule"), String, (line) => [
  createElement("li", "", String(line)),
  () => {},
]);

/** @param {Limit[]} limits */
export function showLimits(limits) {
  const limit = limits.find(({ name }) => name === selectedLimit) ?? allRequests;
  selectedLimit = limit.name;
  showRows([allRequests, ...limits]);
  showRule([...new Set(limit.description)]);
  form.hidden = limit === allRequests;
}

addSubmitHandler(form, async (fields) => {
  const { limit, mode } = await postChange("mode", { ...fields, for: fields.for.trim(), limit: selectedLimit });
  showToast(`The mode of ${limit} is now ${mode}.`);
});
