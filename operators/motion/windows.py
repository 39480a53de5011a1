"""The window operator: agent states in, samples and labels out."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Options, RejectedRecord, WindowOperator, WindowOutput
from cityahead.operators.messages import Cause, DeadLetter
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.motion.degrees import DEGREES_DETAIL, has_degree_positions
from cityahead.operators.motion.frames import (
    SIZE_FIELDS,
    STATE_DTYPE,
    STATE_SIZE,
    Frame,
    pack_states,
    round_to_ticks,
)
from cityahead.operators.motion.samples import SceneBatch, SceneLabel, SceneSample
from cityahead.operators.motion.scene import FUTURE_DATED, Rejection, Scene, SceneProgress
from cityahead.operators.motion.settings import HISTORY, HORIZON, TICK_MS, TICKS_PER_SECOND, Settings
from cityahead.operators.motion.store import SceneStore
from cityahead.operators.state.store import StateManager
from cityahead.operators.watermark import QuorumState, WatermarkState, find_future_dated_events

MAX_OUTPUT_AGENTS = 256
"""Per `WindowOutput`, padding included. A larger scene is an output of its own."""
MAX_SPARSE_FRAMES = 2
EXPIRY_TICKS = 300 * TICKS_PER_SECOND
EXPIRY_INTERVAL_TICKS = 10 * TICKS_PER_SECOND
MAX_SCENES = 10_000
MAX_NAME_BYTES = 280
NAME_TOO_LONG: Rejection = ("limit", f"`agent` and `type` together are over {MAX_NAME_BYTES} bytes")

SceneOutput = WindowOutput[SceneBatch, list[SceneLabel]]


class SceneWindows(WindowOperator[SceneBatch, list[SceneLabel]]):
    """Scenes expire by the task's age: a count of closed ticks that does not depend on any scene's clock."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        self._options, self._store = options, SceneStore(state)
        self._scenes = self._store.scenes
        self._task_age = max((scene.progress.task_age for scene in self._scenes.values()), default=0)
        self._unflushed_names = set(self._scenes)
        self._outputs: list[SceneOutput] = []
        self._start_output()
        self.use_model(metadata)

    def use_model(self, metadata: ModelMetadata) -> None:
        """Set the minimum rate of states: the paper preset reads motion only from adjacent ticks."""
        self._max_gap_ticks = 1 if metadata.convert_settings(Settings).is_paper else 2
        min_rate = TICKS_PER_SECOND // self._max_gap_ticks
        self._rate_rejection: Rejection = (
            "wrong_rate",
            "this scene's agents report too seldom, or change their ids: the model takes "
            f"{TICKS_PER_SECOND} states a second from each agent, and needs {min_rate}",
        )

    def process_batch(self, events: EventBatch) -> Iterator[SceneOutput]:
        """Apply `events` in their order, in groups of consecutive states of one scene and tick."""
        ticks, is_too_long = round_to_ticks(events["time"]), _count_name_bytes(events) > MAX_NAME_BYTES
        agents, types, states = events["agent"].tolist(), events["type"].tolist(), pack_states(events, ticks)
        timestamps, is_future_dated = events.ingestion_time.tolist(), find_future_dated_events(events)
        is_boundary = np.ones(len(events) + 1, bool)
        is_boundary[1:-1] = (ticks[1:] != ticks[:-1]) | (events["scene"][1:] != events["scene"][:-1])
        is_boundary[1:-1] |= is_future_dated[1:] != is_future_dated[:-1]
        is_boundary[1:] |= events.is_array_end | is_too_long
        is_boundary[:-1] |= is_too_long
        for start, run_end in pairwise(np.flatnonzero(is_boundary).tolist()):
            name, tick = events["scene"][start], int(ticks[start])
            scene = self._scenes.get(name) or self._add_scene(name)
            self._store.mark_dirty(name)
            self._unflushed_names.add(name)
            while start < run_end:
                end = start + 1
                rejection: Rejection | None
                if is_too_long[start]:
                    rejection = NAME_TOO_LONG
                elif is_future_dated[start] and not scene.watermark.accepts_future_step(tick):
                    rejection = FUTURE_DATED
                else:
                    if not _is_rate_too_low(scene):
                        end = start + scene.count_groupable_states(tick, agents[start:run_end])
                    group = agents[start:end], types[start:end], states[start * STATE_SIZE : end * STATE_SIZE]
                    state_count, rejection = scene.add_states(tick, *group, timestamps[start:end])
                    end = start + state_count
                if events.is_array_end[end - 1]:
                    scene.end_array()
                if scene.ready_windows:
                    self._advance_scene(name, scene)
                if rejection or _is_rate_too_low(scene):
                    rejected = RejectedRecord(
                        int(events.record[end - 1]), *(rejection or self._rate_rejection)
                    )
                    self._outputs[-1].rejected.append(rejected)
                start = end
            self._collect_diagnostics(name, scene)
            while len(self._outputs) > 1:
                yield self._outputs.pop(0)
        yield from self._drain_outputs()

    def get_idle_timeout_ms(self) -> int | None:
        """Return 0 if every open frame is complete, one tick if not, and None if a flush closes nothing."""
        timeout_ms = None
        for name in list(self._unflushed_names):
            scene = self._scenes[name]
            if not (ticks := scene.get_flushable_ticks()):
                self._unflushed_names.remove(name)
            elif len(ticks) > 1 or not scene.is_complete(ticks[0]):
                timeout_ms = TICK_MS
            elif timeout_ms is None:
                timeout_ms = 0
        return timeout_ms

    def flush_windows(self) -> Iterator[SceneOutput]:
        """Close the frames that are being reported, in every scene."""
        names, self._unflushed_names = self._unflushed_names, set()
        for name in sorted(names):
            if scene := self._scenes.get(name):
                self._store.mark_dirty(name)
                scene.flush_frames()
                if scene.ready_windows:
                    self._advance_scene(name, scene)
                self._collect_diagnostics(name, scene)
        yield from self._drain_outputs()

    def _start_output(self) -> None:
        self._batch, self._labels, self._padded_agent_count = SceneBatch(), list[SceneLabel](), 0
        self._outputs.append(WindowOutput(self._batch, self._labels))

    def _drain_outputs(self) -> list[SceneOutput]:
        outputs, self._outputs = self._outputs, []
        self._start_output()
        return outputs

    def _collect_diagnostics(self, name: str, scene: Scene) -> None:
        output = self._outputs[-1]
        output.late += scene.late_count
        output.repeats += scene.repeat_count
        for frame in scene.discarded_frames:
            detail = "the scene never reached this `time`"
            output.dead_letters += _build_dead_letters(name, frame, "time_jump", detail)
        scene.late_count, scene.repeat_count, scene.discarded_frames = 0, 0, []

    def _emit_windows(self, name: str, scene: Scene) -> None:
        """Drain `scene.ready_windows` into labels and samples."""
        progress, stride = scene.progress, self._options.prediction_stride
        for frames in scene.ready_windows:
            tick = frames[-1].tick
            progress.sparse_frame_count = progress.sparse_frame_count + 1 if self._is_sparse(frames) else 0
            for scored_tick in list(progress.pending_ticks):
                if not scored_tick < tick < scored_tick + HORIZON:
                    progress.pending_ticks.remove(scored_tick)
                    future = [frame for frame in frames if scored_tick < frame.tick <= scored_tick + HORIZON]
                    self._labels.append(SceneLabel(name, scored_tick, future))
            is_skipped = tick // stride == progress.predicted_tick // stride
            if is_skipped or tick * TICK_MS < self._options.prediction_start_ms or _is_rate_too_low(scene):
                continue
            if has_degree_positions(frames):
                dead_letters = _build_dead_letters(name, frames[-1], "invalid", DEGREES_DETAIL)
                self._outputs[-1].dead_letters += dead_letters
                continue
            is_scored = tick // TICKS_PER_SECOND != progress.predicted_tick // TICKS_PER_SECOND
            progress.predicted_tick = tick
            if is_scored:
                progress.pending_ticks.append(tick)
            self._add_sample(
                SceneSample(name, [frame for frame in frames if frame.tick > tick - HISTORY], is_scored)
            )
        scene.ready_windows.clear()

    def _is_sparse(self, frames: list[Frame]) -> bool:
        """Return whether no agent continues within `_max_gap_ticks`, or more return after a longer gap."""
        last_frame = frames[-1]
        recent = [
            frame.agents for frame in frames[-3:-1] if frame.tick >= last_frame.tick - self._max_gap_ticks
        ]
        new_agents = set(last_frame.agents).difference(*recent)
        continuing_count = len(last_frame.agents) - len(new_agents)
        if continuing_count >= len(new_agents):
            return False
        unseen_agents = new_agents.difference(*(frame.agents for frame in frames[:-1]))
        return not continuing_count or len(new_agents) - len(unseen_agents) > continuing_count

    def _add_sample(self, sample: SceneSample) -> None:
        agent_count = len(sample.last_frame.agents)
        if (
            self._batch
            and (len(self._batch) + 1) * max(self._padded_agent_count, agent_count) > MAX_OUTPUT_AGENTS
        ):
            self._start_output()
        self._padded_agent_count = max(self._padded_agent_count, agent_count)
        self._batch.samples.append(sample)

    def _add_scene(self, name: str) -> Scene:
        if len(self._scenes) >= MAX_SCENES:
            by_age = sorted((scene.progress.task_age, name) for name, scene in self._scenes.items())
            for _, evicted_name in by_age[: MAX_SCENES // 10]:
                self._delete_scene(evicted_name)
        self._scenes[name] = Scene(WatermarkState(), QuorumState(), SceneProgress(task_age=self._task_age))
        return self._scenes[name]

    def _advance_scene(self, name: str, scene: Scene) -> None:
        """Emit the closed windows. Expire scenes that lag by EXPIRY_TICKS in both task age and event time."""
        previous_age, progress = self._task_age, scene.progress
        self._task_age = progress.task_age = max(previous_age, progress.task_age + len(scene.ready_windows))
        self._emit_windows(name, scene)
        if self._task_age // EXPIRY_INTERVAL_TICKS == previous_age // EXPIRY_INTERVAL_TICKS:
            return
        for other_name, other in sorted(self._scenes.items()):
            tick_distance = abs(scene.watermark.state.step - other.watermark.state.step)
            if min(self._task_age - other.progress.task_age, tick_distance) > EXPIRY_TICKS:
                self._delete_scene(other_name)

    def _delete_scene(self, name: str) -> None:
        scene = self._scenes.pop(name)
        scene.flush_frames()
        self._emit_windows(name, scene)
        self._labels += [SceneLabel(name, tick, []) for tick in scene.progress.pending_ticks]
        scene.discarded_frames += scene.get_open_frames()
        self._collect_diagnostics(name, scene)
        self._store.mark_dirty(name)
        self._unflushed_names.discard(name)


def _is_rate_too_low(scene: Scene) -> bool:
    return scene.progress.sparse_frame_count > MAX_SPARSE_FRAMES


def _count_name_bytes(events: EventBatch) -> Array:
    lengths = [pc.binary_length(pa.array(events[name], pa.string())) for name in ("agent", "type")]
    byte_counts: Array = pc.add(*lengths).to_numpy()
    return byte_counts


def _build_dead_letters(scene: str, frame: Frame, cause: Cause, detail: str) -> Iterator[DeadLetter]:
    states = np.frombuffer(frame.states, STATE_DTYPE).tolist()
    for agent, agent_type, (position, offset_ms, size) in zip(frame.agents, frame.types, states, strict=True):
        time_ms = frame.tick * TICK_MS + offset_ms
        event = {"scene": scene, "agent": agent, "time": time_ms, "x": position.real, "y": position.imag}
        event |= {name: float(metres) for name, metres in zip(SIZE_FIELDS, size, strict=True) if metres}
        value = msgspec.json.encode(event | {"type": agent_type} if agent_type else event)
        yield DeadLetter(cause, detail, {}, scene.encode(), value)
