"""One scene's frames. They close as its watermark passes them."""

from collections.abc import Iterable, Sequence
from statistics import median_low

import msgspec

from cityahead.operators.messages import Cause
from cityahead.operators.motion.frames import STATE_SIZE, Frame, FrameBuilder
from cityahead.operators.motion.settings import HORIZON, MAX_AGENTS, TICK_MS
from cityahead.operators.watermark import (
    FUTURE_DATED_DETAIL,
    Move,
    QuorumState,
    Watermark,
    WatermarkConfig,
    WatermarkState,
)

MAX_SKEW_TICKS = HORIZON
"""The allowed lateness, and the distance ahead of the watermark beyond which a tick is a time jump."""
MAX_FUTURE_STATES = 12
"""Of one agent. It exceeds `max_streak_steps`, so that a lone agent loses no state after a gap."""
MAX_OPEN_TICKS = 100
MAX_OPEN_CLOSE_COUNT = 100
"""An open tick is discarded when more than this many other ticks have closed since it opened."""
MAX_ACTIVE_AGENTS = 4 * MAX_AGENTS
WATERMARK_CONFIG = WatermarkConfig(
    TICK_MS, TICK_MS.__mul__, max_streak_steps=10, min_gap_steps=MAX_SKEW_TICKS
)

Rejection = tuple[Cause, str]
TOO_MANY_AGENTS: Rejection = ("limit", f"more than {MAX_AGENTS} agents in one tick of a scene")
TOO_FAR_AHEAD: Rejection = ("time_jump", "`time` is over 3 s ahead of the rest of its scene")
TOO_FAR_BEHIND: Rejection = ("time_jump", "`time` is over 3 s behind its scene")
FUTURE_DATED: Rejection = ("time_jump", FUTURE_DATED_DETAIL)


class SceneProgress(msgspec.Struct):
    """What the operator tracks for a scene. The `name` of each field is its key in the stored format."""

    sparse_frame_count: int = msgspec.field(default=0, name="sparse")
    """The number of consecutive frames whose agents reported below the minimum rate."""
    predicted_tick: int = msgspec.field(default=-1, name="predicted")
    pending_ticks: list[int] = msgspec.field(default_factory=list, name="pending")
    """The scored ticks that have no label yet."""
    task_age: int = msgspec.field(default=0, name="age")
    """The task's age in ticks when this scene last closed one."""
    opened_at: dict[int, int] = msgspec.field(default_factory=dict, name="opened")
    """For each open tick, the watermark's `closed_count` at its first state."""


class Scene:
    """The caller drains `ready_windows` and `discarded_frames` after each call that can close a tick."""

    def __init__(
        self,
        state: WatermarkState,
        quorum: QuorumState,
        progress: SceneProgress,
        frames: Sequence[Frame] = (),
    ) -> None:
        self.watermark = Watermark(WATERMARK_CONFIG, state, quorum)
        self.progress = progress
        self.ready_windows: list[list[Frame]] = []
        """For each newly closed tick, the retained frames up to and including its own."""
        self.discarded_frames: list[Frame] = []
        self.late_count = self.repeat_count = 0
        self._closed_frames: dict[int, Frame] = {}
        self._open_frames: dict[int, FrameBuilder] = {}
        for frame in sorted(frames, key=lambda frame: frame.tick):
            if frame.tick in progress.opened_at:
                self._open_frames[frame.tick] = FrameBuilder(frame.tick)
                self._open_frames[frame.tick].add_states(frame.agents, frame.types, frame.states)
            else:
                self._closed_frames[frame.tick] = frame

    def get_open_frames(self) -> list[Frame]:
        """Return the states of the ticks that have not closed."""
        return [builder.build_frame() for builder in self._open_frames.values()]

    def get_closed_frames(self) -> Iterable[Frame]:
        """Return the frames of the last HORIZON ticks, oldest first."""
        return self._closed_frames.values()

    def count_groupable_states(self, tick: int, agents: Sequence[str]) -> int:
        """Return how many leading `agents` one `add_states` call may take, as if added one at a time."""
        builder = self._open_frames.get(tick)
        if (
            builder is None
            or len(agents) == 1
            or agents[0] in builder.types_by_agent
            or self._is_time_jump(tick)
        ):
            return 1
        state_count = min(len(agents), MAX_AGENTS - len(builder.types_by_agent))
        while (
            state_count > 1
            and len(set(agents[:state_count]).difference(builder.types_by_agent)) < state_count
        ):
            state_count //= 2  # Exclude repeats.
        return max(state_count, 1)

    def add_states(
        self, tick: int, agents: list[str], types: list[str], states: bytes, timestamps: list[int]
    ) -> tuple[int, Rejection | None]:
        """Apply a prefix of the packed `states` of a group of `agents`, and return its length.

        Only a group of one can be rejected. If that is for its time, it still counts for the quorum.
        """
        builder = self._open_frames.get(tick) or FrameBuilder(tick)
        if agents[0] in builder.types_by_agent:
            self.repeat_count += 1
            return 1, None
        if len(builder.types_by_agent) >= MAX_AGENTS:
            return 1, TOO_MANY_AGENTS
        if not builder.types_by_agent and self._is_stalled():
            self._close_ticks(min(self._open_frames, default=self.watermark.state.step - 1))
        state_count, move = self.watermark.record_events(agents, tick, timestamps)
        if move:
            self._apply_move(move)
        if tick < self.watermark.state.step:
            return 1, self._add_late_state(tick, agents[0], types[0], states)
        if self._is_time_jump(tick) and not self._has_future_capacity(tick, agents[0]):
            return 1, TOO_FAR_AHEAD
        builder.add_states(agents[:state_count], types[:state_count], states[: state_count * STATE_SIZE])
        self._open_frames[tick] = builder
        self.progress.opened_at.setdefault(tick, self.watermark.state.closed_count)
        return state_count, None

    def end_array(self) -> None:
        """Close the ticks through the median of the agents' latest ones: an array holds whole frames."""
        ticks = [tick for tick in self.watermark.get_reported_steps() if tick >= self.watermark.state.step]
        if ticks and (tick := median_low(ticks)) in self._open_frames:
            self._close_ticks(tick)

    def get_flushable_ticks(self) -> list[int]:
        """Return the ticks that a flush closes: those being reported, except a minority's time jumps."""
        watermark, state = self.watermark, self.watermark.state
        reported = set(watermark.get_reported_steps())
        confirmed_tick = max(state.step, watermark.get_majority_step(), watermark.find_streak_step() or 0)
        ticks = [state.step]
        for tick in sorted(self._open_frames):
            is_reported = tick in reported or self.progress.opened_at[tick] == state.closed_count
            if tick > confirmed_tick and (tick > ticks[-1] + MAX_SKEW_TICKS or not is_reported):
                break
            ticks.append(tick)
        return ticks[1:]

    def is_complete(self, tick: int) -> bool:
        """Return whether every agent of the newest closed tick has reported the open `tick`."""
        closed_frame = self._closed_frames.get(self.watermark.state.closed_step)
        return closed_frame is not None and self._open_frames[tick].types_by_agent.keys() >= set(
            closed_frame.agents
        )

    def flush_frames(self) -> None:
        """Close the ticks that `get_flushable_ticks` returns."""
        if ticks := self.get_flushable_ticks():
            self._close_ticks(ticks[-1])

    def _is_time_jump(self, tick: int) -> bool:
        return tick >= self.watermark.state.step + MAX_SKEW_TICKS

    def _is_stalled(self) -> bool:
        """Return whether no majority can form, as when the agents have new ids in every frame."""
        if not self.watermark.state.round:
            return len(self._open_frames) >= MAX_SKEW_TICKS
        return len(self.watermark.quorum.active) >= MAX_ACTIVE_AGENTS

    def _has_future_capacity(self, tick: int, agent: str) -> bool:
        if tick not in self._open_frames and len(self._open_frames) >= MAX_OPEN_TICKS:
            return False
        return (
            sum(agent in builder.types_by_agent for builder in self._open_frames.values()) < MAX_FUTURE_STATES
        )

    def _close_ticks(self, last_tick: int) -> None:
        self._apply_move(self.watermark.advance_step(last_tick + 1))

    def _apply_move(self, move: Move) -> None:
        state, opened_at = self.watermark.state, self.progress.opened_at
        if move.gap:
            self._closed_frames = {
                tick: frame for tick, frame in self._closed_frames.items() if tick < state.step
            }
        frames, closed_ticks = self._closed_frames, sorted(tick for tick in opened_at if tick < state.step)
        self.watermark.record_closed_steps(closed_ticks)
        for tick in closed_ticks:
            frames[tick] = self._pop_open_frame(tick)
            self.ready_windows.append(list(frames.values()))
            while (oldest_tick := next(iter(frames))) <= tick - HORIZON:
                del frames[oldest_tick]
        expired_ticks = [
            tick for tick in opened_at if state.closed_count - opened_at[tick] > MAX_OPEN_CLOSE_COUNT
        ]
        self.discarded_frames += map(self._pop_open_frame, expired_ticks)

    def _pop_open_frame(self, tick: int) -> Frame:
        del self.progress.opened_at[tick]
        return self._open_frames.pop(tick).build_frame()

    def _add_late_state(self, tick: int, agent: str, agent_type: str, state: bytes) -> Rejection | None:
        if tick < self.watermark.state.step - MAX_SKEW_TICKS:
            return TOO_FAR_BEHIND
        frame = self._closed_frames.get(tick) or Frame(tick, (), b"", ())
        if agent in frame.agents:
            self.repeat_count += 1
            return None
        if len(frame.agents) >= MAX_AGENTS:
            return TOO_MANY_AGENTS
        self._closed_frames[tick] = frame.insert_state(agent, agent_type, state)
        if not frame.agents:
            self._closed_frames = dict(sorted(self._closed_frames.items()))
        self.late_count += 1
        return None
