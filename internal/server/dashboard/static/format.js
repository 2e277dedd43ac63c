// Text formatting for numbers, durations and overrides.

/** @import {Override, LimitParams} from "./api.js" */

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const decimalFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} n */
export function formatNumber(n) {
  if (n < 10) return decimalFormat.format(n);
  return (n < 10_000 ? integerFormat : compactFormat).format(n);
}

/**
 * Formats every digit of `n`, for figures that are billed.
 * @param {number} n
 */
export function formatInteger(n) {
  return integerFormat.format(n);
}

/**
 * @param {number} n
 * @param {string} noun
 */
export function formatCount(n, noun) {
  return `${formatNumber(n)} ${noun}${n === 1 ? "" : "s"}`;
}

/** @param {number} seconds */
export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.ceil(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 100) return `${formatNumber(seconds)} s`;
  if (seconds < 100 * 60) return `${integerFormat.format(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${formatNumber(seconds / 3600)} h`;
  return `${formatNumber(seconds / 86_400)} days`;
}

/**
 * Returns the label and the CSS colour class for a key override or a mode.
 * @param {LimitParams & Pick<Override, "mode">} override
 * @returns {[string, string]}
 */
export function describeOverride({ mode, rates = [], capacity, concurrent }) {
  if (mode) return [mode, mode === "enforce" ? "neutral" : "warning"];
  if (Number.parseFloat(rates[0]) === 0) return ["blocked", "refused"];
  const parts = [...rates];
  if (capacity) parts.push(`capacity ${capacity}`);
  if (concurrent !== undefined) parts.push(`${concurrent} in flight`);
  return [parts.join(", "), parts[0] === "unlimited" ? "allowed" : "requests"];
}

/**
 * Splits `text` at `separator`, trims the items and drops empty ones.
 * @param {string} text
 * @param {string | RegExp} separator
 */
export function splitItems(text, separator) {
  return text
    .split(separator)
    .map((item) => item.trim())
    .filter(Boolean);
}
