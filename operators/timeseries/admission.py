"""Applies the limits and the expiry of entities, and passes the accepted events to the watermark."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import repeat, takewhile

import numpy as np

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import RejectedRecord
from cityahead.operators.messages import Cause
from cityahead.operators.timeseries.entities import MAX_ENTITIES, EntityIndex
from cityahead.operators.timeseries.settings import Timeline
from cityahead.operators.watermark import (
    FUTURE_DATED_DETAIL,
    NO_STEP,
    Move,
    QuorumState,
    Watermark,
    WatermarkConfig,
    WatermarkState,
    find_future_dated_events,
)

MAX_STREAK_STEPS = 1024
MAX_EVENTS_PER_WATERMARK = 20_000
"""Of one entity, for each step of its streak."""
MAX_NEAR_STEPS = 256
"""A step that is further past the watermark is a future step."""
MAX_FUTURE_STEPS = 2 * MAX_STREAK_STEPS
"""Of one entity."""
MAX_JUMP_DAYS = 5 * 365
EXPIRY_DAYS = 60
MAX_RUN_EVENTS = 512
"""The events of one step are admitted together, up to this many."""
Rejection = tuple[Cause, str]


@dataclass
class Segment:
    """Consecutive rows of a batch, none of which is late for a step that another of them closed."""

    first_open_step: int
    """The watermark before these rows, or `NO_STEP` if no step was closed."""
    start: int = 0
    end: int = 0
    rejected: list[RejectedRecord] = field(default_factory=list)
    """`record` is the row in the batch."""
    late_count: int = 0
    move: Move | None = None
    """A move back, or an unconfirmed advance, by the last row."""
    expired_names: list[str] = field(default_factory=list)
    """The entities that are deleted after these rows."""


class AdmissionController:
    """`WatermarkStore` persists the public attributes."""

    def __init__(self, timeline: Timeline) -> None:
        self._steps_per_day = timeline.steps_per_day
        config = WatermarkConfig(
            timeline.step_ms,
            lambda step: int(timeline.get_start_times(step)),
            MAX_STREAK_STEPS,
        )
        self.watermark, self.index = Watermark(config, WatermarkState(), QuorumState()), EntityIndex({})
        self.context_length = self.history_length = 0
        self.elapsed_steps = 0
        """The job's age: the sum of all advances, each counted as at most one day."""
        self.event_counts = Counter[str]()
        """In the current round."""
        self.future_steps: dict[str, tuple[int, int]] = {}
        """An entity's last future step, and how many it has sent since the watermark passed the last one."""
        self.dirty_names: set[str] = set()
        """The entities that were changed or deleted since the previous drain."""
        self._last_futile_eviction = (NO_STEP, NO_STEP)

    @property
    def first_open_step(self) -> int:
        """The watermark, or `NO_STEP` if no step is closed."""
        return self.watermark.first_open_step

    def admit_events(
        self, events: EventBatch, names: list[str], steps: Array, is_archived: Callable[[int], bool]
    ) -> Iterator[Segment]:
        """Yield `events` in segments. While one is yielded, the watermark is that after its last row.

        `names` and `steps` are those of `events`. `is_archived` returns whether the history already has a
        value for the entity, step and channel of a row.
        """
        timestamps, is_future_dated = events.ingestion_time.tolist(), find_future_dated_events(events)
        is_run_start = np.arange(len(events)) % MAX_RUN_EVENTS == 0
        is_run_start[1:] |= (steps[1:] != steps[:-1]) | (is_future_dated[1:] != is_future_dated[:-1])
        starts, segment = np.flatnonzero(is_run_start), Segment(self.first_open_step)
        run_ends = np.append(starts, len(events))[1:]
        for run_end, step, is_future in np.stack(
            [run_ends, steps[starts], is_future_dated[starts]], 1
        ).tolist():
            while (row := segment.end) < run_end:
                if is_future and not self.watermark.accepts_future_step(step):
                    segment.rejected.append(RejectedRecord(row, "time_jump", FUTURE_DATED_DETAIL))
                    segment.end += 1
                elif count := self._count_regular_events(names[row:run_end], step):
                    self._record_events(
                        names[row : row + count], step, timestamps[row : row + count], segment
                    )
                else:
                    is_late = max(step, segment.first_open_step) < self.first_open_step
                    segment.expired_names = self._find_evictable_entities(names[row], step)
                    if is_late or segment.expired_names:
                        segment = yield from self._end_segment(segment)
                    if rejection := self._admit_irregular_event(
                        names[row], step, timestamps[row], is_archived, segment
                    ):
                        segment.rejected.append(RejectedRecord(row, *rejection))
                    segment.end = row + 1
                if segment.move or segment.expired_names:
                    segment = yield from self._end_segment(segment)
        yield from self._end_segment(segment)

    def advance_watermark(self, step: int, is_unconfirmed: bool) -> Iterator[Segment]:
        """Close the steps before `step` without an event, and yield a segment without rows."""
        segment = Segment(self.first_open_step)
        previous_step = self.watermark.advance_step(step).previous_step
        self._apply_move(Move(previous_step, previous_step if is_unconfirmed else None), segment)
        yield from self._end_segment(segment)

    def _end_segment(self, segment: Segment) -> Generator[Segment, None, Segment]:
        """Yield `segment`, delete the entities that expire with it, and return the next segment."""
        yield segment
        self.watermark.delete_entities(segment.expired_names)
        self.dirty_names.update(segment.expired_names)
        for name in segment.expired_names:
            self.index.delete_entity(name)
            self.event_counts.pop(name, None)
            self.future_steps.pop(name, None)
        return Segment(self.first_open_step, segment.end, segment.end)

    def _count_regular_events(self, names: list[str], step: int) -> int:
        """Return how many leading `names` are known entities on time at `step`, and within the limits."""
        if not 0 <= step - self.watermark.state.step <= MAX_NEAR_STEPS:
            return 0
        names = list(takewhile(self.index.indices.__contains__, names))
        max_event_count = max(map(self.event_counts.get, names, repeat(0)), default=0)
        return max(0, min(len(names), MAX_EVENTS_PER_WATERMARK - max_event_count))

    def _record_events(self, names: list[str], step: int, timestamps: list[int], segment: Segment) -> None:
        """Pass a prefix of the events of `names` to the watermark, and add it to `segment`."""
        event_count, move = self.watermark.record_events(names, step, timestamps)
        names, segment.end = names[:event_count], segment.end + event_count
        self.index.last_seen.update(dict.fromkeys(names, self.elapsed_steps))
        self.event_counts.update(names)
        self.dirty_names.update(names)
        if move:
            self._apply_move(move, segment)

    def _admit_irregular_event(
        self, name: str, step: int, timestamp: int, is_archived: Callable[[int], bool], segment: Segment
    ) -> Rejection | None:
        """Record an event that is late, far ahead, of a new entity or over a limit.

        One that is rejected for its time still counts for the quorum, since the watermark may be wrong.
        """
        row, streak = segment.end, self.watermark.quorum.streaks.get(name)
        if name not in self.index.indices:
            if len(self.index.indices) >= MAX_ENTITIES:
                return "limit", f"the job already has {MAX_ENTITIES} stations or sensors"
            self.index.add_entity(name, self.elapsed_steps)
        if self.event_counts[name] >= MAX_EVENTS_PER_WATERMARK * (streak.step_count if streak else 1):
            return "limit", f"over {MAX_EVENTS_PER_WATERMARK} events without a watermark advance"
        self._record_events([name], step, [timestamp], segment)
        if step >= self.watermark.state.step:
            return self._check_future_step(name, step)
        segment.late_count += 1
        late_steps, gap = self.watermark.state.step - step, self.watermark.find_gap(step)
        if late_steps > self.history_length and not (gap and gap.start):
            return "time_jump", f"`time` is before the history of {self.history_length} steps"
        if late_steps >= self.context_length and is_archived(row):
            return "time_jump", f"`time` is before the window of {self.context_length} steps, and has a value"
        return None

    def _check_future_step(self, name: str, step: int) -> Rejection | None:
        lead_steps = step - self.watermark.state.step
        if self._is_outlier(name, step):
            return "time_jump", f"`time` is over {MAX_JUMP_DAYS} days from the watermark"
        last_step, step_count = self.future_steps.get(name, (NO_STEP, 0))
        if lead_steps <= MAX_NEAR_STEPS or step == last_step:
            return None
        step_count = step_count if last_step >= self.watermark.state.step else 0
        if step_count >= MAX_FUTURE_STEPS:
            return "time_jump", f"{MAX_FUTURE_STEPS} steps far past the watermark are already buffered"
        self.future_steps[name] = step, step_count + 1
        return None

    def _is_outlier(self, name: str, step: int) -> bool:
        """A new entity is never one: a sorted file starts with the clocks that say 1970."""
        min_step = step - MAX_JUMP_DAYS * self._steps_per_day
        return (
            self.watermark.state.step < min_step
            and self.index.first_seen[name] < self.elapsed_steps
            and self.watermark.get_majority_step() < min_step
        )

    def _apply_move(self, move: Move, segment: Segment) -> None:
        self.event_counts.clear()
        segment.move = move if move.gap or move.first_unconfirmed_step is not None else None
        steps_per_day, previous_age = self._steps_per_day, self.elapsed_steps
        self.elapsed_steps += max(0, min(self.watermark.state.step - move.previous_step, steps_per_day))
        if self.elapsed_steps // steps_per_day != previous_age // steps_per_day:
            min_age = self.elapsed_steps - max(EXPIRY_DAYS * steps_per_day, self.history_length)
            segment.expired_names = [name for name, age in self.index.last_seen.items() if age < min_age]

    def _find_evictable_entities(self, new_name: str, step: int) -> list[str]:
        """If `new_name` finds no room, return the entities that have been silent longer than they reported.

        Junk names can outnumber the others and hold the watermark back. So the silence of an entity that
        was seen in one round only lasts from its step to `step`.
        """
        index, active, age = self.index, self.watermark.quorum.active, self.elapsed_steps
        if len(index.indices) < MAX_ENTITIES or new_name in index.indices:
            return []
        if self._last_futile_eviction == (self.watermark.state.round, step):
            return []
        names = [
            name
            for name, last_seen in index.last_seen.items()
            if age - last_seen > (lifetime := last_seen - index.first_seen[name]) + 1
            or (not lifetime and name in active and abs(step - active[name][1]) > 1)
        ]
        if not names:
            self._last_futile_eviction = self.watermark.state.round, step
        return names
