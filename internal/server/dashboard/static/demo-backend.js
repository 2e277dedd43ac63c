// The demo's protection switch and goodput chart.

/** @import {Limit} from "./api.js" */
/** @import {DemoState} from "./demo.js" */
import { postChange } from "./api.js";
import { addClickHandler, findElement, setText } from "./dom.js";
import { createLegendHooks, createPlot, createSeries, dash, getTranslucentColor } from "./plot.js";
import { minIntervalSeconds } from "./rates.js";

/** The adaptive limit in internal/demo/policy.yaml, which is in shadow mode unless overridden. */
const limitName = "backend";
const historySeconds = 120;

const protectionSwitch = findElement("#demo-protection");
const plot = createPlot(
  findElement("#goodput-chart"),
  [
    createSeries("--allowed", { fill: () => getTranslucentColor("--allowed", 12) }),
    createSeries("--refused", { dash }),
  ],
  createLegendHooks(findElement("#goodput-time"), [findElement("#demo-goodput"), findElement("#demo-timeouts")]),
);

/** @type {{time: number, goodput: number, timeouts: number}[]} */
const samples = [];
/** @type {DemoState | undefined} */
let previousState;

addClickHandler(protectionSwitch, async () => {
  const wasProtected = protectionSwitch.ariaChecked === "true";
  await postChange("mode", { limit: limitName, mode: wasProtected ? "clear" : "enforce" });
  protectionSwitch.ariaChecked = String(!wasProtected);
});

/** @param {DemoState} state */
function recordGoodput(state) {
  previousState ??= state;
  const intervalSeconds = (Date.parse(state.at) - Date.parse(previousState.at)) / 1000;
  if (intervalSeconds < minIntervalSeconds) return;
  const time = Date.now() / 1000;
  samples.push({
    time,
    goodput: Math.max(state.succeeded - previousState.succeeded, 0) / intervalSeconds,
    timeouts: Math.max(state.timed_out - previousState.timed_out, 0) / intervalSeconds,
  });
  previousState = state;
  while (samples[0].time < time - historySeconds) samples.shift();
}

/**
 * @param {DemoState} state
 * @param {Limit[]} limits
 */
export function showBackend(state, limits) {
  const isProtected = limits.some(({ name, mode }) => name === limitName && mode === "enforce");
  protectionSwitch.ariaChecked = String(isProtected);
  setText(
    findElement("#demo-protection-summary"),
    isProtected
      ? "On: Weir sheds what the backend cannot serve in time."
      : "Off: only the customers' rates are enforced.",
  );
  recordGoodput(state);
  plot.setData([
    samples.map(({ time }) => time),
    samples.map(({ goodput }) => goodput),
    samples.map(({ timeouts }) => timeouts),
  ]);
  findElement("#demo-backend").hidden = false;
}
