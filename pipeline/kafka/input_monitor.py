"""Tracks which offsets of each input partition may hold a misplaced record: one of another task."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from cityahead.pipeline.health import record_heartbeat
from cityahead.pipeline.kafka.changelog import Routing
from cityahead.pipeline.kafka.key_router import KeyRouter, find_misplaced_records
from cityahead.pipeline.kafka.reader import read_until
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata

POLL_INTERVAL_S = 0.5
LOCK_RETRY_INTERVAL_S = 0.02


@dataclass
class CheckedRange:
    """A partition holds no misplaced record from `misplaced_end_offset` up to `end_offset`."""

    misplaced_end_offset: int = 0
    end_offset: int = 0

    def extend_range(self, misplaced_end_offset: int, end_offset: int) -> None:
        self.misplaced_end_offset = max(self.misplaced_end_offset, misplaced_end_offset)
        self.end_offset = max(self.end_offset, end_offset)


class InputMonitor:
    """Shared by the tasks of a worker. It learns from group offsets, and from scans of the input."""

    def __init__(self, admin: Any, group_id: str, topic: TopicMetadata, state_topic: TopicMetadata) -> None:
        self._admin, self._group_id = admin, group_id
        self._partitions = [TopicPartition(topic.name, index) for index in range(topic.partition_count)]
        self.scope = f"{state_topic.topic_id}/{topic.topic_id}/{topic.partition_count}"
        self.routings: dict[int, Routing] = {}
        """By task, what it has last committed."""
        self.checked_ranges: dict[int, CheckedRange] = defaultdict(CheckedRange)
        self._poll_time = 0.0
        self._scan_lock = asyncio.Lock()
        self._tombstones: list[Any] = []
        self._tombstone_offsets: dict[int, int] = {}

    async def poll_group_offsets(self) -> None:
        """Keep `routings` and `checked_ranges` current until cancelled. Concurrent calls share requests."""
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            if time.monotonic() - self._poll_time >= POLL_INTERVAL_S:
                with suppress(KafkaError):
                    await self.read_group_offsets()

    async def read_group_offsets(self) -> None:
        self._poll_time = time.monotonic()
        committed = await self._admin.list_consumer_group_offsets(self._group_id, partitions=self._partitions)
        for offset, metadata in committed.values():
            with suppress(msgspec.DecodeError):  # Release 0.1.0 and Kafka's tools commit no routing.
                routing = msgspec.json.decode(metadata or "", type=Routing)
                if routing.scope == self.scope:
                    self.routings[routing.partition] = routing
                    self.checked_ranges[routing.partition].extend_range(routing.misplaced_end_offset, offset)

    async def scan_backlog(self, consumer: Any, router: KeyRouter) -> None:
        """Check the records that no task has committed, so that a task does not run ahead of its own."""
        if router.task_count > 1:
            async with self._acquire_scan_lock():
                await self.read_group_offsets()
                offsets = {index: checked.end_offset for index, checked in self.checked_ranges.items()}
                async for _ in self._scan_records(consumer, router, offsets):
                    pass

    async def find_tombstones(self, consumer: Any, router: KeyRouter) -> list[Any]:
        """Return every record of the input that has a key and a null value."""
        async with self._acquire_scan_lock():
            async for records in self._scan_records(consumer, router, self._tombstone_offsets):
                self._tombstones += [record for record in records if record.value is None and record.key]
                self._tombstone_offsets[records[-1].partition] = records[-1].offset + 1
            return self._tombstones

    @asynccontextmanager
    async def _acquire_scan_lock(self) -> AsyncIterator[None]:
        while self._scan_lock.locked():
            record_heartbeat()  # Another task's scan can outlast `stuck_after_ms`.
            await asyncio.sleep(LOCK_RETRY_INTERVAL_S)
        async with self._scan_lock:
            yield

    async def _scan_records(
        self, consumer: Any, router: KeyRouter, offsets: dict[int, int]
    ) -> AsyncIterator[list[Any]]:
        """Yield the records from `offsets` to the end of the input, and extend `checked_ranges` over them."""
        consumer.assign(self._partitions)
        end_offsets = await consumer.end_offsets(self._partitions)
        for partition, first_offset in (await consumer.beginning_offsets(self._partitions)).items():
            offset = max(first_offset, offsets.get(partition.partition, 0))
            consumer.seek(partition, min(offset, end_offsets[partition]))
        async for records in read_until(consumer, end_offsets):
            if misplaced := find_misplaced_records(records, router.route_records(records)):
                self.checked_ranges[records[0].partition].extend_range(misplaced[-1].offset + 1, 0)
            yield records
        for partition, end_offset in end_offsets.items():
            self.checked_ranges[partition.partition].extend_range(0, end_offset)
