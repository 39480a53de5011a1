"""Input events, as columns, and the description of their fields."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
ABSENT_TIME = -1
LATEST_TIME = 4_260_211_200_000  # 2105-01-01: epoch seconds still fit an unsigned 32-bit integer.
MAX_ID_LENGTH = 256


def normalize_field_name(name: str) -> str:
    """Return `name` without case and surrounding spaces, which is how field names are compared."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


@dataclass(frozen=True)
class Field:
    """A column. Texts are `str` objects, times int64 epoch milliseconds, numbers finite float64.

    Where an optional field is absent it holds "", `ABSENT_TIME` or NaN.
    """

    name: str
    kind: Literal["text", "time", "number"]
    required: bool = True
    choices: tuple[str, ...] = ()
    largest: float = float(np.finfo(np.float64).max)
    is_flag: bool = False
    """Whether a number may also be written as true or false."""


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]
    open: bool = False
    """Whether numeric fields that are not in `fields` are accepted as channels."""
    flags: tuple[str, ...] = ()
    """Channels that the job reads under every model."""

    def with_channels(self, channels: Sequence[str]) -> "Schema":
        """Return the schema with an optional numeric field for each of `channels`, if it accepts channels."""
        if not self.open:
            return self
        fields = [field for field in self.fields if field.required or field.name not in channels]
        names = dict.fromkeys([*channels, *self.flags] if channels else [])
        fields += [Field(name, "number", required=False, is_flag=name in self.flags) for name in names]
        return Schema(tuple(fields), flags=self.flags)


@dataclass(frozen=True)
class EventBatch:
    """Valid events as columns, in processing order."""

    columns: dict[str, Array]
    record: Array
    """For each event, the index of its source record in the batch."""
    is_array_end: Array
    """True for the last event of a record that held an array, such as a whole motion frame."""
    record_timestamps: Array | None = None
    """For each event, the Kafka timestamp of its record. None for a file that is not a capture."""

    @classmethod
    def from_columns(cls, **columns: Array) -> Self:
        """Build a batch from `columns`, with one source record per event."""
        event_count = len(columns["time"])
        return cls(columns, np.arange(event_count), np.zeros(event_count, bool))

    @classmethod
    def concatenate(cls, parts: Sequence["EventBatch"]) -> Self:
        """Concatenate `parts`, which must have the same columns."""
        return cls(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns},
            np.concatenate([part.record for part in parts]),
            np.concatenate([part.is_array_end for part in parts]),
            np.concatenate([part.ingestion_time for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.record)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def take(self, rows: Array | slice) -> Self:
        """Return the events that `rows` selects: indices, a mask or a slice."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        timestamps = None if self.record_timestamps is None else self.record_timestamps[rows]
        return type(self)(columns, self.record[rows], self.is_array_end[rows], timestamps)

    @property
    def ingestion_time(self) -> Array:
        """When each event was written to Kafka, in epoch milliseconds, or else `ABSENT_TIME`."""
        return np.full(len(self), ABSENT_TIME) if self.record_timestamps is None else self.record_timestamps

    @property
    def available_time(self) -> Array:
        """When each event became available: its `time`, or `issued` for a weather forecast."""
        issued = self.columns.get("issued")
        return self["time"] if issued is None else np.where(issued == ABSENT_TIME, self["time"], issued)

    def sort_by_time(self) -> Self:
        """Return the events stably sorted by `available_time`."""
        return self.take(np.argsort(self.available_time, kind="stable"))
