"""The samples and labels of the destination job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from cityahead.operators.destination.card_store import MAX_TRIPS, TRIP, TRIP_DTYPE
from cityahead.operators.events import Array


class TapIn(NamedTuple):
    """One row of a `TapInBatch`, for code that handles single taps."""

    card: str
    time: int
    origin: int = 0
    history: bytes = b""
    """Packed `TRIP`s, oldest first."""


@dataclass(frozen=True)
class TapInBatch:
    """Entries, each with the trips that its card had made before."""

    keys: Array
    """[entries] of card ids."""
    times: Array
    origins: Array
    histories: Array
    """[entries, MAX_TRIPS] of `TRIP_DTYPE`: zeros, then the trips, oldest first."""
    stations: pa.StringArray
    """The task's station names, which origins and destinations index."""

    @classmethod
    def from_rows(cls, rows: Sequence[TapIn], stations: pa.StringArray) -> Self:
        """Return the batch of `rows`, whose station indices refer to `stations`."""
        size = MAX_TRIPS * TRIP.size
        histories = b"".join(row.history[-size:].rjust(size, b"\0") for row in rows)
        return cls(
            np.array([row.card for row in rows], object),
            np.array([row.time for row in rows], np.int64),
            np.array([row.origin for row in rows], np.uint16),
            np.frombuffer(histories, TRIP_DTYPE).reshape(-1, MAX_TRIPS),
            stations,
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join `batches` of one task, the newest last."""
        if len(batches) == 1:
            return batches[0]
        columns = zip(*((b.keys, b.times, b.origins, b.histories) for b in batches), strict=True)
        keys, times, origins, histories = map(np.concatenate, columns)
        return cls(keys, times, origins, histories, batches[-1].stations)

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Array) -> Self:
        """Return a copy of the entries at the indices `rows`."""
        histories = self.histories.take(rows, axis=0)
        return type(self)(self.keys[rows], self.times[rows], self.origins[rows], histories, self.stations)


@dataclass(frozen=True)
class TapOutBatch:
    """How entries ended. If an entry has several rows, the first one counts."""

    entries: TapInBatch
    times: Array
    """[entries] of exit times."""
    destinations: Array
    """[entries] of station indices. 0 cancels the prediction of an entry that will never be paired."""

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join `batches` of one task, the newest last."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            TapInBatch.concatenate([batch.entries for batch in batches]),
            np.concatenate([batch.times for batch in batches]),
            np.concatenate([batch.destinations for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Array) -> Self:
        """Return a copy of the labels at the indices `rows`."""
        return type(self)(self.entries.take(rows), self.times[rows], self.destinations[rows])
