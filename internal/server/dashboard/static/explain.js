// The form for POST /v1/explain, which evaluates a request without charging it.

/** @import {Key, LimitParams} from "./api.js" */
import { callApi } from "./api.js";
import { addSubmitHandler, createElement, createMeter, findElement } from "./dom.js";
import { describeOverride, formatDuration, formatNumber, splitItems } from "./format.js";
import { createKeyActions } from "./overrides.js";

/**
 * @typedef {{rate: string, allowed: boolean, limit: number, remaining: number, retry_after_sec?: number,
 *   reset_after_sec: number, degraded?: boolean}} Quota
 * @typedef {{name: string, mode: string, key: Key, tier?: string, override?: LimitParams, cost: number, banned: boolean,
 *   quotas: Quota[]}} Match
 * @typedef {{allowed: boolean, status?: number, refused_by?: string, reason?: string, retry_after_sec?: number,
 *   attributes: Record<string, string>, matched: Match[], skipped: {name: string, why: string}[],
 *   request_headers?: Record<string, string>}} Explanation
 */

const output = findElement("#explanation");

/**
 * Parses one name, `separator` and value per line. Errors omit the line, which may contain a secret.
 * @param {string} text
 * @param {string} separator
 * @param {string} itemName
 */
function parsePairs(text, separator, itemName) {
  return splitItems(text, "\n").map((line, i) => {
    const separatorIndex = line.indexOf(separator);
    if (separatorIndex < 1) throw new Error(`${itemName} ${i + 1} needs a name, "${separator}" and a value`);
    return [line.slice(0, separatorIndex).trim(), line.slice(separatorIndex + 1).trim()];
  });
}

addSubmitHandler(findElement("#explain-form"), async (fields) => {
  output.replaceChildren();
  /** @type {Map<string, string[]>} */
  const headers = new Map();
  for (const [name, value] of parsePairs(fields.headers, ":", "header"))
    headers.set(name, [...(headers.get(name) ?? []), value]);
  /** @type {Explanation} */
  const explanation = await callApi("explain", {
    method: fields.method.trim().toUpperCase(),
    url: fields.url.trim(),
    ip: fields.ip.trim(),
    headers: Object.fromEntries(headers),
    attributes: Object.fromEntries(parsePairs(fields.attributes, "=", "attribute")),
    body: fields.body,
  });
  output.replaceChildren(
    createElement("p", `outcome ${explanation.allowed ? "allowed" : "refused"}`, formatOutcome(explanation)),
    ...explanation.matched.map(createMatchCard),
    createDetailsList("Attributes", Object.entries(explanation.attributes)),
    createDetailsList(
      "Request headers",
      Object.entries(explanation.request_headers ?? {}).map(([name, value]) => [name, value || "(removed)"]),
    ),
    createDetailsList(
      "Limits that do not apply",
      explanation.skipped.map(({ name, why }) => [name, why]),
    ),
  );
});

/** @param {Explanation} explanation */
function formatOutcome({ allowed, status, refused_by, reason, retry_after_sec = 0 }) {
  if (allowed) return "Allowed.";
  const cause = reason || `it would pass in ${formatDuration(retry_after_sec)}`;
  return `${refused_by ? `Refused by ${refused_by}` : "Answered"} with ${status}: ${cause}.`;
}

/** @param {Match} match */
function createMatchCard({ name, mode, key, tier, override, cost, banned, quotas }) {
  const notes = [name, mode, tier, cost > 1 && `costs ${formatNumber(cost)}`].filter(Boolean).join(" · ");
  const [overrideText, colorClass] = describeOverride(override ?? {});
  return createElement(
    "div",
    "inset",
    createElement(
      "p",
      "title",
      createElement("span", "key", key.text),
      createElement("span", `badge ${colorClass}`, overrideText),
      createElement("span", "note", notes),
    ),
    ...quotas.flatMap((quota) => [
      createElement(
        "p",
        "",
        createElement("b", "", quota.rate),
        `: ${formatNumber(quota.remaining)} of ${formatNumber(quota.limit)} left, ${formatQuotaState(quota, banned)}`,
      ),
      createMeter(quota.remaining / (quota.limit || 1), quota.allowed ? "allowed" : "refused"),
    ]),
    createElement("div", "actions", ...createKeyActions({ limit: name, key })),
  );
}

/**
 * @param {Quota} quota
 * @param {boolean} banned
 */
function formatQuotaState(
  { allowed, remaining, limit, retry_after_sec: retryAfterSeconds, reset_after_sec, degraded },
  banned,
) {
  const degradedSuffix = degraded ? " (on this node: the store is failing)" : "";
  if (banned || !allowed)
    return `${banned ? "banned" : "refuses"}${retryAfterSeconds ? ` for ${formatDuration(retryAfterSeconds)}` : ""}${degradedSuffix}`;
  return (remaining === limit ? "unused" : `full again in ${formatDuration(reset_after_sec)}`) + degradedSuffix;
}

/**
 * @param {string} title
 * @param {string[][]} entries name-value pairs
 */
function createDetailsList(title, entries) {
  if (entries.length === 0) return "";
  const lines = entries.map(([name, value]) =>
    createElement("li", "", createElement("b", "", name), ": ", createElement("bdi", "", value)),
  );
  return createElement(
    "details",
    "",
    createElement("summary", "", `${title} (${entries.length})`),
    createElement("ul", "rule", ...lines),
  );
}
