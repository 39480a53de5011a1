// Throughput, lag, and dead letters by cause.

import { createBars } from "./bars.js";
import { createSparkline } from "./chart.js";
import { createCard, html, render } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const RECENT_SAMPLE_COUNT = 5;

/** The style sheet hides a `live` figure while the page is not current. */
const createFigure = (value, label, className = "", extra = null) =>
  html("div", { class: `figure ${className}` }, html("b", {}, value), html("span", {}, label), extra);

function createThroughput(rates) {
  const recent = rates.slice(-RECENT_SAMPLE_COUNT);
  const mean = recent.length ? recent.reduce((sum, rate) => sum + rate, 0) / recent.length : null;
  return createFigure(formatNumber(mean), "records a second", "live", rates.length > 1 && createSparkline(rates));
}

export function createHealthCard() {
  const card = createCard("health", "Pipeline");

  function show(job, source) {
    const countMessages = (output) => formatCount(job.message_counts[output] ?? 0);
    const causes = Object.entries(job.dead_letter_counts).map(([label, value]) => ({ label, value, text: formatCount(value) }));
    const figures =
      source === "replay"
        ? [createFigure(countMessages("predictions"), "predictions"), createFigure(countMessages("explanations"), "explanations")]
        : [createThroughput(job.rates), createFigure(formatCount(job.lag), "records of lag", "live")];
    const model = job.version === 0 ? "The pretrained model" : `Model version ${job.version}`;
    const seen = source === "replay" ? "" : ` · ${countMessages("predictions")} predictions seen`;
    render(card.caption, job.version == null ? "No predictions yet" : model + seen);
    render(
      card.body,
      html("div.figures", {}, figures, createFigure(countMessages("dead-letters"), "dead letters")),
      causes.length > 0 && [html("h3", {}, "Dead letters by cause"), createBars(causes, "wide faults")],
      job.message_counts.unreadable > 0 && html("p.note", {}, `Messages that could not be read: ${countMessages("unreadable")}`),
    );
  }
  return { element: card.element, show };
}
