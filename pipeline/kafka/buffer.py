"""Packs records into Kafka record batches that fit each topic's `max.message.bytes`."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka.producer.message_accumulator import BatchBuilder

from cityahead.pipeline.kafka.partitioner import KeyValue
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata

MAX_BATCH_BYTES = 900_000
BATCH_OVERHEAD_BYTES = 128
"""An upper bound on the headers of a batch and its only record."""


class OffsetRange(NamedTuple):
    topic: str
    topic_id: str | None
    partition: int
    start_offset: int
    end_offset: int
    """Exclusive."""


def get_max_record_bytes(topic: TopicMetadata) -> int:
    """Return the largest key plus value that `topic` accepts."""
    return topic.max_message_bytes - BATCH_OVERHEAD_BYTES


class ProducerBuffer:
    """Records are packed when they are added, while they are still in the CPU's cache."""

    def __init__(self, producer: Any, is_transactional: bool = False) -> None:
        self._producer, self._is_transactional = producer, is_transactional
        self._batches: dict[tuple[TopicMetadata, int], list[Any]] = {}

    @property
    def byte_count(self) -> int:
        return sum(batch.size() for batches in self._batches.values() for batch in batches)

    def add_records(self, topic: TopicMetadata, partition: int, records: Iterable[KeyValue]) -> None:
        """A record over `get_max_record_bytes(topic)` gets a batch of its own, which the broker refuses."""
        batches, timestamp = self._batches.setdefault((topic, partition), []), int(time.time() * 1000)
        max_batch_bytes = min(MAX_BATCH_BYTES, get_max_record_bytes(topic))
        append = batches[-1].append if batches else None
        for key, value in records:
            if append is None or append(key=key, value=value, timestamp=timestamp) is None:
                batches.append(BatchBuilder(max_batch_bytes, 0, is_transactional=self._is_transactional))
                append = batches[-1].append
                append(key=key, value=value, timestamp=timestamp)

    async def flush_records(self) -> list[OffsetRange]:
        """Return the offsets of each batch, once the brokers have acknowledged every record."""
        sends = [
            self._send_batches(*topic_partition, batches)
            for topic_partition, batches in self._batches.items()
        ]
        self._batches, ranges = {}, []
        for result in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            ranges += result
        return ranges

    async def _send_batches(
        self, topic: TopicMetadata, partition: int, batches: list[Any]
    ) -> list[OffsetRange]:
        ranges = []
        for batch in batches:
            offset = (await (await self._producer.send_batch(batch, topic.name, partition=partition))).offset
            if offset >= 0:  # A broker that discards a retried batch as a duplicate may not know its offset.
                end_offset = offset + batch.record_count()
                ranges.append(OffsetRange(topic.name, topic.topic_id, partition, offset, end_offset))
        return ranges
