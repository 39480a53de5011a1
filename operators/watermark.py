"""The time policy of a group of entities, such as a job's stations or a scene's agents.

The *watermark* is the first step that is still open. A *round* lasts from one move of it to the next.
An entity is *active* if it has reported in a recent round.

1. The watermark advances when most active entities have reported a later step in this round.
2. It moves back when most of them report steps that it skipped.
3. Entities that stay silent while another has a long *streak* of steps stop being active.
4. In a *live* stream, which keeps pace with its Kafka timestamps, no event from the future is accepted.

No result depends on how events are split into batches.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat, takewhile
from statistics import median_low
from typing import NamedTuple

import msgspec

from cityahead.operators.events import ABSENT_TIME, MINUTE_MS, Array, EventBatch

MAX_CLOCK_SKEW_MS = 5 * MINUTE_MS
FUTURE_DATED_DETAIL = "`time` is over 5 minutes after the record's Kafka timestamp: check the sender's clock"
ACTIVE_ROUNDS = 2
"""For how many rounds after that of its last report an entity stays active."""
MIN_LIVE_PACE = 0.9
"""The Kafka time that passes in a live stream, as a fraction of its event time."""
MIN_LIVE_STEPS = 2
CONFIRMATION_STEPS = 4
"""The length of a streak whose steps arrived apart in Kafka time: by half a step, or `MAX_PACE_MS`."""
MAX_PACE_MS = MINUTE_MS
MAX_GAP_COUNT = 16
NO_STEP = -1


def find_future_dated_events(events: EventBatch) -> Array:
    """Return [events]: whether each is dated over `MAX_CLOCK_SKEW_MS` after its Kafka timestamp."""
    timestamps = events.ingestion_time
    mask: Array = (timestamps != ABSENT_TIME) & (events.available_time > timestamps + MAX_CLOCK_SKEW_MS)
    return mask


@dataclass(frozen=True)
class WatermarkConfig:
    step_ms: int
    get_start_ms: Callable[[int], int]
    """Returns the epoch milliseconds at which a step starts."""
    max_streak_steps: int
    """The length of a streak that counts without Kafka timestamps, and so the longest harmless burst."""
    min_gap_steps: int = 1
    """The watermark does not move back into fewer skipped steps than this."""


class Streak(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The steps that one entity has reported in this round, if there are several."""

    step_count: int
    paced_count: int
    """Those that arrived apart in Kafka time."""
    timestamp: int
    """Of the last paced step."""


class Gap(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The steps from `start` up to `end`, which had no events when the watermark passed them."""

    start: int
    end: int
    expiry_count: int = 0
    """The `closed_count` by which a clock that had jumped over the gap would have been overtaken."""


class WatermarkState(msgspec.Struct):
    step: int = NO_STEP
    """The watermark."""
    round: int = 0
    closed_step: int = NO_STEP
    """The newest closed step that had events."""
    closed_count: int = 0
    gaps: list[Gap] = []
    timestamp: int = ABSENT_TIME
    """The Kafka timestamp of the last event."""
    pace_origin: tuple[int, int] | None = None
    """The event time and the Kafka time since which the watermark has kept pace."""
    is_live: bool = False


class QuorumState(msgspec.Struct):
    """By entity name. All but `active` is of the current round."""

    active: dict[str, tuple[int, int]] = {}
    """The round of the last report, and the last reported step that was not late."""
    ahead_steps: dict[str, int] = {}
    """The last reported step after the watermark."""
    late_steps: dict[str, int] = {}
    """The last reported step before the watermark."""
    streaks: dict[str, Streak] = {}


class Move(NamedTuple):
    previous_step: int
    first_unconfirmed_step: int | None = None
    """From this step on, the move rests on a minority whose clocks no Kafka timestamp confirms."""
    gap: Gap | None = None
    """The gap that the watermark moved back into."""


class Watermark:
    """After an advance, call `record_closed_steps` before recording a late event."""

    def __init__(self, config: WatermarkConfig, state: WatermarkState, quorum: QuorumState) -> None:
        self.config, self.state, self.quorum = config, state, quorum
        self.is_quorum_rewritten = False
        """Set when the state of entities changes without their events or the end of a round."""
        self._expire_entities()
        self._skipped_steps = {name: step for name, step in quorum.late_steps.items() if self.find_gap(step)}
        """The entries of `late_steps` that lie in a gap."""

    @property
    def first_open_step(self) -> int:
        """The watermark, or `NO_STEP` while every step is open."""
        return self.state.step if self.state.round else NO_STEP

    def get_reported_steps(self) -> list[int]:
        """Return the last step of each active entity, in increasing order."""
        return sorted([step for _, step in self.quorum.active.values()])

    def get_majority_step(self) -> int:
        """Return the last step that most active entities have reached."""
        return median_low(self.get_reported_steps() or [NO_STEP])

    def find_streak_step(self) -> int | None:
        """Return the step that a flush may follow a minority to: where its streaks end, if they are long.

        They need only `CONFIRMATION_STEPS` steps, but must not lead past the Kafka timestamp.
        """
        streaks, ahead_steps = self.quorum.streaks, self.quorum.ahead_steps
        steps = [
            ahead_steps[name]
            for name in streaks.keys() & ahead_steps.keys()
            if streaks[name].step_count >= CONFIRMATION_STEPS
        ]
        return min(steps) if steps and not self._leads_into_future(min(steps)) else None

    def accepts_future_step(self, step: int) -> bool:
        """Return whether a future-dated event counts, as every event of an accelerated stream must."""
        return not self.state.is_live or step <= self.state.step + 1

    def find_gap(self, step: int) -> Gap | None:
        """Return the gap that holds `step`, if the watermark can move back there."""
        state = self.state
        for gap in (*state.gaps, Gap(state.closed_step + 1, state.step)):
            if gap.start <= step < gap.end and gap.end - gap.start >= self.config.min_gap_steps:
                return gap
        return None

    def record_events(
        self, names: Sequence[str], step: int, timestamps: Sequence[int]
    ) -> tuple[int, Move | None]:
        """Record a prefix of the events of `names` at `step`. Return its length and its move, if any."""
        state, quorum = self.state, self.quorum
        if not state.round and (step < state.step or state.step == NO_STEP):
            state.step = step
        if step < state.step:
            state.timestamp = timestamps[0]
            return 1, self._record_late_event(names[0], step)
        if step == state.step:
            event_count, is_vote = len(names), False
        elif not state.round:
            # Until an entity's second step, the others have had no chance to become active.
            event_count, is_vote = 1, quorum.active.get(names[0], (0, step))[1] != step
        else:
            missing_count = len(quorum.active) // 2 + 1 - len(quorum.ahead_steps)
            previous_steps = map(quorum.ahead_steps.get, names[: max(missing_count, 1)], repeat(step))
            event_count, is_vote = len(list(takewhile(step.__eq__, previous_steps))) or 1, True
        names, state.timestamp = names[:event_count], timestamps[event_count - 1]
        quorum.active.update(dict.fromkeys(names, (state.round, step)))
        return event_count, self._record_votes(names, step) if is_vote else None

    def _record_votes(self, names: Sequence[str], step: int) -> Move | None:
        """Only a single one of `names` can have voted for another step before."""
        quorum, streak = self.quorum, None
        is_new_step = quorum.ahead_steps.get(names[0], step) != step
        quorum.ahead_steps.update(dict.fromkeys(names, step))
        if is_new_step and (streak := self._extend_streak(names[0], step)):
            self._deactivate_silent_entities(quorum.ahead_steps)
        if 2 * len(quorum.ahead_steps) <= len(quorum.active):
            return None
        # Never past this event's step: its sender may be at the start of an upload.
        if step > (min_step := min(quorum.ahead_steps.values())):
            step = max(min_step, min(step, self.get_majority_step()))
        move = self.advance_step(step)
        if streak and streak.paced_count < CONFIRMATION_STEPS:
            return Move(move.previous_step, move.previous_step + 1)
        return move

    def _record_late_event(self, name: str, step: int) -> Move | None:
        state, quorum = self.state, self.quorum
        quorum.active[name] = state.round, quorum.active.get(name, (0, NO_STEP))[1]
        if state.is_live and not self._is_in_future(state.step):
            return None  # The event's own timestamp confirms the watermark: it is a late upload.
        is_new_step, quorum.late_steps[name] = quorum.late_steps.get(name, step) != step, step
        is_streak_long = is_new_step and self._extend_streak(name, step)
        self._skipped_steps.pop(name, None)
        if not self.find_gap(step):
            return None
        self._skipped_steps[name] = step
        if is_streak_long:
            self._deactivate_silent_entities(self._skipped_steps)
        return self._move_back() if 2 * len(self._skipped_steps) > len(quorum.active) else None

    def _is_in_future(self, step: int) -> bool:
        """Return whether the step before `step` starts after the Kafka timestamp of the last event."""
        return self.config.get_start_ms(step - 1) > self.state.timestamp + MAX_CLOCK_SKEW_MS

    def _leads_into_future(self, step: int) -> bool:
        return self._is_in_future(step) and not self._is_in_future(self.state.step)

    def _extend_streak(self, name: str, step: int) -> Streak | None:
        """Add `step` to the streak of `name`, and return the streak if it is long."""
        config, timestamp = self.config, self.state.timestamp
        streak, pace_ms = self.quorum.streaks.get(name), min(config.step_ms // 2, MAX_PACE_MS)
        if streak is None:
            streak = Streak(2, 2, timestamp)
        elif timestamp - streak.timestamp >= pace_ms and not self._leads_into_future(step):
            streak = Streak(streak.step_count + 1, streak.paced_count + 1, timestamp)
        else:
            streak = Streak(streak.step_count + 1, streak.paced_count, streak.timestamp)
        self.quorum.streaks[name] = streak
        is_long = streak.step_count >= config.max_streak_steps or streak.paced_count >= CONFIRMATION_STEPS
        return streak if is_long else None

    def _deactivate_silent_entities(self, voters: Iterable[str]) -> None:
        """Keep `voters` and the entities with a streak. The others are silent, or their clocks stopped."""
        self.delete_entities(self.quorum.active.keys() - voters - self.quorum.streaks.keys())
        self.quorum.streaks, self.is_quorum_rewritten = {}, True

    def delete_entities(self, names: Iterable[str]) -> None:
        """Remove `names` from the quorum."""
        for name in names:
            for values_by_name in (*msgspec.structs.astuple(self.quorum), self._skipped_steps):
                values_by_name.pop(name, None)

    def advance_step(self, step: int) -> Move:
        """Close the steps before `step`. Call it for a flush: `record_events` does so for a majority."""
        move = Move(self.state.step)
        self._start_round(step)
        return move

    def _move_back(self) -> Move:
        state, active = self.state, self.quorum.active
        step = median_low(self._skipped_steps.values())
        move = Move(state.step, gap=self.find_gap(step))
        assert move.gap
        state.gaps, state.closed_step = [g for g in state.gaps if g.end <= move.gap.start], move.gap.start - 1
        self.quorum.active = {
            name: (last_round, self._skipped_steps.get(name, NO_STEP))
            for name, (last_round, _) in active.items()
        }
        self.is_quorum_rewritten = True
        self._start_round(max(move.gap.start, step - self.config.max_streak_steps))
        return move

    def _start_round(self, step: int) -> None:
        self.state.step, self.state.round = step, self.state.round + 1
        self.quorum, self._skipped_steps = QuorumState(self.quorum.active), {}
        self._expire_entities()
        self._update_pace()

    def _expire_entities(self) -> None:
        active, min_round = self.quorum.active, self.state.round - ACTIVE_ROUNDS
        if active and min(active.values())[0] < min_round:
            self.quorum.active = {name: report for name, report in active.items() if report[0] >= min_round}

    def _update_pace(self) -> None:
        state = self.state
        if state.timestamp == ABSENT_TIME or self._is_in_future(state.step):
            state.pace_origin, state.is_live = None, False
            return
        time_ms = self.config.get_start_ms(state.step)
        origin_ms, origin_timestamp = state.pace_origin or (time_ms, state.timestamp)
        if state.timestamp - origin_timestamp < MIN_LIVE_PACE * (time_ms - origin_ms):
            origin_ms, origin_timestamp = time_ms, state.timestamp
        state.pace_origin = origin_ms, origin_timestamp
        state.is_live = time_ms - origin_ms >= MIN_LIVE_STEPS * self.config.step_ms

    def record_closed_steps(self, steps: Iterable[int]) -> None:
        """Record the increasing `steps` with events that have just closed, and the gaps between them."""
        state = self.state
        for step in steps:
            state.closed_count += 1
            state.gaps = [gap for gap in state.gaps if gap.expiry_count > state.closed_count]
            if (length := step - state.closed_step - 1) >= self.config.min_gap_steps:
                if len(state.gaps) >= MAX_GAP_COUNT:
                    state.gaps.remove(min(state.gaps, key=lambda gap: gap.end - gap.start))
                state.gaps.append(Gap(state.closed_step + 1, step, state.closed_count + length))
            state.closed_step = step
