"""What a sink commits, and the interface of its destinations."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from cityahead.pipeline.sinks.erasures import CardErasure
from cityahead.pipeline.sinks.rows import Tables


class TopicPosition(msgspec.Struct):
    topic_id: str | None
    next_offsets: dict[int, int]


class Checkpoint(msgspec.Struct):
    """Stored atomically with the rows that it accounts for."""

    prefix: str
    topics: dict[str, TopicPosition] = {}
    erasure_times: dict[str, int] = {}
    """The Kafka timestamp of each recent erasure, by a digest of the card."""


class Store(Protocol):
    """The destination of one sink. Its methods block, and raise `CityaheadError` on failure."""

    default_flush_s: float

    def read_checkpoint(self) -> Checkpoint | None:
        """Prepare the destination, and return its last committed checkpoint."""

    def commit_tables(self, tables: Tables, erasures: Sequence[CardErasure], checkpoint: Checkpoint) -> None:
        """Atomically append `tables`, delete the rows that `erasures` cover, and store `checkpoint`."""

    def close(self) -> None: ...
