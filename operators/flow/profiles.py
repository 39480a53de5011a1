"""Each station's seasonal profile: decayed means by slot of the week, and of workdays or non-working days."""

from collections.abc import Iterator

import numpy as np

from cityahead.operators.calendar import Calendar, weekday
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.metadata import ModelMetadata, PackedArray
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.settings import Timeline
from cityahead.operators.timeseries.windows import MAX_VALUE

MAX_SLOTS_PER_DAY = 288
DAY_TYPE_COUNT = 7 + 2
DECAY_RATES = (0.08, 0.1)
"""The weight of the newest value in a weekly and in a daily mean that has a long history."""
MEAN, WEIGHT = range(2)


class SlotCalendar:
    """Slots follow local time, also on a day of 23 or 25 hours.

    A holiday counts as the last day of the weekend, and a working weekend as the middle of the working week.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self._timeline, self._calendar = Timeline(metadata), Calendar(metadata)
        self._holiday_weekday = (metadata.weekend or [6])[-1]
        self._is_weekend = np.isin(np.arange(7), metadata.weekend)
        workdays = np.flatnonzero(~self._is_weekend)
        self._midweek_day = workdays[len(workdays) // 2]
        self.slots_per_day = min(self._timeline.steps_per_day, MAX_SLOTS_PER_DAY)

    def get_slots(self, steps: Array) -> Array:
        """Return [..., 2]: the weekly and the daily slot of each of `steps`."""
        local = self._calendar.to_local_time(
            self._timeline.get_start_times(steps) + self._timeline.step_ms // 2
        )
        day, is_workday = weekday(local), self._calendar.is_workday(local)
        substitute = np.where(is_workday, self._midweek_day, self._holiday_weekday)
        day = np.where(is_workday == self._is_weekend[day], substitute, day)
        slots: Array = np.stack([day, 7 + is_workday], -1) * self.slots_per_day
        slots += (local % DAY_MS * self.slots_per_day // DAY_MS)[..., None]
        return slots


class ProfileStore:
    """Holds [slots, (mean, weight), entity indices, channels]. A weight grows from 0 towards 1.

    The entry `SLOT:CHANNEL` is one [2, entity indices] array, and `met` marks the registered stations.
    """

    def __init__(self, metadata: ModelMetadata, state: StateManager, channels: list[str]) -> None:
        entries, slots_per_day = state.take_entries("profiles"), SlotCalendar(metadata).slots_per_day
        steps_per_slot = Timeline(metadata).steps_per_day / slots_per_day
        self._rates = (np.array(DECAY_RATES) / steps_per_slot).astype(np.float32)[:, None, None]
        self._is_registered = np.frombuffer(entries.pop("met", b""), bool).copy()
        shape = (DAY_TYPE_COUNT * slots_per_day, 2, len(self._is_registered), len(channels))
        self._values, self._channels = np.zeros(shape, np.float32), channels
        self._stored_keys, self._deleted_keys = set[str](), list[str]()
        for key, value in entries.items():
            slot, _, channel = key.partition(":")
            if channel in channels:
                stored = np.frombuffer(value, np.float32).reshape(2, -1)
                self._values[int(slot), :, : stored.shape[1], channels.index(channel)] = stored
                self._stored_keys.add(key)
            else:
                self._deleted_keys.append(key)
        self._dirty_slots, self._is_registration_dirty = set[int](), False
        state.register_store("profiles", self)

    def __len__(self) -> int:
        return len(self._stored_keys) + bool(len(self._is_registered))

    def extend_channels(self, channels: list[str]) -> None:
        """Add empty profiles. `channels` starts with the current ones."""
        self._values = np.pad(self._values, [(0, 0)] * 3 + [(0, len(channels) - len(self._channels))])
        self._channels = channels

    def register_stations(self, index_count: int, entities: Array) -> Array:
        """Make room for `index_count` entity indices, and return those of `entities` that are new."""
        if index_count > len(self._is_registered):
            added_count = index_count + index_count // 16 - len(self._is_registered)
            self._is_registered = np.pad(self._is_registered, (0, added_count))
            self._values = np.pad(self._values, ((0, 0), (0, 0), (0, added_count), (0, 0)))
            self._is_registration_dirty = True
        new_entities: Array = entities[~self._is_registered[entities]]
        if len(new_entities):
            self._is_registered[new_entities] = self._is_registration_dirty = True
        return new_entities

    def get_registered_stations(self) -> Array:
        """Return the entity indices that have been registered."""
        return np.flatnonzero(self._is_registered)

    def merge_earlier(self, entities: list[int], channels: list[str], earlier: Array) -> None:
        """Add the profiles `earlier` [slots, 2, entities, channels] as if their values had come first."""
        cells = np.s_[:, :, np.array(entities)[:, None], [self._channels.index(name) for name in channels]]
        merged = self._values[cells]
        added_weight = (1 - merged[:, WEIGHT]) * earlier[:, WEIGHT]
        merged[:, WEIGHT] += added_weight
        share = added_weight / np.maximum(merged[:, WEIGHT], np.float32(1e-12))
        merged[:, MEAN] += share * (earlier[:, MEAN] - merged[:, MEAN])
        self._values[cells] = merged
        self._dirty_slots.update(range(len(self._values)))

    def delete_stations(self, entities: list[int]) -> None:
        """Clear the profiles of the indices `entities`."""
        entities = [entity for entity in entities if entity < len(self._is_registered)]
        self._dirty_slots.update(np.flatnonzero(self._values[:, :, entities].any((1, 2, 3))).tolist())
        self._values[:, :, entities], self._is_registered[entities], self._is_registration_dirty = (
            0,
            False,
            True,
        )

    def update_slots(self, slots: list[int], frame: Array) -> Array:
        """Add `frame` [entity indices, channels] to a weekly and a daily slot, and return a copy of both."""
        updated = self._values.take(slots, 0)
        mean, weight = updated[:, MEAN, : len(frame)], updated[:, WEIGHT, : len(frame)]
        rate = self._rates * (frame == frame)
        # Clipping limits the effect of an outlier. The daily mean follows a level shift quickly, and that
        # widens the range for the weekly mean.
        margin = np.array([2 * np.sqrt(mean[0] + 1) + 0.1 * mean[0], mean[1] + 20])
        margin[weight == 0] = MAX_VALUE
        values = np.fmin(np.fmax(frame, np.minimum(*mean) - margin), np.maximum(*mean) + margin)
        weight += rate * (1 - weight)
        mean += rate / (weight + np.float32(1e-12)) * (values - mean)
        self._values[slots[0]], self._values[slots[1]] = updated
        self._dirty_slots.update(slots)
        return updated

    def capture_slots(
        self, slots: Array, entities: Array, update_slots: Array, frames: Array, update_counts: Array
    ) -> tuple[Array, Array]:
        """Copy each sample's `slots` [samples, ...] after the first `update_counts` [samples] updates.

        An update is a row of `update_slots` and of `frames`, as in `update_slots()`. Return the distinct
        copies as [rows, 2, entities, channels], and the row for each of `slots`.
        """
        distinct_slots = np.unique(slots)
        copies = [self._values.take(distinct_slots, 0).take(entities, 2)]
        current_rows, rows = np.zeros(len(self._values), np.int64), np.empty_like(slots)
        current_rows[distinct_slots] = np.arange(len(distinct_slots))
        for sample, update_count in enumerate(update_counts.tolist()):
            for update in range(len(copies) - 1, update_count):
                copies.append(
                    self.update_slots(update_slots[update].tolist(), frames[update]).take(entities, 2)
                )
                current_rows[update_slots[update]] = len(distinct_slots) + 2 * update + np.arange(2)
            rows[sample] = current_rows[slots[sample]]
        return np.concatenate(copies), rows

    def pack_profiles(self, names: list[str], stations: list[str]) -> PackedArray:
        """Return the profiles of `stations` for a model version: float16, with square roots of the means."""
        indices = {name: index for index, name in enumerate(names)}
        values = np.pad(self._values, ((0, 0), (0, 0), (0, 1), (0, 0)))
        values = values[:, :, [indices.get(name, -1) for name in stations]]
        values[:, MEAN] = np.sqrt(values[:, MEAN].clip(0, 4e9))
        return PackedArray.from_array(values.astype(np.float16))

    def drain_changelog(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield the entries that changed since the previous call."""
        yield from ((key, None) for key in self._deleted_keys)
        for slot in self._dirty_slots:
            for index, channel in enumerate(self._channels):
                self._stored_keys.add(key := f"{slot}:{channel}")
                yield key, self._values[slot, ..., index].tobytes()
        if self._is_registration_dirty:
            yield "met", self._is_registered.tobytes()
        self._deleted_keys, self._dirty_slots, self._is_registration_dirty = [], set(), False
