// Polls the API, one round at a time, and updates the view that the address selects.

import { formatAddress, readAddress } from "./address.js";
import { ApiError, getJson, setToken } from "./api.js";
import { createDestinationView } from "./destinations.js";
import { createPlaceholder, html, render } from "./dom.js";
import { createEntityView } from "./entity.js";
import { createEntityListView } from "./entity_list.js";
import { setTimeZone } from "./format.js";
import { renderHeader } from "./header.js";
import { createOverview } from "./overview.js";
import { createSceneView } from "./scenes.js";
import { createTimeline } from "./timeline.js";

const REFRESH_MS = 1000;
const [notice, problem, login, viewElement] = ["notice", "problem", "login", "view"].map((id) => document.getElementById(id));
const timeline = createTimeline(document.getElementById("timeline"));

let status;
let statusTime = 0;
let view;
let viewKey;
let isAddressChanged = false;
let wake = () => {};

function setText(element, ...children) {
  render(element, children).hidden = !children[0];
}

/** A view has `elements`, and `update({ status, job, address })`, which may return a timeline span. */
function createView(job, { entity }) {
  if (!job) return createOverview();
  if (job.kind === "destinations") return createDestinationView();
  if (job.kind === "scenes") return createSceneView(timeline);
  return entity ? createEntityView(timeline) : createEntityListView(timeline);
}

/** A view belongs to one job and entity, so the figures of another never stay under its name. */
function closeView() {
  view = undefined;
  viewElement.replaceChildren();
}

/** Returns the milliseconds until the next round. */
async function refresh(address) {
  if (!status || Date.now() - statusTime >= REFRESH_MS) {
    [status, statusTime] = [await getJson(["status"]), Date.now()];
    setTimeZone(status.simulated ? "UTC" : undefined);
  }
  if (isAddressChanged) return;
  const job = status.jobs.find(({ name }) => name === address.job);
  renderHeader(status, address);
  setText(notice, status.notice);
  if (address.job && !job) throw new ApiError(404, { error: `there is no job '${address.job}'` });
  if (job?.state === "catching_up" || (job?.kind !== "destinations" && job?.latest_time === null)) {
    closeView();
    viewElement.append(createPlaceholder(job.state === "catching_up" ? "Catching up." : "No forecasts yet."));
    return timeline.show(undefined);
  }
  if (!view) {
    timeline.reset(status.source === "replay");
    view = createView(job, address);
  }
  const updatedView = view;
  const span = await updatedView.update({ status, job, address });
  if (view !== updatedView) return;
  if (!view.elements[0].isConnected) viewElement.replaceChildren(...view.elements);
  viewElement.className = view.layout;
  return timeline.show(span) ?? (readAddress().at ? undefined : view.liveRefreshMs);
}

function showError(error, address) {
  status = undefined;
  login.hidden = error.status !== 401;
  if (error.status === 404 || error.status === 400) {
    closeView();
    timeline.show(undefined);
    const link = html("a", { href: formatAddress({ job: address.entity || address.at ? address.job : "" }) }, "Go back");
    setText(problem, `Nothing to show: ${error.message}. `, link);
    return;
  }
  if (!(error instanceof ApiError)) console.error(error);
  document.body.classList.add("stale");
  setText(notice, login.hidden ? `This page is not current: ${error.message}. Trying again.` : "This server requires its API token.");
}

function onAddressChange() {
  const { job, entity } = readAddress();
  if (viewKey !== (viewKey = JSON.stringify([job, entity]))) {
    closeView();
    timeline.reset(status?.source === "replay");
    setText(problem);
  }
  isAddressChanged = true;
  wake();
}

addEventListener("hashchange", onAddressChange);
login.onsubmit = (event) => {
  event.preventDefault();
  setToken(login.elements.token.value);
  onAddressChange();
};

for (onAddressChange(); ; ) {
  const [startTime, address] = [Date.now(), readAddress()];
  let delayMs;
  isAddressChanged = false;
  try {
    if (!document.hidden) {
      delayMs = await refresh(address);
      login.hidden = problem.hidden = true;
      document.body.classList.toggle("stale", status.jobs.some((job) => job.state === "disconnected"));
    }
  } catch (error) {
    if (!isAddressChanged) showError(error, address);
  }
  if (!isAddressChanged) await new Promise((resolve) => setTimeout((wake = resolve), startTime + (delayMs ?? REFRESH_MS) - Date.now()));
}
