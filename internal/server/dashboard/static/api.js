// Client of the admin API. The types mirror internal/server/admin/messages.go.

/**
 * @typedef {{digest: string, text: string}} Key
 * @typedef {{controllers: number, limit: number, reduced_controllers: number, reduced_limit: number, in_flight: number,
 *   latency_sec: number}} AdaptiveStats
 * @typedef {{waiting: number, waits: number, wait_sec: number, shed: Record<string, Record<string, number>>,
 *   adaptive?: AdaptiveStats}} QueueStats
 * @typedef {{name: string, allowed: number, delayed: number, refused: number, banned: number, would_refuse: number,
 *   queue?: QueueStats}} LimitCounts
 * @typedef {{kind: string, healthy: boolean, shared: boolean, lookups: number, error?: string}} Store
 * @typedef {{id: string, host: string, version: string, started: string, at: string, policy: string, store: Store,
 *   requests: Record<string, number>, limits: LimitCounts[]}} NodeStatus
 * @typedef {{name: string, mode: string, description: string[], metered?: boolean, queued?: boolean, adaptive?: boolean}} Limit
 * @typedef {{node: string, nodes: NodeStatus[], limits: Limit[], partial?: string, demo?: boolean}} Status
 * @typedef {{limit: string, key: Key}} KeyTarget
 * @typedef {KeyTarget & {requests: number, refused: number}} TopKey
 * @typedef {{limit: string, key: Key, shed: number}} ShedKey
 * @typedef {{rates?: string[], capacity?: number, concurrent?: number}} LimitParams
 * @typedef {LimitParams & {limit: string, key?: Key, mode?: string, reason?: string, until?: string, inactive?: string}} Override
 * @typedef {{overrides: Override[], modes: Override[]}} OverrideList
 * @typedef {{limit: string, key: string[], used: number, quota: number | null, period_start: string, period_end: string}} Usage
 * @typedef {{usage: Usage[], next_cursor?: string}} UsageReport
 */

// The URL is relative, to support a reverse proxy that adds a path prefix. It omits
// any credentials in the page's URL, because fetch rejects them.
const baseUrl = new URL("v1/", location.origin + location.pathname);
const requestTimeoutMs = 20_000;

/**
 * Sends GET /v1/`path`, or POST if `body` is given, and returns the decoded response.
 * @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function callApi(path, body) {
  const postOptions = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(new URL(path, baseUrl), {
    ...postOptions,
    signal: AbortSignal.timeout(requestTimeoutMs),
  }).catch(() => {
    throw new Error("this node does not respond");
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `the response status was ${response.status} ${response.statusText}`);
}

/**
 * Posts `body` to `path`, and then refreshes the page's data.
 * @param {string} path
 * @param {object} body
 * @returns {Promise<Override>}
 */
export async function postChange(path, body) {
  const result = await callApi(path, body);
  requestRefresh();
  return result;
}

/** Makes the polling loop in main.js run without waiting for its interval. */
export function requestRefresh() {
  dispatchEvent(new Event("refresh"));
}

/**
 * Identifies a key by its digest, because its text may redact or concatenate parts.
 * @param {KeyTarget} target
 */
export function toKeyRequest({ limit, key }) {
  return { limit, key: [`digest:${key.digest}`] };
}

/** @param {{limit: string, key?: Key}} target */
export function getTargetId({ limit, key }) {
  return `${key?.digest ?? "mode"} ${limit}`;
}
