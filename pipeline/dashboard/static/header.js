// The tabs, which remember what was chosen in each, and the source of the data.

import { formatAddress } from "./address.js";
import { html, render } from "./dom.js";
import { capitalize } from "./format.js";

const addressesByJob = new Map();

function createTab(name, text, isCurrent, alertCount = 0) {
  // The current tab leads back to the job's first view.
  const href = formatAddress((!isCurrent && addressesByJob.get(name)) || { job: name });
  const badge = alertCount > 0 && html("span.count", { title: "Open alerts" }, alertCount);
  return html("a", { href, "aria-current": isCurrent ? "page" : null }, text, badge);
}

export function renderHeader(status, address) {
  if (address.job) addressesByJob.set(address.job, address);
  document.title = [address.entity, address.job, "cityahead"].filter(Boolean).join(" · ");
  render(
    document.getElementById("jobs"),
    createTab("", "Overview", !address.job),
    status.jobs.map((job) => createTab(job.name, capitalize(job.name), job.name === address.job, job.open_alert_count)),
  );
  const source = { topics: `Live from ${status.name}.*`, replay: `Replay of ${status.name}`, demo: "Live demo" }[status.source];
  render(document.getElementById("source"), status.simulated && html("span.badge.warning", {}, "Simulated city"), html("span.badge", {}, source));
}
