"""Assigns each record to the task of its key, whichever partition holds it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cityahead.operators.events import MAX_ID_LENGTH, Array

BROADCAST_HEADER = ("cityahead-broadcast", b"")
"""Marks a record that has a copy in every partition."""
MAX_KEY_BYTES = 4 * MAX_ID_LENGTH
MURMUR2_SEED, MURMUR2_MULTIPLIER = 0x9747B28C, 0x5BD1E995


def compute_murmur2_hashes(keys: Sequence[bytes]) -> Array:
    """Return `KEY_HASHES["murmur2"]` of each of `keys`. aiokafka's takes microseconds per key."""
    lengths = np.fromiter(map(len, keys), np.uint32, len(keys))
    word_count = int(lengths.max(initial=0)) // 4 + 1
    words = np.array(keys, f"S{4 * word_count}").view("<u4").reshape(-1, word_count)
    mixed_words = words * MURMUR2_MULTIPLIER
    mixed_words = (mixed_words ^ mixed_words >> 24) * MURMUR2_MULTIPLIER
    hashes, full_word_counts = lengths ^ MURMUR2_SEED, lengths // 4
    for index in range(word_count - 1):
        hashes = np.where(
            index < full_word_counts, hashes * MURMUR2_MULTIPLIER ^ mixed_words[:, index], hashes
        )
    tails = words[np.arange(len(keys)), full_word_counts]
    hashes = np.where(lengths % 4, (hashes ^ tails) * MURMUR2_MULTIPLIER, hashes)
    hashes = (hashes ^ hashes >> 13) * MURMUR2_MULTIPLIER
    result: Array = (hashes ^ hashes >> 15) & 0x7FFFFFFF
    return result


@dataclass(frozen=True)
class KeyRouter:
    partitioner: str
    """A value of the setting `partitioner`."""
    task_count: int

    def route_keys(self, keys: Sequence[bytes]) -> list[int]:
        """Return the task of each of `keys`."""
        if self.task_count == 1:
            return [0] * len(keys)
        if self.partitioner == "crc32":
            return [zlib.crc32(key) % self.task_count for key in keys]
        task_ids: list[int] = (compute_murmur2_hashes(keys) % self.task_count).tolist()
        return task_ids

    def route_records(self, records: Sequence[Any]) -> list[int]:
        """Return the task of each consumer record. One without a valid key stays in its partition's task."""
        keys = [record.key if 0 < record.serialized_key_size <= MAX_KEY_BYTES else b"" for record in records]
        routes = zip(records, keys, self.route_keys(keys), strict=True)
        return [task_id if key else record.partition for record, key, task_id in routes]


def find_misplaced_records(records: Sequence[Any], task_ids: Sequence[int]) -> list[Any]:
    """Return the `records` that their task, in `task_ids`, does not find in its own partition."""
    return [
        record
        for record, task_id in zip(records, task_ids, strict=True)
        if task_id != record.partition and BROADCAST_HEADER not in record.headers
    ]
