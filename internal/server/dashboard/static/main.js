// Polls the admin API once per second, and updates each section of the page.

/** @import {OverrideList, Status} from "./api.js" */
import { callApi } from "./api.js";
import { showChart } from "./chart.js";
import { setLimits } from "./dialog.js";
import { findElement } from "./dom.js";
import "./explain.js";
import { clearFlow, showFlow } from "./flow.js";
import { fetchKeys, showKeys } from "./keys.js";
import { selectedLimit, showLimits } from "./limits.js";
import { showHealth, showNodes } from "./nodes.js";
import { showOverrides } from "./overrides.js";
import { showQueues } from "./queues.js";
import { rateHistory, recordSample } from "./rates.js";
import { showUsage } from "./usage.js";

const pollIntervalMs = 1000;

async function updatePage() {
  /** @type {Status} */
  const status = await callApi("status");
  recordSample(status.nodes);
  showNodes(status);
  showFlow(status, rateHistory.at(-1));
  showLimits(status.limits);
  setLimits(status.limits);
  showUsage(status.limits);
  const limit = selectedLimit;
  showChart(limit);

  /** @type {Promise<OverrideList>} */
  const overridesPromise = callApi("overrides");
  const demoPromise = status.demo && import("./demo.js").then(({ showDemo }) => showDemo(status.limits));
  const [overrideList, { keys }] = await Promise.all([
    overridesPromise,
    fetchKeys(limit),
    demoPromise,
    showQueues(status),
  ]);
  showOverrides(overrideList, (status.nodes.find(({ id }) => id === status.node) ?? status.nodes[0]).at);
  showKeys(keys, limit);
}

// Updates are sequential, so a stale response never overwrites a newer one.
for (;;) {
  const { promise: nextPoll, resolve } = Promise.withResolvers();
  const timer = setTimeout(resolve, pollIntervalMs);
  addEventListener("refresh", resolve);
  try {
    await updatePage();
    findElement("main").classList.remove("stale");
  } catch (error) {
    findElement("main").classList.add("stale");
    showHealth(
      "Not connected",
      "refused",
      `The data is stale, because ${error instanceof Error ? error.message : error}. Retrying.`,
    );
    clearFlow();
  }
  await nextPoll;
  clearTimeout(timer);
  removeEventListener("refresh", resolve);
}
