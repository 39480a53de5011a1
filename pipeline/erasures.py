"""Drops the records that precede an erasure of their key, also those that are read after it."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from cityahead.operators.state.store import StateManager
from cityahead.pipeline.interfaces import SourceBatch

MIN_RETENTION_S = 3600


class Erasure(msgspec.Struct, array_like=True):
    timestamp: int
    """The Kafka timestamp of the null value."""
    offsets: dict[int, int]
    """By partition. `cityahead erase` writes a null value to each."""

    def is_covering(self, record: Any) -> bool:
        """Return whether `record` is no later than the erasure: by offset, or else by Kafka timestamp."""
        offset = self.offsets.get(record.partition)
        return bool(record.timestamp <= self.timestamp if offset is None else record.offset <= offset)


def compute_digest(key: bytes) -> str:
    return hashlib.blake2b(key, digest_size=12).hexdigest()


class ErasureFilter:
    """Keeps each key's newest erasure in the store `erasures`, under a digest of the key."""

    def __init__(self, state: StateManager) -> None:
        self._store = state.open_store("erasures")
        self._expiring_entries = dict(self._store.values)
        self._expiry_time = time.monotonic() + MIN_RETENTION_S

    def add_erasure(self, key: bytes, record: Any) -> None:
        """Store the consumer record `record`, a null value for `key`, unless a later one is stored."""
        erasure = self._find_erasure(key)
        if not erasure or (erasure.timestamp != record.timestamp and not erasure.is_covering(record)):
            erasure = Erasure(record.timestamp, {})
        if erasure.timestamp == record.timestamp:
            erasure.offsets[record.partition] = max(record.offset, erasure.offsets.get(record.partition, 0))
            self._store.put(compute_digest(key), msgspec.msgpack.encode(erasure))

    def admit_record(self, key: bytes, record: Any) -> bool:
        """Return whether `record` follows every stored erasure of `key`. A null value is then stored."""
        erasure = self._find_erasure(key)
        if erasure and erasure.is_covering(record):
            return False
        if record.value is None:
            self.add_erasure(key, record)
        return True

    def filter_records(self, records: Sequence[Any]) -> Sequence[Any]:
        """Return the `records` that are admitted under their own key, or have none."""
        if not self._store and all(record.value for record in records):
            return records
        return [record for record in records if not record.key or self.admit_record(record.key, record)]

    def delete_expired_erasures(self, batch: SourceBatch) -> None:
        """Call after applying `batch`. Without lag, all that precedes an old erasure has been read."""
        if batch.signal in ("data", "empty") and not batch.has_lag and time.monotonic() > self._expiry_time:
            for digest, _ in self._expiring_entries.items() & self._store.values.items():
                self._store.pop(digest)
            self._expiring_entries = dict(self._store.values)
            self._expiry_time = time.monotonic() + MIN_RETENTION_S

    def clear_erasures(self) -> None:
        self._store.clear()

    def _find_erasure(self, key: bytes) -> Erasure | None:
        value = self._store.values.get(compute_digest(key)) if self._store else None
        return msgspec.msgpack.decode(value, type=Erasure) if value else None
