// The controls of "weir demo". The types mirror internal/demo/controls.go and burst.go.

/** @import {Limit} from "./api.js" */
import { callApi, requestRefresh } from "./api.js";
import { showBackend } from "./demo-backend.js";
import { addClickHandler, createElement, createMeter, findElement, formatError, setText, showToast } from "./dom.js";
import { formatNumber } from "./format.js";

/**
 * @typedef {{load: number, max_load: number, algorithm: string, algorithms: string[], cut: boolean,
 *   answered: number[], failed: number, service_ms: number, min_service_ms: number, max_service_ms: number,
 *   capacity: number, succeeded: number, timed_out: number, at: string}} DemoState
 * @typedef {{limit: number, window_sec: number, sent: number, took_sec: number,
 *   results: {algorithm: string, before: number, after: number}[]}} BurstResult
 */

/** @type {HTMLInputElement} */
const loadSlider = findElement("#demo-load");
/** @type {HTMLInputElement} */
const serviceSlider = findElement("#demo-service");
/** @type {HTMLSelectElement} */
const algorithm = findElement("#demo-algorithm");
const [outageButton, burstOutput] = [findElement("#demo-outage"), findElement("#demo-result")];

let isStoreDisconnected = false;

/** @param {string} name such as "token_bucket" */
function formatAlgorithmName(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

// Updates are serialized, so that the last of several rapid key presses takes effect.
let updateQueue = Promise.resolve();
let pendingCount = 0;

/** @param {Partial<DemoState>} settings */
function updateSettings(settings) {
  pendingCount++;
  updateQueue = updateQueue
    .then(() => callApi("demo", settings))
    .then(requestRefresh, (error) => showToast(formatError(error)))
    .finally(() => pendingCount--);
  return updateQueue;
}

function showLoad() {
  setText(findElement("#demo-load-text"), `${loadSlider.value} requests/s`);
}

function showServiceTime() {
  setText(findElement("#demo-service-text"), `${serviceSlider.value} ms a request`);
}

serviceSlider.addEventListener("input", showServiceTime);
serviceSlider.addEventListener("change", () => updateSettings({ service_ms: serviceSlider.valueAsNumber }));
loadSlider.addEventListener("input", showLoad);
loadSlider.addEventListener("change", () => updateSettings({ load: loadSlider.valueAsNumber }));
algorithm.addEventListener("change", () => updateSettings({ algorithm: algorithm.value }));
addClickHandler(outageButton, () => updateSettings({ cut: !isStoreDisconnected }));
addClickHandler(findElement("#demo-burst"), async () => {
  burstOutput.replaceChildren(createElement("p", "note", "Waiting for a window to end…"));
  /** @type {BurstResult} */
  const burst = await callApi("demo/burst", {}).finally(() => burstOutput.replaceChildren());
  const rows = burst.results.map(({ algorithm, before, after }) => {
    const limitRatio = (before + after) / burst.limit;
    return createElement(
      "li",
      "",
      createElement(
        "p",
        "",
        `${formatAlgorithmName(algorithm)} passed `,
        createElement("b", "", String(before + after)),
      ),
      createMeter(limitRatio / 2, limitRatio >= 1.5 ? "warning" : "allowed"),
      createElement("p", "note", `${before} before, ${after} after: ${limitRatio.toFixed(1)}× the limit`),
    );
  });
  const summary = `Each algorithm allows ${burst.limit} in ${burst.window_sec} s, and was sent ${burst.sent} within ${burst.took_sec.toFixed(1)} s.`;
  burstOutput.replaceChildren(createElement("p", "note", summary), createElement("ul", "", ...rows));
});

/** @param {Limit[]} limits */
export async function showDemo(limits) {
  const wasIdle = pendingCount === 0;
  /** @type {DemoState} */
  const state = await callApi("demo");
  if (algorithm.length === 0)
    algorithm.append(...state.algorithms.map((name) => new Option(formatAlgorithmName(name), name)));
  if (wasIdle && pendingCount === 0 && !loadSlider.matches(":active") && !serviceSlider.matches(":active")) {
    loadSlider.max = String(state.max_load);
    loadSlider.valueAsNumber = state.load;
    if (algorithm.value !== state.algorithm) algorithm.value = state.algorithm;
    showLoad();
    serviceSlider.min = String(state.min_service_ms);
    serviceSlider.max = String(state.max_service_ms);
    serviceSlider.valueAsNumber = state.service_ms;
    showServiceTime();
  }
  setText(findElement("#demo-capacity"), formatNumber(state.capacity));
  showBackend(state, limits);
  isStoreDisconnected = state.cut;
  setText(outageButton, isStoreDisconnected ? "Bring the store back" : "Cut the store off");
  const outageSummary = `Since the cut, the gateways answered ${state.answered.map(formatNumber).join(" and ")}; ${formatNumber(state.failed)} failed.`;
  setText(
    findElement("#demo-outage-summary"),
    isStoreDisconnected ? outageSummary : "Each gateway then limits by itself.",
  );
  findElement("#demo").hidden = false;
}
