// The limits that have a queue, summed over all nodes, and the fair_by keys that they shed.

/** @import {AdaptiveStats, Limit, QueueStats, ShedKey, Status} from "./api.js" */
import { callApi, getTargetId } from "./api.js";
import { createElement, createKeyedList, createMeter, findElement, setBadge, setText } from "./dom.js";
import { describeOverride, formatCount, formatDuration, formatInteger, formatNumber } from "./format.js";
import { getQueueRates, rateHistory } from "./rates.js";

/**
 * @typedef {{label: string, value: string, note: string}} Statistic
 * @typedef {Limit & {queues: QueueStats[]}} QueuedLimit `queues` has one item for each node that has used the limit.
 */

const maxShedKeyCount = 6;
const priorityNames = ["high", "normal", "low"];

/**
 * @template {string} K
 * @param {Record<K, number>[]} items
 * @param {K} field
 */
function sumField(items, field) {
  return items.reduce((sum, item) => sum + item[field], 0);
}

/**
 * Omits the controllers that are at their maximum, which would dominate the sum.
 * @param {AdaptiveStats[]} nodes
 * @returns {Statistic}
 */
function describeAdaptiveLimit(nodes) {
  const [label, reducedCount] = ["Limit", sumField(nodes, "reduced_controllers")];
  if (reducedCount === 0) return { label, value: "Maximum", note: "no overload found" };
  const unreducedCount = sumField(nodes, "controllers") - reducedCount;
  const note =
    unreducedCount > 0
      ? `${formatCount(unreducedCount, "controller")} still at maximum`
      : `sum of ${formatCount(reducedCount, "controller")}`;
  return { label, value: formatInteger(sumField(nodes, "reduced_limit")), note };
}

/**
 * @param {AdaptiveStats[]} nodes
 * @returns {Statistic[]}
 */
function describeControllers(nodes) {
  const latencySeconds = Math.max(0, ...nodes.map((node) => node.latency_sec));
  return [
    describeAdaptiveLimit(nodes),
    { label: "In flight", value: formatInteger(sumField(nodes, "in_flight")), note: "now" },
    {
      label: "Backend latency",
      value: latencySeconds > 0 ? formatDuration(latencySeconds) : "–",
      note: latencySeconds > 0 ? "highest mean" : "not measured yet",
    },
  ];
}

/**
 * @param {QueuedLimit} limit
 * @returns {Statistic[]}
 */
function describeQueue({ name, mode, queues }) {
  const rates = getQueueRates(rateHistory.at(-1), name);
  // In shadow mode no request waits, so there is no order in which to shed.
  if (mode === "shadow")
    return [{ label: "Over the limit", value: `${formatNumber(rates.wouldRefuse)}/s`, note: "would wait or be shed" }];
  const shedPriorities = priorityNames.filter((priority) => rates.shed[priority] > 0);
  const shedRate = shedPriorities.reduce((sum, priority) => sum + rates.shed[priority], 0);
  return [
    { label: "Waiting", value: formatInteger(sumField(queues, "waiting")), note: "now" },
    {
      label: "Queue wait",
      value: rates.waits > 0 ? formatDuration(rates.waitSeconds / rates.waits) : "–",
      note: rates.waits > 0 ? `mean of ${formatNumber(rates.waits)}/s admitted` : "none admitted after a wait",
    },
    {
      label: "Shed",
      value: `${formatNumber(shedRate)}/s`,
      note: shedPriorities.map((priority) => `${formatNumber(rates.shed[priority])} ${priority}`).join(", "),
    },
  ];
}

/**
 * @param {Statistic} statistic
 * @returns {[HTMLElement, (statistic: Statistic) => void]}
 */
function createStatisticRow({ label }) {
  const [value, note] = [createElement("b"), createElement("dd", "note")];
  return [
    createElement("div", "", createElement("dt", "note", label), createElement("dd", "", value), note),
    (statistic) => {
      setText(value, statistic.value);
      setText(note, statistic.note);
    },
  ];
}

const showLimitRows = createKeyedList(
  findElement("#queue-list"),
  (/** @type {QueuedLimit} */ limit) => limit.name,
  ({ name }) => {
    const [badge, list] = [createElement("span"), createElement("dl", "statistics")];
    const showStatistics = createKeyedList(list, ({ label }) => label, createStatisticRow);
    return [
      createElement("li", "", createElement("p", "title", createElement("span", "key", name), badge), list),
      (limit) => {
        const controllers = limit.queues.flatMap((queue) => queue.adaptive ?? []);
        setBadge(badge, ...describeOverride(limit));
        showStatistics(
          limit.mode === "off"
            ? []
            : [...(limit.adaptive ? describeControllers(controllers) : []), ...describeQueue(limit)],
        );
      },
    ];
  },
);

// The rows have no actions, because an override or a reset applies to a limit's key, not to its fair_by key.
const showKeyRows = createKeyedList(
  findElement("#shed-list"),
  getTargetId,
  (/** @type {ShedKey & {fraction: number}} */ { limit, key }) => {
    const [count, bar] = [createElement("b"), createMeter(0, "refused")];
    const row = createElement(
      "li",
      "",
      createElement(
        "p",
        "row-summary title",
        createElement("span", "key", key.text),
        createElement("span", "note", limit),
      ),
      createElement("div", "refusal-ratio note", createElement("p", "", count, " shed"), bar),
    );
    return [
      row,
      ({ shed, fraction }) => {
        setText(count, formatNumber(shed));
        bar.style.setProperty("--fraction", String(fraction));
      },
    ];
  },
);

/** @param {Status} status */
export async function showQueues({ limits, nodes }) {
  const queuedLimits = limits.filter((limit) => limit.queued);
  findElement("#queues").hidden = findElement("nav [href='#queues']").hidden = queuedLimits.length === 0;
  if (queuedLimits.length === 0) return;
  const countsByName = Map.groupBy(
    nodes.flatMap((node) => node.limits),
    ({ name }) => name,
  );
  showLimitRows(
    queuedLimits.map((limit) => ({
      ...limit,
      queues: countsByName.get(limit.name)?.flatMap(({ queue }) => queue ?? []) ?? [],
    })),
  );
  /** @type {{keys: ShedKey[]}} */
  const { keys } = await callApi(`shed?n=${maxShedKeyCount}`);
  showKeyRows(keys.map((shedKey) => ({ ...shedKey, fraction: shedKey.shed / keys[0].shed })));
}
