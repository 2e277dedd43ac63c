// Computes request rates from the nodes' cumulative counters.

/** @import {NodeStatus, LimitCounts, QueueStats} from "./api.js" */

/**
 * @typedef {{allowed: number, refused: number}} OutcomeValues
 * @typedef {{waits: number, waitSeconds: number, wouldRefuse: number, shed: Record<string, number>}} QueueRates
 *   `shed` is keyed by priority.
 * @typedef {object} Sample Per-second rates, summed over all nodes, at one point in time.
 * @property {number} time in seconds, by the browser's clock
 * @property {OutcomeValues} total
 * @property {number} lookups
 * @property {boolean} outage
 * @property {Map<string, OutcomeValues>} limits only the limits with a nonzero rate
 * @property {Map<string, QueueRates>} queues by limit
 * @property {Map<string, number>} nodes
 */

const historySeconds = 300;
/** A rate over a shorter interval is dominated by noise. */
export const minIntervalSeconds = 0.7;

/** @type {Map<string, [NodeStatus] | [NodeStatus, NodeStatus]>} each node's latest and previous report */
let reports = new Map();
/** @type {Sample[]} */
export const rateHistory = [];

/**
 * Appends a sample to `rateHistory`. Each node's rate uses that node's timestamps, so
 * a late report or a membership change does not cause a spike.
 * @param {NodeStatus[]} nodes
 */
export function recordSample(nodes) {
  reports = new Map(nodes.map((node) => [node.id, updateReportPair(node)]));
  const time = Date.now() / 1000;
  const outage = nodes.some((node) => !node.store.healthy);
  /** @type {Sample} */
  const sample = {
    time,
    outage,
    total: { allowed: 0, refused: 0 },
    lookups: 0,
    limits: new Map(),
    queues: new Map(),
    nodes: new Map(),
  };
  for (const [currentReport, previousReport] of reports.values())
    if (previousReport) addNodeRates(sample, currentReport, previousReport);

  const secondsSinceLastSample = time - (rateHistory.at(-1)?.time ?? 0);
  if (sample.nodes.size > 0 && secondsSinceLastSample >= minIntervalSeconds) rateHistory.push(sample);
  while (rateHistory[0]?.time < time - historySeconds) rateHistory.shift();
}

/**
 * @param {NodeStatus} node
 * @returns {[NodeStatus] | [NodeStatus, NodeStatus]}
 */
function updateReportPair(node) {
  const reportPair = reports.get(node.id);
  const intervalSeconds = reportPair ? getElapsedSeconds(reportPair[0], node) : -1;
  if (!reportPair || intervalSeconds < 0) return [node];
  return intervalSeconds < minIntervalSeconds ? reportPair : [node, reportPair[0]];
}

/**
 * @param {NodeStatus} previousReport
 * @param {NodeStatus} currentReport
 */
function getElapsedSeconds(previousReport, currentReport) {
  return (Date.parse(currentReport.at) - Date.parse(previousReport.at)) / 1000;
}

/**
 * @param {Sample} sample
 * @param {NodeStatus} currentReport
 * @param {NodeStatus} previousReport
 */
function addNodeRates(sample, currentReport, previousReport) {
  const intervalSeconds = getElapsedSeconds(previousReport, currentReport);
  /** @type {(count: number, previousCount: number) => number} */
  const computeRate = (count, previousCount) => Math.max(count - previousCount, 0) / intervalSeconds;
  /** @type {(sum: OutcomeValues, counts: OutcomeValues, previousCounts: OutcomeValues) => OutcomeValues} */
  const addRates = (sum, counts, previousCounts) => ({
    allowed: sum.allowed + computeRate(counts.allowed, previousCounts.allowed),
    refused: sum.refused + computeRate(counts.refused, previousCounts.refused),
  });

  const nodeRates = addRates(zeroRates, getNodeCounts(currentReport), getNodeCounts(previousReport));
  sample.nodes.set(currentReport.id, nodeRates.allowed + nodeRates.refused);
  sample.total = addRates(sample.total, getNodeCounts(currentReport), getNodeCounts(previousReport));
  sample.lookups += computeRate(currentReport.store.lookups, previousReport.store.lookups);
  const previousLimits = new Map(previousReport.limits.map((limit) => [limit.name, limit]));
  for (const limit of currentReport.limits) {
    const previousLimit = previousLimits.get(limit.name);
    const sum = addRates(
      sample.limits.get(limit.name) ?? zeroRates,
      getLimitCounts(limit),
      previousLimit ? getLimitCounts(previousLimit) : zeroRates,
    );
    if (sum.allowed + sum.refused > 0) sample.limits.set(limit.name, sum);
    if (limit.queue)
      sample.queues.set(
        limit.name,
        addQueueRates(getQueueRates(sample, limit.name), limit, previousLimit, computeRate),
      );
  }
}

/**
 * Adds one node's rates to `sum`, and returns it.
 * @param {QueueRates} sum
 * @param {LimitCounts} limit
 * @param {LimitCounts | undefined} previousLimit
 * @param {(count: number, previousCount: number) => number} computeRate
 */
function addQueueRates(sum, { queue, would_refuse }, previousLimit, computeRate) {
  const previousQueue = previousLimit?.queue;
  sum.wouldRefuse += computeRate(would_refuse, previousLimit?.would_refuse ?? 0);
  sum.waits += computeRate(queue?.waits ?? 0, previousQueue?.waits ?? 0);
  sum.waitSeconds += computeRate(queue?.wait_sec ?? 0, previousQueue?.wait_sec ?? 0);
  for (const priority of Object.keys(queue?.shed ?? {})) {
    const rate = computeRate(getShedCount(queue, priority), getShedCount(previousQueue, priority));
    sum.shed[priority] = (sum.shed[priority] ?? 0) + rate;
  }
  return sum;
}

/**
 * @param {QueueStats | undefined} queue
 * @param {string} priority
 */
function getShedCount(queue, priority) {
  return Object.values(queue?.shed[priority] ?? {}).reduce((sum, count) => sum + count, 0);
}

/** @type {OutcomeValues} */
const zeroRates = { allowed: 0, refused: 0 };

/**
 * Counts as refused every request that the node rejected instead of forwarding.
 * @param {NodeStatus} node
 */
function getNodeCounts({ requests }) {
  const { allowed, refused, invalid, unavailable, overloaded } = requests;
  return { allowed, refused: refused + invalid + unavailable + overloaded };
}

/** @param {LimitCounts} limit */
function getLimitCounts(limit) {
  return { allowed: limit.allowed + limit.delayed, refused: limit.refused + limit.banned + limit.would_refuse };
}

/**
 * @param {Sample | undefined} sample
 * @param {string} limit a limit name, or "" for all requests
 */
export function getRates(sample, limit) {
  return (limit ? sample?.limits.get(limit) : sample?.total) ?? zeroRates;
}

/**
 * @param {Sample | undefined} sample
 * @param {string} limit
 * @returns {QueueRates}
 */
export function getQueueRates(sample, limit) {
  return sample?.queues.get(limit) ?? { waits: 0, waitSeconds: 0, wouldRefuse: 0, shed: {} };
}

/** Estimates the rate of a counter over the last 10 s. The counter decreases when its window rotates. */
export class RateEstimator {
  /** @type {{time: number, count: number}[]} */
  samples = [];

  /** @param {number} count */
  addSample(count) {
    const time = performance.now() / 1000;
    const wasReset = count < (this.samples.at(-1)?.count ?? 0);
    this.samples = wasReset ? [] : this.samples.filter((sample) => sample.time > time - 10);
    this.samples.push({ time, count });
  }

  /** Returns the rate per second, or undefined if the samples span less than 3 s. */
  getRate() {
    const [first, last] = [this.samples[0], this.samples.at(-1)];
    return last && last.time - first.time >= 3 ? (last.count - first.count) / (last.time - first.time) : undefined;
  }
}
