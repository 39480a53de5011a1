// The opening view: what needs attention now, and each job's accuracy.

import { formatAddress } from "./address.js";
import { getJson } from "./api.js";
import { createAlertItem, createFlags } from "./attention.js";
import { createCard, html, render } from "./dom.js";
import { capitalize, formatCount, formatDuration, formatPercent, formatTime } from "./format.js";

const MAX_ITEM_COUNT = 8;
const SUBJECTS = {
  destination: "Where each trip ends",
  flow: "Riders at each station",
  sensor: "Readings at each sensor",
  motion: "Paths of road users",
};

function describeAccuracy({ error_ratio: ratio, version, state }) {
  if (state === "catching_up") return "Catching up";
  if (ratio == null) return version == null ? "No forecasts yet" : "Not scored yet";
  const [kind, comparison] = ratio <= 1 ? ["good", "less"] : ["bad", "more"];
  return [html(`b.${kind}`, {}, `${formatPercent(Math.abs(1 - ratio))} ${comparison} error`), " than the baseline"];
}

function describeLatest({ latest_time: time, step }, source) {
  const age = (Date.now() - Date.parse(time)) / 1000;
  const isOverdue = source === "topics" && age > Math.max(60, 3 * step);
  return isOverdue ? html("span.badge.warning", {}, `Latest forecast ${formatDuration(age)} ago`) : time && formatTime(time, step);
}

function createJobTile(job, source) {
  const title = html("h2", {}, html("a", { href: formatAddress({ job: job.name }) }, capitalize(job.name)));
  return html("section", {}, title, html("p.caption", {}, SUBJECTS[job.name]), html("p", {}, describeAccuracy(job)), html("p.caption", {}, describeLatest(job, source)));
}

/** Each of `pages` has a `total` and its first `items`. */
function renderList(card, pages, emptyText) {
  const [items, total] = [pages.flatMap((page) => page.items), pages.reduce((sum, page) => sum + page.total, 0)];
  render(card.caption, total > items.length && `${formatCount(items.length)} of ${formatCount(total)}`);
  render(card.body, total ? html("ul.items", {}, items) : html("p.empty", {}, emptyText));
}

async function fetchAlerts({ name }) {
  const { total, alerts } = await getJson([name, "alerts"], { limit: MAX_ITEM_COUNT });
  return { total, items: alerts.map(createAlertItem) };
}

async function fetchFaults({ name }) {
  const { total, entities } = await getJson([name, "entities"], { faulty: true, sort: "age", limit: MAX_ITEM_COUNT });
  const createLink = ({ entity }) => html("a", { href: formatAddress({ job: name, entity }) }, `${entity} (${name})`);
  return { total, items: entities.map((summary) => html("li", {}, createLink(summary), createFlags(summary))) };
}

export function createOverview() {
  const summary = "cityahead forecasts trips, crowds, sensor readings and traffic as the data arrives, gives its reasons, and scores itself against what then happens.";
  const [tiles, alerts, faults] = [html("div.tiles"), createCard("alerts", "Open alerts"), createCard("faults", "Silent or faulty")];

  async function update({ status }) {
    const jobs = status.jobs.filter((job) => job.state !== "catching_up" && job.kind !== "destinations");
    const alertPages = await Promise.all(jobs.map(fetchAlerts));
    const faultPages = await Promise.all(jobs.filter((job) => job.kind === "timeseries").map(fetchFaults));
    const isCatchingUp = status.jobs.some((job) => job.state === "catching_up");
    render(tiles, status.jobs.map((job) => createJobTile(job, status.source)));
    renderList(alerts, alertPages, isCatchingUp ? "Catching up." : "No alert is open.");
    renderList(faults, faultPages, isCatchingUp ? "Catching up." : "No station or sensor is silent or flagged.");
  }
  return { layout: "overview", elements: [html("p.lead", {}, summary), tiles, alerts.element, faults.element], update };
}
