// Node health: the summary badge, the alert banner and the list of nodes.

/** @import {NodeStatus, Status} from "./api.js" */
import { createElement, createKeyedList, findElement, setBadge, setText } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

const showRows = createKeyedList(
  findElement("#node-list"),
  (/** @type {NodeStatus} */ node) => node.id,
  (initialNode) => {
    const [note, error, health] = [createElement("p", "note"), createElement("p", "note"), createElement("span")];
    const title = createElement(
      "p",
      "title",
      createElement("span", "key", initialNode.host),
      createElement("code", "", initialNode.id),
    );
    return [
      createElement("li", "", createElement("div", "row-summary", title, note, error), health),
      ({ version, started, at, policy, store }) => {
        setText(
          note,
          `Policy ${policy} · up ${formatDuration((Date.parse(at) - Date.parse(started)) / 1000)} · ${version}`,
        );
        setText(error, store.error ?? "");
        const unhealthyState = store.error ? "failing" : "catching up";
        setBadge(
          health,
          `${store.kind}, ${store.healthy ? "healthy" : unhealthyState}`,
          store.healthy ? "allowed" : "warning",
        );
      },
    ];
  },
);

/**
 * @param {string} summary
 * @param {string} colorClass
 * @param {string} [alert]
 */
export function showHealth(summary, colorClass, alert = "") {
  setBadge(findElement("#health"), summary, colorClass);
  setText(findElement("#alert"), alert);
  findElement("#alert").hidden = alert === "";
}

/** @param {Status} status */
export function showNodes({ nodes, partial }) {
  showRows(nodes);
  const failingNodes = nodes.filter(({ store }) => !store.healthy);
  if (failingNodes.length > 0 || partial) {
    const scope = partial
      ? "Only this node's traffic is shown, and changes cannot be stored."
      : `The outage affects ${formatCount(failingNodes.length, "node")} of ${nodes.length}.`;
    showHealth("Store failing", "warning", `The store is failing, so limits follow their failure policy. ${scope}`);
  } else if (nodes.some(({ policy }) => policy !== nodes[0].policy)) {
    showHealth(`${formatCount(nodes.length, "node")} · policies differ`, "warning");
  } else {
    showHealth(
      `${formatCount(nodes.length, "node")} · ${nodes[0].store.shared ? "store healthy" : "limits are not shared"}`,
      "allowed",
    );
  }
}
