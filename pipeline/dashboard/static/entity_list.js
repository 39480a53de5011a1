// All stations or sensors of a job, as a sortable table and on a map.

import { createAccuracyCard } from "./accuracy.js";
import { buildLink, changeAddress } from "./address.js";
import { getJson } from "./api.js";
import { createFlags } from "./attention.js";
import { createSparkline } from "./chart.js";
import { createCard, createPlaceholder, createSelect, createTable, html, render } from "./dom.js";
import { formatCount, formatDuration, formatNumber, formatSigned } from "./format.js";
import { createHealthCard } from "./health.js";
import { createSiteMap } from "./site_map.js";
import { buildSeriesSpan } from "./timeline.js";

const PAGE_SIZE = 25;
const RECENT_COUNT = 24;

export const createHorizonSelect = () => createSelect("Time ahead", (horizon) => changeAddress({ horizon }));

export function updateHorizonSelect(select, maxHorizon, horizon, step) {
  const horizons = Array.from({ length: maxHorizon }, (_, index) => index + 1);
  select.update(horizons, horizon, (value) => `${formatDuration(value * step)} ahead`);
}

function createEntityTable({ entities, channel }, noun, sort) {
  const createHeader = (key, text) => {
    const order = key === "entity" ? "ascending" : "descending";
    return html("th", { scope: "col", "aria-sort": key === sort ? order : null }, html("a", { href: buildLink({ sort: key, offset: "" }) }, text));
  };
  const headers = [createHeader("entity", noun), createHeader("forecast", "Forecast"), createHeader("deviation", "From usual"), "Usual", "Latest", "Recent", createHeader("age", "Input")];
  const rows = entities.map((summary) => [
    html("a", { href: buildLink({ entity: summary.entity }) }, summary.entity),
    html("b", {}, formatNumber(summary.forecast)),
    formatSigned(summary.deviation),
    formatNumber(summary.usual),
    formatNumber(summary.observed[channel]),
    createSparkline(summary.recent),
    createFlags(summary),
  ]);
  return createTable(`${noun}s`, headers, rows);
}

function createPager(offset, total) {
  const createLink = (text, start) => html("a", { href: buildLink({ offset: start }) }, text);
  const end = Math.min(total, offset + PAGE_SIZE);
  const range = html("span", {}, `${formatCount(Math.min(offset + 1, total))} to ${formatCount(end)} of ${formatCount(total)}`);
  return html("p.pager", {}, range, offset > 0 && createLink("Previous", Math.max(0, offset - PAGE_SIZE)), end < total && createLink("Next", end));
}

export function createEntityListView(timeline) {
  const onSearch = () => changeAddress({ search: search.value, offset: "" });
  const search = html("input", { type: "search", "aria-label": "Search", placeholder: "Search", oninput: onSearch });
  const [channelSelect, horizonSelect] = [createSelect("Channel", (channel) => changeAddress({ channel })), createHorizonSelect()];
  const list = createCard("forecast", "", [search, channelSelect.element, horizonSelect.element]);
  const [map, accuracy, health] = [createCard("sites", "Map"), createAccuracyCard(), createHealthCard()];
  let sites;
  let page;
  let pageKey;

  async function update({ status, job, address }) {
    const { channel, horizon = 1, sort = "deviation" } = address;
    const [at, offset, noun] = [timeline.getTime(), Number(address.offset ?? 0), job.name === "sensor" ? "Sensor" : "Station"];
    const query = { at, channel, horizon, sort, offset, search: address.search, limit: PAGE_SIZE, recent: RECENT_COUNT };
    // Listing an earlier time reads every entity's stored message, so the page is requested only when it may differ.
    const key = JSON.stringify([query, at && Date.parse(at) < Date.parse(job.latest_time) ? null : job.message_counts.predictions]);
    if (key !== pageKey) [page, pageKey] = [await getJson([job.name, "entities"], query), key];
    sites ??= await getJson([job.name, "sites"]);
    accuracy.show(await getJson([job.name, "scores"], { channel: page.channel }), job, `Accuracy of all ${noun.toLowerCase()}s`, address);
    health.show(job, status.source);

    if (document.activeElement !== search) search.value = address.search ?? "";
    channelSelect.update(page.channels, page.channel);
    updateHorizonSelect(horizonSelect, page.max_horizon, horizon, job.step);
    render(list.heading, `${noun}s`);
    render(list.caption, `${page.channel} per ${formatDuration(job.step)} step, ${formatDuration(horizon * job.step)} ahead`);
    render(list.body, page.total ? [createEntityTable(page, noun, sort), createPager(offset, page.total)] : createPlaceholder("None matches."));
    map.element.hidden = !sites.length;
    render(map.caption, "The table's rows: orange above their usual level, blue below.");
    render(map.body, sites.length > 0 && createSiteMap(sites, page.entities));
    return buildSeriesSpan(job, at);
  }
  return { layout: "entities", elements: [list.element, map.element, accuracy.element, health.element], update };
}
