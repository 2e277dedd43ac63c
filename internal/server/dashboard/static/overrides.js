// The list of active key and mode overrides, and the action buttons for a key.

/** @import {Override, OverrideList, LimitParams, KeyTarget} from "./api.js" */
import { getTargetId, postChange, toKeyRequest } from "./api.js";
import { createButton, createElement, createKeyedList, findElement, setBadge, setText, showToast } from "./dom.js";
import { describeOverride, formatDuration } from "./format.js";

const maxListedOverrides = 200;
const reason = "from the dashboard";

/** @type {Map<string, Override>} */
let activeOverrides = new Map();
/** The node's Unix time. Overrides expire by the node's clock, which may differ from the browser's. */
let nodeTimeMs = 0;

/** @param {KeyTarget} target */
export function findOverride(target) {
  return activeOverrides.get(getTargetId(target));
}

/** @param {Override} entry */
function getRemainingSeconds({ until }) {
  return until ? (Date.parse(until) - nodeTimeMs) / 1000 : Infinity;
}

/** @param {Override} entry */
export function formatExpiry(entry) {
  return entry.until ? `ends in ${formatDuration(getRemainingSeconds(entry))}` : "has no end";
}

/** @param {Override} entry */
async function clearOverride({ limit, key }) {
  await (key
    ? postChange("overrides/clear", { ...toKeyRequest({ limit, key }), reason })
    : postChange("mode", { limit, mode: "clear", reason }));
  showToast(`${key?.text ?? limit} follows the policy again.`);
}

/**
 * Sets an override, and shows a toast whose Undo button restores the previous one.
 * @param {{limit: string, key: string[], for: string, reason?: string} & LimitParams} request
 */
export async function setOverride(request) {
  const previousOverrides = activeOverrides;
  const created = await postChange("overrides", request);
  const replaced = previousOverrides.get(getTargetId(created));
  showToast(`${created.key?.text} on ${created.limit}: ${describeOverride(created)[0]}, for ${request.for}.`, () => {
    if (!replaced || getRemainingSeconds(replaced) <= 0) return clearOverride(created);
    const { rates, capacity, concurrent, reason } = replaced;
    return setOverride({
      ...request,
      rates,
      capacity,
      concurrent,
      reason,
      for: `${Math.ceil(getRemainingSeconds(replaced))}s`,
    });
  });
}

/**
 * Returns the Allow, Block and Reset buttons for `target`.
 * @param {KeyTarget} target
 */
export function createKeyActions(target) {
  const createOneHourAction = (/** @type {string} */ rate) => () =>
    setOverride({ ...toKeyRequest(target), rates: [rate], for: "1h", reason });
  const resetKey = async () => {
    await postChange("reset", { ...toKeyRequest(target), reason });
    showToast(`${target.key.text} has its quota of ${target.limit} back, and no ban.`);
  };
  return [
    createKeyButton("Allow 1 h", target, createOneHourAction("unlimited")),
    createKeyButton("Block 1 h", target, createOneHourAction("0")),
    createKeyButton("Reset", target, resetKey),
  ];
}

/**
 * Returns a button whose ARIA label includes the key and the limit.
 * @param {string} label
 * @param {Pick<Override, "limit" | "key">} target
 * @param {() => unknown} action
 */
export function createKeyButton(label, { limit, key }, action) {
  const element = createButton(label, action);
  element.ariaLabel = `${label}: ${key?.text ?? "the mode"} on ${limit}`;
  return element;
}

const showRows = createKeyedList(findElement("#override-list"), getTargetId, (/** @type {Override} */ initialEntry) => {
  const [name, badge, note] = [createElement("span", "key"), createElement("span"), createElement("p", "note")];
  const rowSummary = createElement("div", "row-summary", createElement("p", "title", name, badge), note);
  const row = createElement(
    "li",
    "",
    rowSummary,
    createElement(
      "div",
      "actions",
      createKeyButton("End now", initialEntry, () => clearOverride(initialEntry)),
    ),
  );
  return [
    row,
    (/** @type {Override} */ entry) => {
      const inactive = entry.inactive && `inactive: ${entry.inactive}`;
      setText(name, entry.key?.text ?? "Every key");
      setBadge(badge, ...describeOverride(entry));
      setText(note, [entry.limit, formatExpiry(entry), entry.reason, inactive].filter(Boolean).join(" · "));
    },
  ];
});

/**
 * @param {OverrideList} overrideList
 * @param {string} nodeTime an RFC 3339 timestamp
 */
export function showOverrides({ overrides, modes }, nodeTime) {
  const entries = [...modes, ...overrides.toReversed()];
  activeOverrides = new Map(entries.map((entry) => [getTargetId(entry), entry]));
  nodeTimeMs = Date.parse(nodeTime);
  setText(
    findElement("#overrides-count"),
    entries.length > maxListedOverrides ? `The latest ${maxListedOverrides} of ${entries.length}` : "On every node",
  );
  showRows(entries.slice(0, maxListedOverrides));
}
