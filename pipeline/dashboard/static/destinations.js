// Where the riders from one origin are expected to go, and the patterns behind that, summed over cards.

import { createAccuracyCard } from "./accuracy.js";
import { changeAddress } from "./address.js";
import { getJson } from "./api.js";
import { createBars } from "./bars.js";
import { createCard, createPlaceholder, createSelect, html, render } from "./dom.js";
import { formatCount, formatPercent } from "./format.js";
import { createHealthCard } from "./health.js";

const GROUPS = { routes: "By route", hours: "By time of day" };
const [MAX_DESTINATION_COUNT, MAX_PATTERN_COUNT] = [11, 7];

export function createDestinationView() {
  const originSelect = createSelect("Origin", (entity) => changeAddress({ entity }));
  const groupSelect = createSelect("Group patterns", (group) => changeAddress({ group }));
  const arrivals = createCard("forecast", "Expected arrivals", [originSelect.element]);
  const reasons = createCard("reasons", "Why", [groupSelect.element]);
  const [accuracy, health] = [createAccuracyCard(), createHealthCard()];
  let defaultOrigin;

  async function update({ status, job, address }) {
    const { origins, min_card_count: minCardCount } = await getJson([job.name, "origins"]);
    const names = Object.keys(origins);
    if (!names.includes(defaultOrigin)) [defaultOrigin] = names.toSorted((a, b) => origins[b] - origins[a]);
    const [origin, group] = [address.entity ?? defaultOrigin, address.group === "hours" ? "hours" : "routes"];
    const rows = origin ? await getJson([job.name, "origins", origin, "arrivals"]) : { destinations: [], [group]: [] };
    accuracy.show(await getJson([job.name, "scores"]), job, "Accuracy from all origins", address);
    health.show(job, status.source);

    const placeholder = `Nothing shows here until ${minCardCount} different cards share it.`;
    const destinations = rows.destinations.slice(0, MAX_DESTINATION_COUNT).map(({ label, count, mean }) => ({
      label,
      value: count,
      text: `${formatCount(count)} tap-ins · ${formatPercent(mean, 1)} likely`,
    }));
    const patterns = rows[group].slice(0, MAX_PATTERN_COUNT).map(({ label, count }) => ({ label, value: count, text: `${formatCount(count)} forecasts` }));
    originSelect.update(names, origin, (name) => `From ${name}`);
    groupSelect.update(Object.keys(GROUPS), group, (key) => GROUPS[key]);
    render(arrivals.caption, origin && `Tap-ins at ${origin}, by their likeliest destination. Each bar sums ${minCardCount} or more cards.`);
    render(arrivals.body, destinations.length ? createBars(destinations, "wide") : createPlaceholder(placeholder));
    render(reasons.caption, origin && `Riders' patterns that start at ${origin}`);
    const note = html("p.note", {}, "How many forecasts each pattern moved more than any other did.");
    render(reasons.body, patterns.length ? [createBars(patterns), note] : createPlaceholder(placeholder));
  }
  return { layout: "destinations", elements: [arrivals.element, reasons.element, accuracy.element, health.element], update };
}
