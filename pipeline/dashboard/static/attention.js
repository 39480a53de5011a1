// How alerts and faulty entities are written out.

import { formatAddress } from "./address.js";
import { html } from "./dom.js";
import { formatDuration, formatTime } from "./format.js";

/** `summary` is an item of the entity list. */
export function createFlags({ age, quality }) {
  const silence = age === null ? "no observations" : age > 0 && `silent for ${formatDuration(age)}`;
  const flags = [silence, ...quality.filter((flag) => !silence || flag !== "stale")].filter(Boolean);
  return flags.map((flag) => html("span.badge.warning", {}, flag));
}

export function createAlertItem({ job, entity, scene, channel, time, rule, message }) {
  const address = scene ? { job, entity: scene, agent: entity, at: time } : { job, entity, channel };
  const details = html("span.caption", {}, `${rule}, since ${formatTime(time, scene ? 1 : 60)}`);
  return html("li.alert", {}, html("a", { href: formatAddress(address) }, message), details);
}
