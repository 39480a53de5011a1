// A scene as it moves, its conflicts, and what shaped one agent's paths.

import { createAccuracyCard } from "./accuracy.js";
import { changeAddress } from "./address.js";
import { getJson } from "./api.js";
import { createAlertItem } from "./attention.js";
import { createCard, createLegend, createSelect, html, render } from "./dom.js";
import { createExplanationCard } from "./explanation.js";
import { formatCount, formatNumber, formatPercent } from "./format.js";
import { createHealthCard } from "./health.js";
import { createSceneMap } from "./scene_map.js";

const LIVE_REFRESH_MS = 70;
const MIN_DISPLAY_MS = 6000;
const LEGEND = [["model", "Paths, the likeliest bold"], ["chosen", "Selected agent"], ["second", "What moved it"], ["limit", "Conflict"]];

function describeExplanation(name, agent, explanation, time) {
  if (!name) return {};
  if (!agent) return { caption: `${name} is not in this frame.` };
  const paths = `Its paths are ${agent.modes.map((mode) => formatPercent(mode.p)).join(", ")} likely.`;
  if (!explanation) return { caption: `${name}. ${paths}` };
  return {
    caption: `${name}, as predicted ${formatNumber((Date.parse(time) - Date.parse(explanation.time)) / 1000)} s ago. ${paths}`,
    rows: explanation.factors.map(({ label, effect }) => ({ label, value: effect, text: `${formatNumber(effect)} m` })),
    note: "How far the predicted paths move when each input is erased.",
  };
}

export function createSceneView(timeline) {
  const selectAgent = (agent) => changeAddress({ agent });
  const sceneSelect = createSelect("Scene", (entity) => changeAddress({ entity, agent: "", at: "" }));
  const [agentSelect, map] = [createSelect("Agent", selectAgent), createSceneMap(selectAgent)];
  const forecast = createCard("forecast", "The next 3 seconds", [sceneSelect.element, agentSelect.element], [map.element, createLegend(LEGEND)]);
  const [reasons, accuracy, health] = [createExplanationCard(timeline.holdTime), createAccuracyCard(), createHealthCard()];
  let scenes;
  let scene;
  let lastJob;
  let suggestion = { time: 0 };

  /** Unless the user has selected one, the agent with the strongest factor is shown, long enough to be read. */
  function suggestAgent({ explanations }, isHeld) {
    const isExpired = !isHeld && Date.now() - suggestion.time > MIN_DISPLAY_MS;
    if (isExpired || !explanations.some(({ entity }) => entity === suggestion.agent)) {
      const getStrength = ({ factors }) => factors[0]?.effect ?? 0;
      suggestion = { agent: explanations.toSorted((a, b) => getStrength(b) - getStrength(a))[0]?.entity, time: Date.now() };
    }
    return suggestion.agent;
  }

  /** Runs when the status is new, about once a second. */
  async function updateSummaries({ status, job, address }) {
    ({ scenes } = await getJson([job.name, "scenes"], { limit: 10000 }));
    accuracy.show(await getJson([job.name, "scores"]), job, "Accuracy in all scenes", address);
    health.show(job, status.source);
    if (!scene) {
      const name = address.entity ?? scenes[0].scene;
      map.setLanes(await getJson([job.name, "scenes", name, "lanes"]));
      scene = name;
      timeline.startPlayback(scenes.find((summary) => summary.scene === scene)?.start);
    }
    sceneSelect.update(scenes.map((summary) => summary.scene), scene);
    lastJob = job;
  }

  async function update(context) {
    const { job, address } = context;
    if (job !== lastJob) await updateSummaries(context);
    const frame = await getJson([job.name, "scenes", scene, "frame"], { at: timeline.getTime() });
    const { alerts } = await getJson([job.name, "alerts"], { entity: scene, at: frame.time });
    const name = address.agent ?? suggestAgent(frame, Boolean(address.at));
    const [agent, explanation] = [frame.agents, frame.explanations].map((items) => items.find(({ entity }) => entity === name));
    const names = new Set(["", ...frame.agents.map(({ entity }) => entity), address.agent ?? ""]);
    if (document.activeElement !== agentSelect.element || address.at) agentSelect.update([...names], address.agent ?? "", (item) => item || "Any agent");
    map.show({ frame, selected: name, isFollowed: Boolean(address.agent), factors: explanation?.factors ?? [], conflicts: alerts });
    render(forecast.caption, `${formatCount(frame.agents.length)} agents in ${scene}`);
    render(forecast.body, html("ul.items", {}, alerts.map(createAlertItem)));
    const isExplained = address.at && explanation?.time === frame.time;
    const request = agent && !isExplained && { path: [job.name, "entities", name], query: { scene, at: frame.time } };
    reasons.show(describeExplanation(name, agent, explanation, frame.time), request);
    const { start, end } = scenes.find((summary) => summary.scene === scene) ?? { start: frame.time, end: frame.time };
    return { start, end, step: job.step, time: frame.time, previous: frame.previous, next: frame.next };
  }
  const elements = [forecast.element, reasons.element, accuracy.element, health.element];
  return { layout: "scenes", elements, update, liveRefreshMs: LIVE_REFRESH_MS };
}
