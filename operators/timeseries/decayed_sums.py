"""Sums by channel over recent periods of event time, from which later forecasts are adjusted."""

import msgspec
import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.metadata import PackedArray
from cityahead.operators.state.store import KeyValueStore
from cityahead.operators.timeseries.settings import Timeline

MIN_PERIOD_STEPS = 24


def get_period_length(timeline: Timeline) -> int:
    """Return the number of steps of one period: a day, or `MIN_PERIOD_STEPS` if that is longer."""
    return max(MIN_PERIOD_STEPS, timeline.steps_per_day)


class StoredSums(msgspec.Struct):
    period: int
    sums: dict[str, PackedArray]
    """By channel: [(closed periods, open period), *shape]."""


class DecayedSums:
    """Only closed periods are read, so no result depends on how a period was split into batches."""

    def __init__(
        self, timeline: Timeline, store: KeyValueStore, key: str, shape: tuple[int, ...], decay: float
    ) -> None:
        """Each channel has an array of `shape`, which is multiplied by `decay` when a period closes."""
        self._store, self._key, self._shape, self._decay = store, key, shape, decay
        self._period_length = get_period_length(timeline)
        data = store.values.get(key)
        stored = msgspec.msgpack.decode(data, type=StoredSums) if data else StoredSums(0, {})
        self._period = stored.period
        self._sums = {channel: packed.unpack() for channel, packed in stored.sums.items()}

    def add_steps(self, steps: Array, channels: list[str], addends: Array) -> Array:
        """Add `addends` [increasing `steps`, channels, *shape]. Return each step's closed sums."""
        periods, starts, period_indices = np.unique(
            steps // self._period_length, return_index=True, return_inverse=True
        )
        addends = np.add.reduceat(addends, starts)
        for channel in channels:
            self._sums.setdefault(channel, np.zeros((2, *self._shape)))
        earlier_sums = np.empty(addends.shape)
        for index, period in enumerate(periods.tolist()):
            if period != self._period:
                self._period = period
                for sums in self._sums.values():
                    sums[0], sums[1] = self._decay * sums[0] + sums[1], 0
            for column, channel in enumerate(channels):
                earlier_sums[index, column] = self._sums[channel][0]
                self._sums[channel][1] += addends[index, column]
        packed = {channel: PackedArray.from_array(sums) for channel, sums in self._sums.items()}
        self._store.put(self._key, msgspec.msgpack.encode(StoredSums(self._period, packed)))
        return earlier_sums[period_indices]

    def clear(self) -> None:
        """Forget all periods."""
        self._sums.clear()
        self._store.pop(self._key)
