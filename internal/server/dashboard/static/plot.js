// Creates time series charts in the page's theme.

import { setText } from "./dom.js";
import { formatNumber } from "./format.js";
import uPlot from "./uplot/uPlot.esm.js";

const minRangeSeconds = 60;
const timeFormat = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** The dash pattern that distinguishes a series without relying on its colour. */
export const dash = [5 * devicePixelRatio, 3 * devicePixelRatio];

/** @param {number} seconds since the Unix epoch */
function formatTime(seconds) {
  return timeFormat.format(seconds * 1000);
}

/**
 * Returns a getter for the CSS property `name`. uPlot calls it on each redraw, so theme changes apply.
 * @param {string} name
 */
function createThemeGetter(name) {
  return () => getComputedStyle(document.body).getPropertyValue(name);
}

/**
 * @param {string} colorProperty
 * @param {uPlot.Series} style
 * @returns {uPlot.Series}
 */
export function createSeries(colorProperty, style) {
  return { stroke: createThemeGetter(colorProperty), width: 2, points: { show: false }, ...style };
}

/**
 * @param {string} colorProperty
 * @param {number} percent
 */
export function getTranslucentColor(colorProperty, percent) {
  return `color-mix(in srgb, ${createThemeGetter(colorProperty)()} ${percent}%, transparent)`;
}

/** @type {uPlot.Range.Function} */
function getTimeRange({ data: [times] }, first, last) {
  const now = Date.now() / 1000;
  return times.length < 2 ? [now - minRangeSeconds, now] : [Math.min(first, last - minRangeSeconds), last];
}

/**
 * Returns an empty chart that follows the size of `container`.
 * @param {HTMLElement} container
 * @param {uPlot.Series[]} series
 * @param {uPlot.Hooks.Arrays} hooks
 */
export function createPlot(container, series, hooks) {
  const getSize = () => ({ width: container.clientWidth, height: container.clientHeight });
  const axisDefaults = {
    stroke: createThemeGetter("--muted"),
    font: `11px ${createThemeGetter("--font")()}`,
    ticks: { show: false },
  };
  const plot = new uPlot(
    {
      ...getSize(),
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: { x: { range: getTimeRange }, y: { range: (_, _min, max) => [0, Math.max(max ?? 0, 5) * 1.15] } },
      axes: [
        { ...axisDefaults, size: 26, space: 90, grid: { show: false }, values: (_, times) => times.map(formatTime) },
        {
          ...axisDefaults,
          size: 42,
          space: 40,
          grid: { stroke: createThemeGetter("--divider-color"), width: 1 },
          values: (_, rates) => rates.map(formatNumber),
        },
      ],
      series: [{}, ...series],
      hooks,
    },
    [[], ...series.map(() => [])],
    container,
  );
  new ResizeObserver(() => plot.setSize(getSize())).observe(container);
  return plot;
}

/**
 * Returns the hooks that fill in a legend with the values at the cursor, or with the latest values
 * if the pointer is outside the chart.
 * @param {HTMLElement} timeElement
 * @param {HTMLElement[]} valueElements one for each series
 * @returns {uPlot.Hooks.Arrays}
 */
export function createLegendHooks(timeElement, valueElements) {
  /** @param {uPlot} plot */
  const showLegend = ({ cursor, data: [times, ...values] }) => {
    const hoveredIndex = times[cursor.idx ?? -1] === undefined ? undefined : cursor.idx;
    const i = hoveredIndex ?? times.length - 1;
    setText(timeElement, hoveredIndex == null ? "" : formatTime(times[i]));
    for (const [seriesIndex, element] of valueElements.entries())
      setText(element, formatNumber(values[seriesIndex][i] ?? 0));
  };
  return { setCursor: [showLegend], setData: [showLegend] };
}
