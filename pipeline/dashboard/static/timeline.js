// Pause, single steps, a slider and the speed. A held moment is the address's `at`.

import { changeAddress, readAddress } from "./address.js";
import { createSelect, html, render } from "./dom.js";
import { formatTime } from "./format.js";

const SPEEDS = [0.25, 0.5, 1, 2, 4];
const MAX_FRAME_DELAY_MS = 1000;

const toIso = (time) => new Date(time).toISOString();

/**
 * A view describes what it shows by a span: `start`, `end` and `time`, the `previous` and `next` time if there
 * is one, and its `step` in seconds.
 */
export function createTimeline(element) {
  let span;
  let isReplay = false;
  let playbackTime; // Set while a replay plays.
  let speed = 1;

  function holdTime(time) {
    playbackTime = undefined;
    changeAddress({ at: toIso(time) });
  }

  const isRunning = () => !readAddress().at && (!isReplay || playbackTime != null);

  function toggle() {
    if (isRunning()) return holdTime(span.time);
    playbackTime = isReplay && span ? toIso(span.next ?? span.start) : undefined;
    changeAddress({ at: "" });
  }

  const toggleButton = html("button", { id: "pause", onclick: toggle });
  const createStepButton = (label, text, side) => html("button", { "aria-label": label, onclick: () => span?.[side] && holdTime(span[side]) }, text);
  const slider = html("input", { type: "range", "aria-label": "Time", oninput: () => holdTime(Number(slider.value)) });
  const speedSelect = createSelect("Speed", (value) => (speed = Number(value)));
  const clock = html("span.clock");
  element.append(toggleButton, createStepButton("Previous step", "‹", "previous"), createStepButton("Next step", "›", "next"), slider, speedSelect.element, clock);

  return {
    /** Returns the time to request, or undefined for the latest. */
    getTime: () => readAddress().at ?? playbackTime,
    holdTime,

    reset(nextIsReplay) {
      [span, playbackTime, isReplay] = [undefined, undefined, nextIsReplay];
    },

    /** A replay plays from `startTime`, unless the address holds a moment. */
    startPlayback(startTime) {
      if (isReplay && !readAddress().at) playbackTime = startTime;
    },

    /** Shows `nextSpan`, or else the last one. Returns the delay until the next frame if a replay plays. */
    show(nextSpan) {
      span = nextSpan ?? span;
      element.hidden = !span && !readAddress().at;
      render(toggleButton, isRunning() ? "Pause" : isReplay ? "Play" : "Resume");
      speedSelect.update(isReplay ? SPEEDS : [], speed, (value) => `${value}×`);
      if (!nextSpan) return void render(clock);
      Object.assign(slider, { min: Date.parse(span.start), max: Date.parse(span.end), step: span.step * 1000 });
      if (!slider.matches(":active")) slider.value = new Date(span.time).getTime();
      render(clock, (slider.ariaValueText = formatTime(span.time, span.step)));
      if (!isReplay || !isRunning()) return;
      playbackTime = toIso(span.next ?? span.start);
      return Math.min(MAX_FRAME_DELAY_MS, span.next ? new Date(span.next) - new Date(span.time) : Infinity) / speed;
    },
  };
}

/** Returns the span of a time series job at the requested time `at`. */
export function buildSeriesSpan({ retained_from: start, latest_time: end, step }, at) {
  const [startMs, endMs, stepMs] = [Date.parse(start), Date.parse(end), step * 1000];
  const time = at ? Math.min(Date.parse(at), endMs) : endMs;
  return { start, end, step, time, previous: time > startMs ? time - stepMs : null, next: time < endMs ? time + stepMs : null };
}
