// A whole job's scores beside its baseline, over time or by horizon.

import { changeAddress } from "./address.js";
import { createChart } from "./chart.js";
import { createCard, createPlaceholder, createSelect, html, render } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatPercent, formatTick, formatTime } from "./format.js";

const formatFraction = (value) => formatPercent(value, 1);
const formatMetres = (value) => `${formatNumber(value)} m`;
const METRICS = {
  top1: ["Top-1 accuracy", formatFraction],
  top3: ["Top-3 accuracy", formatFraction],
  mae: ["Mean absolute error", formatNumber],
  rmse: ["Root mean square error", formatNumber],
  covered: ["Inside the 80% interval", formatFraction],
  min_ade: ["Mean error, best path", formatMetres],
  min_fde: ["Final error, best path", formatMetres],
  miss_rate: ["Miss rate", formatFraction],
};
const BASELINES = { destinations: "counting each rider's past trips", timeseries: "a naive forecast", scenes: "constant velocities" };
const AXES = { points: "Over time", horizons: "By horizon" };

const describeMetric = (metric) => METRICS[metric] ?? [metric, formatNumber];
const getPosition = (point) => point.horizon ?? Date.parse(point.start);

function buildPlot(versions, served, axis, metric, { step, kind }) {
  const positions = [...new Set(versions.flatMap((version) => version[axis].map(getPosition)))].sort((a, b) => a - b);
  const getValues = (selected, side) => {
    const values = new Map(selected.flatMap((version) => version[axis]).map((point) => [getPosition(point), point[side][metric]]));
    return positions.map((position) => values.get(position));
  };
  const others = versions.filter((version) => version !== served);
  const lines = [
    { kind: "baseline", name: `Baseline: ${BASELINES[kind]}`, values: getValues([...others, served], "baseline") },
    ...others.map((other) => ({ kind: "second", name: `Version ${other.version}`, values: getValues([other], "model") })),
    { kind: "model", name: others.length ? `Version ${served.version}` : "Model", values: getValues([served], "model") },
  ].filter((line) => line.values.some((value) => value != null));
  const [[label, format], spanMs] = [describeMetric(metric), positions.at(-1) - positions[0] || 3600e3];
  const formatHorizon = (index) => formatDuration(positions[index] * step);
  const names =
    axis === "points"
      ? { formatTick: (index) => formatTick(positions[index], spanMs), formatTitle: (index) => formatTime(positions[index], spanMs < 3600e3 ? 1 : 60) }
      : { formatTick: formatHorizon, formatTitle: (index) => `${formatHorizon(index)} ahead` };
  return { label, size: positions.length, lines, format, ...names };
}

export function createAccuracyCard() {
  const metricSelect = createSelect("Metric", (metric) => changeAddress({ metric }));
  const [axisSelect, chart] = [createSelect("Axis", (axis) => changeAddress({ axis })), createChart()];
  const card = createCard("accuracy", "", [metricSelect.element, axisSelect.element], [chart.element]);

  function show(versions, job, title, address) {
    const served = versions.find(({ version }) => version === job.version) ?? versions.at(-1);
    render(card.heading, title);
    render(card.body, !served && createPlaceholder("No scores yet. A forecast is scored when the real outcome arrives."));
    if (!served) {
      render(card.caption);
      return chart.show(undefined);
    }
    const { total } = served;
    const [metrics, axes] = [Object.keys(total.model), served.horizons.length ? Object.keys(AXES) : []];
    const metric = metrics.includes(address.metric) ? address.metric : metrics[0];
    const axis = axes.includes(address.axis) ? address.axis : "points";
    const plot = buildPlot(versions, served, axis, metric, job);
    const baseline = metric in total.baseline && [", baseline ", html("b", {}, plot.format(total.baseline[metric]))];
    metricSelect.update(metrics, metric, (name) => describeMetric(name)[0]);
    axisSelect.update(axes, axis, (name) => AXES[name]);
    const subject = served.channel ? `values of ${served.channel}` : "forecasts";
    render(card.caption, "Model ", html("b", {}, plot.format(total.model[metric])), baseline, `, over ${formatCount(total.count)} ${subject}`);
    chart.show(plot);
  }
  return { element: card.element, show };
}
