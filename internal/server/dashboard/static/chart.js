// The chart of allowed and refused requests.

/** @import uPlot from "./uplot/uPlot.esm.js" */
import { findElement, setText } from "./dom.js";
import { createLegendHooks, createPlot, createSeries, dash, getTranslucentColor } from "./plot.js";
import { getRates, rateHistory } from "./rates.js";

/** @param {uPlot} plot */
function shadeOutages(plot) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.beginPath();
  rateHistory.forEach(({ time, outage }, i) => {
    if (!outage || i === 0) return;
    const [from, to] = [rateHistory[i - 1].time, time].map((x) => Math.round(plot.valToPos(x, "x", true)));
    ctx.rect(from, bbox.top, to - from, bbox.height);
  });
  ctx.fillStyle = getTranslucentColor("--warning", 14);
  ctx.fill();
  ctx.restore();
}

const plot = createPlot(
  findElement("#chart"),
  [createSeries("--allowed", { fill: () => getTranslucentColor("--allowed", 7) }), createSeries("--refused", { dash })],
  {
    ...createLegendHooks(findElement("#chart-time"), [findElement("#chart-allowed"), findElement("#chart-refused")]),
    drawAxes: [shadeOutages],
  },
);

/** @param {string} limit a limit name, or "" for all requests */
export function showChart(limit) {
  setText(findElement("#rates-title"), limit || "All requests");
  findElement("#chart-outage").hidden = !rateHistory.some((sample) => sample.outage);
  const rates = rateHistory.map((sample) => getRates(sample, limit));
  plot.setData([
    rateHistory.map(({ time }) => time),
    rates.map(({ allowed }) => allowed),
    rates.map(({ refused }) => refused),
  ]);
}
