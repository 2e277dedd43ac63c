// The dialog that explains a key's refusals and sets an override.

/** @import {Limit, TopKey} from "./api.js" */
import { toKeyRequest } from "./api.js";
import { addSubmitHandler, createElement, findElement, setText } from "./dom.js";
import { describeOverride, formatCount, formatNumber, splitItems } from "./format.js";
import { findOverride, formatExpiry, setOverride } from "./overrides.js";

/** @type {HTMLDialogElement} */
const dialog = findElement("#key-dialog");
/** @type {HTMLFormElement} */
const form = findElement("#override-form");

/** @type {Limit[]} */
let limits = [];
/** @type {TopKey | undefined} undefined if the user enters the key in the form */
let selectedKey;

/** @param {Limit[]} currentLimits */
export function setLimits(currentLimits) {
  limits = currentLimits;
}

/**
 * @param {TopKey} [topKey]
 * @param {number} [rate] the key's requests per second, if known
 */
export function openKeyDialog(topKey, rate) {
  selectedKey = topKey;
  form.reset();
  setText(findElement(".error", form), "");
  setText(findElement("#key-title"), topKey?.key.text ?? "New override");
  findElement("#key-summary").replaceChildren(...(topKey ? createKeySummary(topKey, rate) : []));
  findElement("#override-target").hidden = topKey !== undefined;
  findElement("[name=limit]", form).replaceChildren(...limits.map(({ name }) => new Option(name, name)));
  dialog.showModal();
}

/**
 * @param {TopKey} topKey
 * @param {number} [rate]
 */
function createKeySummary(topKey, rate) {
  const limit = limits.find(({ name }) => name === topKey.limit);
  const verb = limit?.mode === "shadow" ? "would have refused" : "refused";
  const refusedText = `${formatNumber(topKey.refused)} (${Math.round((100 * topKey.refused) / topKey.requests)}%)`;
  const summary = `Of its ${formatCount(topKey.requests, "request")} in the last minute or two, ${topKey.limit} ${verb} ${topKey.refused ? refusedText : "none"}.`;
  const rateText = rate ? ` It now sends about ${formatNumber(rate)} a second.` : "";
  const ruleItems = (limit?.description ?? []).map((line) => createElement("li", "", line));
  const activeOverride = findOverride(topKey);
  if (activeOverride) {
    const text = `This key has an override: ${describeOverride(activeOverride)[0]}. It ${formatExpiry(activeOverride)}.`;
    ruleItems.push(
      createElement(
        "li",
        "",
        createElement("b", "", text),
        activeOverride.reason ? ` Reason: ${activeOverride.reason}` : "",
      ),
    );
  }
  return [
    createElement("p", `outcome ${topKey.refused ? "refused" : "allowed"}`, summary, rateText),
    createElement("ul", "inset rule", ...ruleItems),
  ];
}

addSubmitHandler(form, async (fields) => {
  const parseOptionalNumber = (/** @type {string} */ text) => (text === "" ? undefined : Number(text));
  const rates = splitItems(fields.rates, /(?<!\d),|,(?!\d{3})/); // does not split at a thousands separator, as in 1,000
  await setOverride({
    ...(selectedKey ? toKeyRequest(selectedKey) : { limit: fields.limit, key: splitItems(fields.key, "\n") }),
    rates: rates.length > 0 ? rates : undefined,
    capacity: parseOptionalNumber(fields.capacity),
    concurrent: parseOptionalNumber(fields.concurrent),
    for: fields.for.trim(),
    reason: fields.reason,
  });
  dialog.close();
});

findElement("#override-new").addEventListener("click", () => openKeyDialog());
findElement("#key-close").addEventListener("click", () => dialog.close());
