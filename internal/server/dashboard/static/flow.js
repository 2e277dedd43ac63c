// The live traffic diagram. Each edge emits marks in proportion to its measured rate,
// and flow.css animates them.

/** @import {Status} from "./api.js" */
/** @import {Sample} from "./rates.js" */
import { createElement, findElement, setText } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const tickSeconds = 0.1;
const maxListedNodes = 3;

const diagram = findElement("#flow");
const pauseButton = findElement("#flow-pause");
const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

class DiagramEdge {
  marksPerSecond = 0;
  pendingMarks = 0;

  /**
   * @param {string} name
   * @param {number} durationSeconds the duration of a mark's animation
   * @param {number} [density] the fraction of marks to draw; below 1 for a short edge
   */
  constructor(name, durationSeconds, density = 1) {
    this.element = findElement(`#edge-${name}`);
    this.markContainer = findElement(".mark-container", this.element);
    this.durationSeconds = durationSeconds;
    this.density = density;
    this.element.style.setProperty("--animation-duration", `${durationSeconds}s`);
    this.markContainer.addEventListener("animationend", (event) => /** @type {Element} */ (event.target).remove());
  }

  /**
   * @param {number} rate
   * @param {number} total
   * @param {number} requestsPerMark
   */
  setRate(rate, total, requestsPerMark) {
    setText(findElement("b", this.element), formatNumber(rate));
    this.element.style.setProperty("--fraction", String(Math.min(rate / (total || 1), 1)));
    const wasEmpty = this.markContainer.childElementCount === 0;
    this.marksPerSecond = (rate / requestsPerMark) * this.density;
    if (isPaused() || wasEmpty || rate === 0) this.populateMarks();
  }

  /** Replaces the edge's marks with the steady-state number for the current rate. */
  populateMarks() {
    const count = Math.ceil(this.marksPerSecond * this.durationSeconds);
    if (count === this.markContainer.childElementCount) return;
    // Multiples of the golden ratio give evenly distributed, deterministic offsets.
    this.markContainer.replaceChildren(
      ...Array.from({ length: count }, (_, i) => createMark((i + 0.5) / count, (i * 0.618) % 1)),
    );
  }

  emitMarks() {
    for (this.pendingMarks += this.marksPerSecond * tickSeconds; this.pendingMarks >= 1; this.pendingMarks--) {
      this.markContainer.append(createMark((Math.random() * tickSeconds) / this.durationSeconds, Math.random()));
    }
  }
}

/**
 * @param {number} progress
 * @param {number} crossOffset
 */
function createMark(progress, crossOffset) {
  const element = createElement("i", "mark");
  element.style.setProperty("--initial-progress", String(progress));
  element.style.setProperty("--cross-offset", String(crossOffset));
  return element;
}

const edges = {
  requests: new DiagramEdge("requests", 2.6),
  allowed: new DiagramEdge("allowed", 2.6),
  refused: new DiagramEdge("refused", 2.6),
  lookups: new DiagramEdge("lookups", 1.4, 0.3),
};

function isPaused() {
  return diagram.classList.contains("paused");
}

/** @param {boolean} paused */
function setPaused(paused) {
  diagram.classList.toggle("paused", paused);
  setText(pauseButton, paused ? "Play motion" : "Pause motion");
}

setPaused(reducedMotion.matches);
reducedMotion.addEventListener("change", () => setPaused(reducedMotion.matches));
pauseButton.addEventListener("click", () => setPaused(!isPaused()));
setInterval(() => {
  if (!isPaused() && !document.hidden) for (const edge of Object.values(edges)) edge.emitMarks();
}, tickSeconds * 1000);

/**
 * Returns the number of requests that one mark represents: 1, 2, 5, 10, 20 and so on.
 * @param {number} rate
 */
function computeRequestsPerMark(rate) {
  const maxMarksPerSecond = Math.max(edges.requests.markContainer.clientWidth / 25, 5);
  const minRequestsPerMark = Math.max(rate / maxMarksPerSecond, 1);
  const powerOfTen = 10 ** Math.floor(Math.log10(minRequestsPerMark));
  return powerOfTen * ([1, 2, 5].find((step) => step * powerOfTen >= minRequestsPerMark) ?? 10);
}

/**
 * @param {Status} status
 * @param {Sample | undefined} sample
 */
export function showFlow({ nodes, partial }, sample) {
  const { kind, shared } = nodes[0].store;
  const failingCount = nodes.filter((node) => !node.store.healthy).length;
  diagram.classList.toggle("store-failing", failingCount === nodes.length);
  diagram.classList.toggle("local-store", !shared);
  setText(findElement("#flow-store"), failingCount > 0 ? "failing" : kind);
  setText(findElement("#flow-gateways"), partial ? "This gateway" : formatCount(nodes.length, "gateway"));

  const listedNodes = nodes.slice(0, nodes.length > maxListedNodes ? maxListedNodes - 1 : maxListedNodes);
  const rows = listedNodes.map(({ id }) =>
    createElement(
      "li",
      "",
      createElement("code", "", id),
      createElement("b", "", `${formatNumber(sample?.nodes.get(id) ?? 0)}/s`),
    ),
  );
  if (listedNodes.length < nodes.length)
    rows.push(createElement("li", "note", `and ${nodes.length - listedNodes.length} more`));
  if (partial) rows.push(createElement("li", "note", "other nodes are unknown"));
  findElement("#flow-nodes").replaceChildren(...rows);

  if (!sample) return;
  const { allowed, refused } = sample.total;
  const total = allowed + refused;
  const requestsPerMark = computeRequestsPerMark(total);
  setText(findElement("#flow-scale"), `One mark is ${formatCount(requestsPerMark, "request")}`);
  edges.requests.setRate(total, total, requestsPerMark);
  edges.allowed.setRate(allowed, total, requestsPerMark);
  edges.refused.setRate(refused, total, requestsPerMark);
  edges.lookups.setRate(shared ? sample.lookups : total, total, requestsPerMark);
}

/** Clears the edges, to indicate that the rates are unknown. */
export function clearFlow() {
  for (const edge of Object.values(edges)) {
    edge.setRate(0, 0, 1);
    setText(findElement("b", edge.element), "–");
  }
}
