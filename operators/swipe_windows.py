"""Counts a stream of swipes, which may repeat and be out of order, into station flows."""

from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.counting import CounterState, SwipeCounter
from cityahead.operators.durations import format_duration
from cityahead.operators.events import ABSENT_TIME, DAY_MS, Array, EventBatch
from cityahead.operators.interfaces import RejectedRecord
from cityahead.operators.median_watermark import MedianWatermark
from cityahead.operators.messages import Cause, DeadLetter, format_rfc3339
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.entities import MAX_ENTITIES
from cityahead.operators.timeseries.observations import (
    ENTITY,
    SOURCE,
    TIME,
    VALUES,
    ObservationBuffer,
    hash_names,
)

MAX_LEAD_MS = DAY_MS
MIN_RETENTION_MS, MAX_RETENTION_MS = DAY_MS, 7 * DAY_MS
MAX_RETAINED_SWIPES = 1_000_000
"""More shorten the retention of closed steps, down to `MIN_RETENTION_MS`."""
IS_EXIT = VALUES
CHANNELS = ("entries", "exits")
FLOW_SCHEMA = pa.schema({"station": pa.string(), "time": pa.int64(), **dict.fromkeys(CHANNELS, pa.float64())})
"""Counts as the flow job reads them."""


class StreamState(msgspec.Struct):
    step_ms: int
    timezone: str
    stations: list[str] = []
    watermark: MedianWatermark = msgspec.field(default_factory=MedianWatermark)
    newest_time_ms: int = 0
    """Of the swipe that arrived last."""
    first_retained_step: int = 0
    corrections: set[tuple[int, int]] = set()
    """The steps and station indices that have had a late swipe since they were published."""
    counter: CounterState = msgspec.field(default_factory=CounterState)


@dataclass
class CountOutput:
    flows: list[pa.Table] = field(default_factory=list)
    rejected: list[RejectedRecord] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    late: int = 0
    repeats: int = 0


class SwipeWindows:
    """Buffers swipes by step, without their cards. Corrections are published when the next step closes."""

    def __init__(self, step_ms: int, timezone: str, state: StateManager) -> None:
        self._store, self._is_logged = state.open_store("counts"), state.is_logged
        stored = self._store.values.get("stream")
        self._state = (
            msgspec.msgpack.decode(stored, type=StreamState) if stored else StreamState(step_ms, timezone)
        )
        if (self._state.step_ms, self._state.timezone) != (step_ms, timezone):
            raise CityaheadError(
                f"the stored counts have step={format_duration(self._state.step_ms)} and "
                f"timezone={self._state.timezone}: set those, or run `cityahead reset counts`"
            )
        self._counter = SwipeCounter(step_ms, timezone, self._state.counter)
        self._swipes = ObservationBuffer(state, "swipes", ["is_exit"])
        self._station_indices = {name: index for index, name in enumerate(self._state.stations)}

    def process_batch(self, events: EventBatch) -> CountOutput:
        """Buffer `events`, and return the flows of the steps that they close."""
        state, output = self._state, CountOutput()
        steps, rows = self._counter.steps.get_indices(events["time"]), self._build_rows(events)
        start = 0
        for end, watermark in state.watermark.observe_steps(steps):
            self._buffer_rows(steps[start:end], rows[start:end], events.take(slice(start, end)), output)
            self._close_steps(watermark, output)
            self._discard_leading_steps(max(watermark, int(steps[end - 1])), output)
            start = end
        self._buffer_rows(steps[start:], rows[start:], events.take(slice(start, None)), output)
        state.newest_time_ms = int(events["time"][-1]) if len(events) else state.newest_time_ms
        self._store_state()
        return output

    def get_idle_timeout_ms(self) -> int | None:
        """Return the time from the newest swipe to the end of the oldest open step, as `WindowOperator`."""
        if (step := self._find_flushed_step()) is None:
            return 1 if self._state.corrections else None
        remaining_ms = self._counter.steps.get_start_times(np.array(step + 1)) - self._state.newest_time_ms
        return int(np.clip(remaining_ms, 1, self._state.step_ms))

    def flush_windows(self, is_end: bool = False) -> CountOutput:
        """Publish the corrections, and close the oldest open step, or all if the input `is_end`."""
        output = CountOutput()
        step = max(self._swipes.steps, default=None) if is_end else self._find_flushed_step()
        self._close_steps(-1 if step is None else step + 1, output)
        self._store_state()
        return output

    def _store_state(self) -> None:
        if self._is_logged:
            self._store.put("stream", msgspec.msgpack.encode(self._state))

    @property
    def _last_closed_step(self) -> int:
        return self._state.counter.previous_step or -1

    def _find_flushed_step(self) -> int | None:
        """Return the oldest open step, unless it is so far ahead that its clock may be wrong."""
        step = min((step for step in self._swipes.steps if step > self._last_closed_step), default=None)
        watermark = self._state.watermark.step
        is_leading = step is not None and 0 <= watermark < step - MAX_LEAD_MS // self._state.step_ms
        return None if is_leading else step

    def _build_rows(self, events: EventBatch) -> Array:
        """A station past `MAX_ENTITIES` gets the index -1. The source is a digest of time and card."""
        stations, indices = events["station"].tolist(), self._station_indices
        for name in dict.fromkeys(stations):
            if name not in indices and len(indices) < MAX_ENTITIES:
                indices[name] = len(indices)
                self._state.stations.append(name)
        rows = np.empty((len(events), IS_EXIT + 1))
        rows[:, ENTITY] = [indices.get(name, -1) for name in stations]
        rows[:, TIME], rows[:, IS_EXIT] = events["time"], events["action"] == "exit"
        rows[:, SOURCE] = hash_names(list(map("{}:{}".format, events["time"].tolist(), events["card"])))
        return rows

    def _buffer_rows(self, steps: Array, rows: Array, events: EventBatch, output: CountOutput) -> None:
        # Kafka timestamps do not judge a stream that is itself ahead of them, as a simulation is.
        closed_ms, ingestion_ms = (
            self._counter.steps.get_start_times(np.array(self._last_closed_step)),
            events.ingestion_time,
        )
        has_timestamp = (ingestion_ms != ABSENT_TIME) & (self._last_closed_step >= 0)
        is_future_dated = (closed_ms < ingestion_ms + MAX_LEAD_MS) & (
            events["time"] > np.maximum(ingestion_ms, closed_ms) + MAX_LEAD_MS
        )
        checks: list[tuple[Array, Cause, str]] = [
            (rows[:, ENTITY] < 0, "limit", f"there are over {MAX_ENTITIES} stations"),
            (steps < self._state.first_retained_step, "limit", "the swipe's step is no longer retained"),
            (
                has_timestamp & is_future_dated,
                "time_jump",
                "`time` is over a day after its Kafka timestamp",
            ),
        ]
        for mask, cause, detail in checks:
            output.rejected += [
                RejectedRecord(record, cause, detail) for record in events.record[mask].tolist()
            ]
        is_accepted = ~np.any([mask for mask, _, _ in checks], 0)
        steps, rows = steps[is_accepted], rows[is_accepted]
        self._swipes.append_rows(steps, rows)
        is_late = steps <= self._last_closed_step
        late_stations = rows[is_late, ENTITY].astype(np.int64)
        self._state.corrections.update(zip(steps[is_late].tolist(), late_stations.tolist(), strict=True))
        output.late += len(late_stations)

    def _close_steps(self, end_step: int, output: CountOutput) -> None:
        """Publish the corrections, and then the open steps before `end_step`."""
        if self._state.corrections:
            output.flows.append(self._build_corrections())
        steps = [step for step in self._swipes.get_steps_before(end_step) if step > self._last_closed_step]
        if steps:
            rows, _ = self._swipes.gather_rows(steps)
            distinct_rows = _drop_repeats(rows)
            output.repeats += len(rows) - len(distinct_rows)
            swipes = {
                "time": distinct_rows[:, TIME].astype(np.int64),
                "station": self._get_station_names(distinct_rows[:, ENTITY]),
                "action": pa.array(["enter", "exit"]).take(distinct_rows[:, IS_EXIT].astype(np.int64)),
            }
            output.flows += self._counter.count_steps(pa.table(swipes))
            self._evict_steps()

    def _build_corrections(self) -> pa.Table:
        (steps, stations), self._state.corrections = np.array(sorted(self._state.corrections)).T, set()
        counts = np.empty((len(steps), 2), np.int64)
        for step in np.unique(steps).tolist():
            rows, step_stations = self._swipes.gather_rows([step])[0], stations[steps == step]
            rows = _drop_repeats(rows[np.isin(rows[:, ENTITY], step_stations)])
            bins = 2 * step_stations.searchsorted(rows[:, ENTITY]) + rows[:, IS_EXIT].astype(np.int64)
            counts[steps == step] = np.bincount(bins, minlength=2 * len(step_stations)).reshape(-1, 2)
        times = self._counter.steps.get_start_times(steps)
        columns = self._get_station_names(stations), times, counts[:, 0], counts[:, 1]
        return pa.table(list(columns), ["station", "time", *CHANNELS])

    def _get_station_names(self, indices: Array) -> pa.Array:
        return pa.array(self._state.stations, pa.string()).take(indices.astype(np.int64))

    def _evict_steps(self) -> None:
        state, swipes = self._state, self._swipes
        swipe_count = sum(len(rows) for blocks in swipes.steps.values() for rows in blocks)
        retention_ms = MAX_RETENTION_MS if swipe_count <= MAX_RETAINED_SWIPES else MIN_RETENTION_MS
        first_step = self._last_closed_step - retention_ms // state.step_ms
        state.first_retained_step = max(state.first_retained_step, first_step)
        swipes.delete_steps(swipes.get_steps_before(first_step))

    def _discard_leading_steps(self, current_step: int, output: CountOutput) -> None:
        last_step = max(current_step, self._last_closed_step) + MAX_LEAD_MS // self._state.step_ms
        for step in sorted(step for step in self._swipes.steps if step > last_step):
            [time] = format_rfc3339(self._counter.steps.get_start_times(np.array([step])))
            source: dict[str, str | int] = {"time": time, "count": len(self._swipes.gather_rows([step])[0])}
            detail = f"swipes dated over {format_duration(MAX_LEAD_MS)} after later ones were not counted"
            output.dead_letters.append(DeadLetter("time_jump", detail, source))
            self._swipes.delete_steps([step])


def _drop_repeats(rows: Array) -> Array:
    """Return the distinct `rows`, in order of time."""
    rows = rows[np.lexsort(rows.T[[IS_EXIT, ENTITY, SOURCE, TIME]])]
    return rows.compress(np.append(True, (rows[1:] != rows[:-1]).any(1)), 0)
