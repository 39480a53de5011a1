"""Pairs each card's taps into trips."""

from collections.abc import Iterator

import numpy as np

from cityahead.operators.destination.batches import TapIn, TapInBatch, TapOutBatch
from cityahead.operators.destination.card_store import (
    MAX_TRIP_DURATION_MS,
    MAX_TRIPS,
    TAP_DTYPE,
    TRIP_DTYPE,
    CardStore,
)
from cityahead.operators.destination.chunk import CardOutput, Chunk
from cityahead.operators.destination.expiry import EXPIRY_MS, ExpiryClock
from cityahead.operators.destination.late_taps import Tap, TapOut, insert_late_tap
from cityahead.operators.destination.station_eviction import evict_rare_stations
from cityahead.operators.destination.stations import StationVocabulary
from cityahead.operators.destination.suspension import resume_rows, switch_row
from cityahead.operators.events import ABSENT_TIME, DAY_MS, SECOND_MS, Array, EventBatch
from cityahead.operators.interfaces import Options, RejectedRecord, WindowOperator
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.ring_buffer import append_items
from cityahead.operators.state.store import StateManager

MAX_TIME_JUMP_MS = 5 * 365 * DAY_MS
MAX_STATIONS = 60_000
EVICTED_STATION_FRACTION = 0.25
MAX_CHUNK_CELLS = 2_000_000
"""Bounds events times stations, since each sample gets a probability for every station."""


class CardWindows(WindowOperator[TapInBatch, TapOutBatch]):
    """Yields a sample for each entry, and a label when the entry is paired or never will be."""

    def __init__(self, _metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        self._prediction_start_ms = options.prediction_start_ms
        self._cards, self._suspended = CardStore(state), CardStore(state, "suspended")
        self._expiry_clock = ExpiryClock(state.open_store("sweep"))
        self._stations = StationVocabulary(state.open_store("stations"))

    def process_batch(self, events: EventBatch) -> Iterator[CardOutput]:
        start, stations = 0, self._stations
        while start < len(events):
            if len(stations) >= MAX_STATIONS:
                count = len(stations) - int(MAX_STATIONS * (1 - EVICTED_STATION_FRACTION))
                evict_rare_stations(stations, [self._cards, self._suspended], count)
            # A chunk ends where expiry or eviction may be due, so neither depends on the batch boundaries.
            size = min(
                self._expiry_clock.remaining_event_count,
                MAX_STATIONS - len(stations),
                MAX_CHUNK_CELLS // len(stations.names),
            )
            chunk_events = events.take(slice(start, start + size))
            start += size
            yield from self._process_chunk(chunk_events)
            if (min_time := self._expiry_clock.observe_times(chunk_events["time"])) is not None:
                self._suspended.delete_slots(self._suspended.find_idle_slots(min_time))
                yield from self._delete_rows(self._cards.find_idle_slots(min_time))

    def delete_entity(self, key: str) -> Iterator[CardOutput]:
        if key in self._suspended:
            self._suspended.delete_slots(self._suspended.find_slots([key]))
        if key in self._cards:
            yield from self._delete_rows(self._cards.find_slots([key]))

    def _delete_rows(self, slots: Array) -> Iterator[CardOutput]:
        """Delete the rows at `slots`, and cancel their pending predictions. Suspended rows replace them."""
        if len(slots):
            zeros, keys = np.zeros(len(slots), np.uint16), self._cards.keys[slots]
            histories = np.broadcast_to(np.zeros(MAX_TRIPS, TRIP_DTYPE), (len(slots), MAX_TRIPS))
            times = self._cards.get_last_taps()["time"][slots]
            entries = TapInBatch(keys, times, zeros, histories, self._stations.names)
            self._cards.delete_slots(slots)
            resume_rows(self._cards, self._suspended, keys.tolist())
            yield CardOutput(labels=TapOutBatch(entries, times, zeros))

    def _process_chunk(self, events: EventBatch) -> Iterator[CardOutput]:
        taps = np.empty(len(events), TAP_DTYPE)
        taps["time"], taps["is_entry"] = events["time"], events["action"] == "enter"
        taps["station"] = self._stations.encode_names(events["station"].tolist())
        chunk = Chunk(events, taps, self._cards.find_or_insert_keys(events["card"].tolist()))
        rows = chunk.slots.argsort(kind="stable")
        while len(rows):
            rows = self._process_pass(chunk, rows)
        return chunk.build_outputs()

    def _process_pass(self, chunk: Chunk, rows: Array) -> Array:
        """Apply each card's taps up to its first irregular one: late, a repeat, or after a long gap.

        `rows` are the events to apply, grouped by card. Return those that remain for another pass.
        """
        slots, taps = chunk.slots[rows], chunk.taps.take(rows)
        is_first = np.ones(len(rows), bool)
        is_first[1:] = slots[1:] != slots[:-1]
        previous = taps.take(np.arange(-1, len(rows) - 1))
        previous[is_first] = self._cards.get_last_taps()[slots[is_first]]
        gaps = taps["time"] - previous["time"]
        is_irregular = (previous["station"] > 0) & ((gaps <= 0) | (gaps > EXPIRY_MS))
        if not is_irregular.any():
            self._append_taps(chunk, rows, previous, is_first)
            return rows[:0]
        earlier_counts = is_irregular.cumsum() - is_irregular
        is_deferred = earlier_counts > earlier_counts[is_first][is_first.cumsum() - 1]
        if (is_regular := ~is_deferred & ~is_irregular).any():
            self._append_taps(chunk, rows[is_regular], previous[is_regular], is_first[is_regular])
        is_irregular &= ~is_deferred
        switched_rows = self._apply_irregular_taps(chunk, np.sort(rows[is_irregular]))
        remaining_rows: Array = rows[is_deferred | np.isin(rows, switched_rows)]
        return remaining_rows

    def _append_taps(self, chunk: Chunk, rows: Array, previous: Array, is_first: Array) -> None:
        """Append the in-order events `rows`, grouped by card. `previous` holds the tap before each."""
        taps, slots, owners = chunk.taps.take(rows), chunk.slots[rows[is_first]], is_first.cumsum() - 1
        gaps = taps["time"] - previous["time"]
        ends_trip = previous["is_entry"] & ~taps["is_entry"] & (gaps <= MAX_TRIP_DURATION_MS)
        trips = np.empty(len(rows), TRIP_DTYPE)
        trips["second"], trips["origin"] = previous["time"] // SECOND_MS, previous["station"]
        trips["destination"] = destinations = taps["station"] * ends_trip
        append_items(self._cards.rows["taps"], slots, taps, owners)
        get_histories = append_items(self._cards.rows["trips"], slots, trips[ends_trip], owners[ends_trip])
        self._cards.is_dirty[slots] = True
        earlier_trip_counts, event_order = ends_trip.cumsum() - ends_trip, rows.argsort()

        def build_entries(entry_taps: Array, indices: Array) -> TapInBatch:
            return TapInBatch(
                chunk.events["card"][rows[indices]],
                entry_taps["time"][indices],
                entry_taps["station"][indices],
                get_histories(owners[indices], earlier_trip_counts[indices]),
                self._stations.names,
            )

        is_sample = taps["is_entry"] & (taps["time"] >= self._prediction_start_ms)
        if len(indices := event_order[is_sample[event_order]]):
            chunk.samples.append(build_entries(taps, indices))
            chunk.sample_rows.append(rows[indices])
        if len(indices := event_order[previous["is_entry"][event_order]]):
            entries = build_entries(previous, indices)
            chunk.labels.append(TapOutBatch(entries, taps["time"][indices], destinations[indices]))
            chunk.label_rows.append(rows[indices])

    def _apply_irregular_taps(self, chunk: Chunk, rows: Array) -> list[int]:
        """Apply the increasing events `rows` one at a time. Return those to apply to a switched row."""
        samples: dict[int, TapIn] = {}
        labels: list[tuple[int, TapOut]] = []
        switched_rows, ingestion_times = [], chunk.events.ingestion_time
        for row, slot in zip(rows.tolist(), chunk.slots[rows].tolist(), strict=True):
            card, tap = chunk.events["card"][row], Tap(*chunk.taps[row].item())
            last_time, ingestion_time = self._cards.get_last_taps()["time"].item(slot), ingestion_times[row]
            may_switch = abs(tap.time - last_time) > EXPIRY_MS or card in self._suspended
            if ingestion_time != ABSENT_TIME and tap.time - max(last_time, ingestion_time) > MAX_TIME_JUMP_MS:
                detail = "`time` is over five years after this card's last tap and the record's timestamp"
                chunk.rejected.append(RejectedRecord(int(chunk.events.record[row]), "time_jump", detail))
            elif may_switch and switch_row(self._cards, self._suspended, slot, tap.time):
                labels.append((row, TapOut(TapIn(card, last_time))))
                switched_rows.append(row)
            elif inserted := insert_late_tap(self._cards.rows[slot : slot + 1], card, tap):
                self._cards.is_dirty[slot] = True
                chunk.late_count += tap.time < last_time
                labels += [(row, label) for label in inserted[1]]
                if tap.is_entry and tap.time >= self._prediction_start_ms:
                    samples[row] = inserted[0]
            else:
                chunk.repeat_count += 1
        if samples:
            chunk.samples.append(TapInBatch.from_rows(list(samples.values()), self._stations.names))
            chunk.sample_rows.append(np.array(list(samples)))
        if labels:
            label_rows, tap_outs = zip(*labels, strict=True)
            entries, times, destinations = zip(*tap_outs, strict=True)
            batch = TapInBatch.from_rows(entries, self._stations.names)
            chunk.labels.append(TapOutBatch(batch, np.array(times), np.array(destinations, np.uint16)))
            chunk.label_rows.append(np.array(label_rows))
        return switched_rows
