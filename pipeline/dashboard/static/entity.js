// One station or sensor: its forecast over what happened, the numbers, the reasons and its own error.

import { buildLink, changeAddress } from "./address.js";
import { getJson } from "./api.js";
import { createAlertItem, createFlags } from "./attention.js";
import { createChart } from "./chart.js";
import { createCard, createPlaceholder, createSelect, createTable, html, render } from "./dom.js";
import { createHorizonSelect, updateHorizonSelect } from "./entity_list.js";
import { createExplanationCard } from "./explanation.js";
import { formatCount, formatDuration, formatInterval, formatNumber, formatPercent, formatSigned, formatTick, formatTime } from "./format.js";
import { buildSeriesSpan } from "./timeline.js";

const HISTORY_STEPS = 48;
const SCORED_FORECAST_COUNT = 168;

function buildPlot({ points, horizon }, prediction, channel, alerts) {
  const [stepMs, issueMs] = [prediction.step * 1000, Date.parse(prediction.time)];
  const originIndex = Math.min(HISTORY_STEPS - 1, Math.round((issueMs - Date.parse(points[0].time)) / stepMs));
  const size = originIndex + 1 + prediction.forecast[channel].length;
  const getTime = (index) => issueMs + (index - originIndex) * stepMs;
  const pointsByIndex = new Map(points.map((point) => [originIndex + Math.round((Date.parse(point.time) - issueMs) / stepMs), point]));
  const getPast = (part) => Array.from({ length: originIndex + 1 }, (_, index) => pointsByIndex.get(index)?.[part][channel]);
  const getFuture = (part) => [...Array(originIndex + 1).fill(null), ...prediction[part][channel]];
  const limitsByRule = new Map(alerts.filter((alert) => alert.channel === channel && alert.limit != null).map((alert) => [alert.rule, alert.limit]));
  return {
    label: `History and forecast of ${channel}`,
    size,
    originIndex,
    tickOffset: Math.round(getTime(0) / stepMs),
    lines: [
      ...[...limitsByRule].map(([rule, limit]) => ({ kind: "limit", name: `Limit of ${rule}`, values: Array(size).fill(limit) })),
      { kind: "second", name: `Forecast ${formatDuration(horizon * prediction.step)} before`, values: getPast("forecast") },
      { kind: "model", name: "Forecast", values: getFuture("forecast") },
      { kind: "observed", name: "Observed", values: getPast("observed") },
    ],
    band: { name: "80% interval", low: getFuture("low"), high: getFuture("high") },
    format: formatNumber,
    formatTick: (index) => formatTick(getTime(index), size * stepMs),
    formatTitle: (index) => formatTime(getTime(index), prediction.step),
  };
}

function createForecastTable({ time, step, forecast, low, high }, channel) {
  const spanMs = Math.max(3600e3, forecast[channel].length * step * 1000);
  const rows = forecast[channel].map((value, index) => [
    formatTick(Date.parse(time) + (index + 1) * step * 1000, step < 60 ? 0 : spanMs),
    formatDuration((index + 1) * step),
    html("b", {}, formatNumber(value)),
    formatInterval(low[channel][index], high[channel][index]),
  ]);
  return createTable("Forecast values", ["Step from", "Ahead", "Forecast", "80% interval"], rows);
}

function createScoreTable(scores, step) {
  if (!scores.length) return createPlaceholder("No scores yet. A forecast is scored when the real outcome arrives.");
  const rows = scores.map(({ horizon, count, model, baseline }) => [
    formatDuration(horizon * step),
    html("b", {}, formatNumber(model.mae)),
    formatNumber(baseline.mae),
    formatPercent(model.covered),
    formatCount(count),
  ]);
  return createTable("Errors by time ahead", ["Ahead", "Mean absolute error", "Repeating the latest value", "Inside the interval", "Forecasts"], rows);
}

function describeExplanation(explanation, channel, step) {
  if (!explanation) return {};
  const usual = explanation.usual[channel] == null ? "not known yet" : formatNumber(explanation.usual[channel]);
  return {
    caption: `The forecast from ${formatTime(explanation.time, step)} averages ${formatNumber(explanation.forecast[channel])}. The usual level is ${usual}.`,
    rows: explanation.factors.map(({ label, effect }) => ({ label, value: effect, text: formatSigned(effect) })),
    note: `How far each input raises or lowers the forecast of ${channel}, found by erasing it.`,
  };
}

/** Returns the newest explanation up to `at`, ranked for `channel`, unless its forecast is no longer retained. */
async function fetchExplanation(path, at, channel) {
  const [newest] = await getJson([...path, "explanations"], { at, limit: 1 });
  if (!newest) return undefined;
  return getJson([...path, "explanation"], { at: newest.time, channel }).catch((error) => {
    if (error.status !== 404) throw error;
  });
}

async function fetchAlerts(job, entity, at) {
  const pages = await Promise.all(["raised", "cleared"].map((state) => getJson([job, "alerts"], { entity, at, state })));
  return pages.map((page) => page.alerts);
}

export function createEntityView(timeline) {
  const [channelSelect, horizonSelect] = [createSelect("Channel", (channel) => changeAddress({ channel })), createHorizonSelect()];
  const [chart, attention] = [createChart(), html("div")];
  const forecast = createCard("forecast", "", [channelSelect.element, horizonSelect.element], [attention, chart.element]);
  const [reasons, values, accuracy] = [createExplanationCard(timeline.holdTime), createCard("values", "Values"), createCard("accuracy", "")];
  let scores;
  let scoredTime;

  async function update({ job, address: { entity, horizon = 1, ...address } }) {
    const [path, at] = [[job.name, "entities", entity], timeline.getTime()];
    const history = await getJson([...path, "history"], { at, horizon, limit: HISTORY_STEPS });
    const prediction = await getJson([...path, "forecast"], { at: history.points.at(-1)?.time ?? at });
    const [channels, span, { time, step }] = [Object.keys(prediction.forecast), buildSeriesSpan(job, at), prediction];
    const channel = channels.includes(address.channel) ? address.channel : channels[0];
    const [explanation, [openAlerts, clearedAlerts]] = await Promise.all([fetchExplanation(path, time, channel), fetchAlerts(job.name, entity, at)]);
    if (scoredTime !== time) [scores, scoredTime] = [await getJson([...path, "scores"], { at: time, limit: SCORED_FORECAST_COUNT }), time];

    const observed = history.points.findLast((point) => Object.values(point.observed).some((value) => value != null));
    const flags = createFlags({ age: observed ? Math.floor((span.time - Date.parse(observed.time)) / 1000 / step) * step : null, quality: prediction.quality ?? [] });
    const isSubstitute = address.channel && address.channel !== channel;
    channelSelect.update(channels, channel);
    updateHorizonSelect(horizonSelect, prediction.forecast[channel].length, horizon, step);
    render(forecast.heading, html("a", { href: buildLink({ entity: "" }) }, job.name === "sensor" ? "Sensors" : "Stations"), " / ", entity);
    render(forecast.caption, `${channel}, for the ${formatDuration(prediction.forecast[channel].length * step)} after ${formatTime(time, step)}`);
    render(attention, flags, isSubstitute && html("span.badge.warning", {}, `no forecast of ${address.channel}`), html("ul.items", {}, openAlerts.map(createAlertItem)));
    chart.show(buildPlot(history, prediction, channel, [...clearedAlerts.reverse(), ...openAlerts]));
    render(values.caption, `${channel} per ${formatDuration(step)} step, in the input's unit. Last observed: ${formatNumber(observed?.observed[channel])}.`);
    render(values.body, createForecastTable(prediction, channel));
    render(accuracy.heading, `Accuracy of ${entity}`);
    render(accuracy.caption, `Its own forecasts of ${channel} by version ${prediction.version}, among its last ${SCORED_FORECAST_COUNT}`);
    render(accuracy.body, createScoreTable(scores.filter((score) => score.channel === channel && score.version === prediction.version), step));
    reasons.show(describeExplanation(explanation, channel, step), explanation?.time !== time && { path, query: { at: time } });
    return span;
  }
  return { layout: "entity", elements: [forecast.element, reasons.element, values.element, accuracy.element], update };
}
