"""Restores a task from its state partition, and commits its transactions."""

import time
from collections.abc import Iterable
from typing import Any

from aiokafka import TopicPartition

from cityahead.operators.state.store import StateManager
from cityahead.pipeline.kafka.buffer import OffsetRange, ProducerBuffer, get_max_record_bytes
from cityahead.pipeline.kafka.changelog import Changelog, Checkpoint
from cityahead.pipeline.kafka.manifest import (
    FIRST_MANIFEST_KEY,
    MANIFEST_PREFIX,
    buffer_torn_records,
    build_manifest,
)
from cityahead.pipeline.kafka.partitioner import KeyValue
from cityahead.pipeline.kafka.reader import read_until
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata
from cityahead.pipeline.settings import Settings

GROUP_OFFSETS_INTERVAL_S = 1


class TransactionWriter:
    """`producer` is started, so earlier holders of its transactional id are fenced."""

    def __init__(self, producer: Any, state_topic: TopicMetadata, partition: int, group_id: str) -> None:
        self._producer, self._state_topic, self._partition = producer, state_topic, partition
        self._group_id = group_id
        self._changelog = Changelog(get_max_record_bytes(state_topic))
        self.buffer = ProducerBuffer(producer, is_transactional=True)
        """The outputs that the next commit publishes."""
        self._group_offsets: dict[int, int] | None = None
        self._group_offsets_time = 0.0

    async def restore_state(
        self, consumer: Any, settings: Settings
    ) -> tuple[StateManager, Checkpoint | None]:
        """Read the state partition to its end, and complete the last transaction if it is torn."""
        topic, end_offset = self._state_topic, await self._find_end_offset()
        consumer.assign([TopicPartition(topic.name, self._partition)])
        await consumer.seek_to_beginning()
        manifest_offset, last_offset = await self._read_changelog(consumer, end_offset)
        # A torn transaction ends in an abort. Without one, a single marker follows the last record.
        if end_offset > last_offset + 2:
            state_range = OffsetRange(
                topic.name, topic.topic_id, self._partition, manifest_offset, end_offset
            )
            await buffer_torn_records(settings, state_range, self.buffer)
            if self.buffer.byte_count:
                await self._write_records()
                await self._producer.commit_transaction()
                await self._read_changelog(consumer, await self._find_end_offset())
        return self._changelog.finish_restore()

    async def _read_changelog(self, consumer: Any, end_offset: int) -> tuple[int, int]:
        """Return the offsets of the last manifest and of the last record that were read, or 0."""
        manifest_offset = last_offset = 0
        end_offsets = {TopicPartition(self._state_topic.name, self._partition): end_offset}
        async for records in read_until(consumer, end_offsets):
            for record in records:
                if record.key == FIRST_MANIFEST_KEY:
                    manifest_offset = record.offset
                if not record.key.startswith(MANIFEST_PREFIX):
                    self._changelog.restore_record(record.key, record.value)
            last_offset = records[-1].offset
        return manifest_offset, last_offset

    async def _find_end_offset(self) -> int:
        """Write a record and abort it. A deposed leader can answer ListOffsets with a stale offset."""
        await self._producer.begin_transaction()
        topic, partition = self._state_topic.name, self._partition
        written = await self._producer.send_and_wait(topic, None, b"restore:", partition)
        await self._producer.abort_transaction()
        return int(written.offset)

    def should_commit_group_offsets(self, offsets: dict[int, int]) -> bool:
        """Group offsets are a copy for lag tools and cost two round trips, so they may trail by a second."""
        is_due = time.monotonic() - self._group_offsets_time > GROUP_OFFSETS_INTERVAL_S
        return is_due and offsets != self._group_offsets

    async def commit_transaction(self, changes: Iterable[KeyValue], checkpoint: Checkpoint) -> None:
        """Write the buffered outputs, the state `changes` and `checkpoint` atomically.

        After an error the outcome is unknown: discard the task, and restore it with a new producer.
        """
        self.buffer.add_records(
            self._state_topic, self._partition, self._changelog.build_records(changes, checkpoint)
        )
        await self._write_records()
        if self.should_commit_group_offsets(checkpoint.offsets):
            await self._producer.send_offsets_to_transaction(checkpoint.build_group_offsets(), self._group_id)
            self._group_offsets, self._group_offsets_time = checkpoint.offsets, time.monotonic()
        await self._producer.commit_transaction()

    async def _write_records(self) -> None:
        """Begin a transaction, and write the buffered records and then their manifest."""
        await self._producer.begin_transaction()
        ranges = await self.buffer.flush_records()
        self.buffer.add_records(self._state_topic, self._partition, build_manifest(ranges))
        await self.buffer.flush_records()
