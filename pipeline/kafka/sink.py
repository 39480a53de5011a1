"""A task's output to Kafka: messages are encoded and partitioned as they come, and committed together."""

import asyncio
import time
from collections.abc import Mapping

import pyarrow as pa

from cityahead.operators.columns import Messages
from cityahead.pipeline import metrics
from cityahead.pipeline.codecs.json_encoder import encode_records
from cityahead.pipeline.interfaces import Outputs, SourceBatch
from cityahead.pipeline.kafka.changelog import Checkpoint, Routing
from cityahead.pipeline.kafka.context import ConsumerGroupContext
from cityahead.pipeline.kafka.oversized import split_oversized
from cityahead.pipeline.kafka.partitioner import KeyValue, group_by_partition
from cityahead.pipeline.kafka.transaction import TransactionWriter

TRANSACTION_S_PER_TASK = 1
MAX_TRANSACTION_S = 4
MAX_TRANSACTION_BYTES = 32 * 1024 * 1024
COMMIT_TIMEOUT_S = 45


class KafkaSink:
    def __init__(
        self,
        context: ConsumerGroupContext,
        writer: TransactionWriter,
        offsets: Mapping[int, int],
        routing: Routing | None = None,
    ) -> None:
        """`offsets` are those from which the task starts to read. Each checkpoint gets `routing` as it is."""
        self._routing = routing
        self._context, self._writer, self._name = context, writer, context.topology.name
        self.committed_offsets = dict(offsets)
        self._start_time = time.monotonic()
        self._oldest_timestamp_s: float | None = None

    def buffer_outputs(self, batch: SourceBatch, outputs: Outputs) -> None:
        if batch.records and self._oldest_timestamp_s is None:
            self._oldest_timestamp_s = batch.records[0].timestamp / 1000
        for output_name, messages in outputs:
            self._buffer_messages(output_name, messages)

    def _buffer_messages(self, output_name: str, messages: Messages) -> None:
        outputs, topics = self._context.topology.outputs, self._context.topics
        output = outputs[output_name]
        topic, records = topics[output.name], _encode_messages(messages, output.key_field)
        if output.encoder and output_name != "dead-letters":
            records = output.encoder.encode_records(records)
        records, dead_letters = split_oversized(records, topic, topics[outputs["dead-letters"].name])
        if output.encoder and output_name == "dead-letters":  # They are truncated as JSON, which is longer.
            records = output.encoder.encode_records(records)
        for partition, group in group_by_partition(records, topic.partition_count, output.hash_key).items():
            self._writer.buffer.add_records(topic, partition, group)
        if dead_letters:
            self._buffer_messages("dead-letters", dead_letters)
            if output_name != "dead-letters":
                metrics.DEAD_LETTERS.labels(self._name, "limit").inc(len(dead_letters))

    def is_transaction_full(self) -> bool:
        # The tasks of a worker share its CPU, so each needs longer to do a second's work.
        max_duration_s = min(TRANSACTION_S_PER_TASK * len(self._context.tasks), MAX_TRANSACTION_S)
        is_overdue = time.monotonic() - self._start_time > max_duration_s
        return is_overdue or self._writer.buffer.byte_count > MAX_TRANSACTION_BYTES

    async def commit_transaction(
        self, changelog: Mapping[bytes, bytes | None], next_offsets: Mapping[int, int], version: int
    ) -> None:
        offsets, writer = dict(next_offsets), self._writer
        has_changes = changelog or offsets != self.committed_offsets or writer.buffer.byte_count
        if has_changes or writer.should_commit_group_offsets(offsets):
            await self._write_transaction(changelog, offsets, version)
        if self._oldest_timestamp_s is not None:
            metrics.LATENCY_SECONDS.labels(self._name).observe(max(0, time.time() - self._oldest_timestamp_s))
        self.committed_offsets, self._start_time, self._oldest_timestamp_s = offsets, time.monotonic(), None

    async def _write_transaction(
        self, changelog: Mapping[bytes, bytes | None], offsets: dict[int, int], version: int
    ) -> None:
        context, topic = self._context, self._context.input_topic
        checkpoint = Checkpoint(
            input=topic.name,
            input_id=topic.topic_id,
            partitions=topic.partition_count,
            offsets=offsets,
            version=version,
            routing=self._routing,
        )
        await context.verify_input()
        await context.stable.wait()
        context.open_commit_count += 1
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                await self._writer.commit_transaction(changelog.items(), checkpoint)
        finally:
            context.open_commit_count -= 1


def _encode_messages(messages: Messages, key_field: str | None) -> list[KeyValue]:
    if not isinstance(messages, pa.RecordBatch):
        keys = [getattr(message, key_field or "key").encode() for message in messages]
        return list(zip(keys, encode_records(messages), strict=True))
    keys = messages[key_field or "key"].cast(pa.binary()).to_numpy(False).tolist()
    values = encode_records(messages) if key_field else messages["value"].to_numpy(False).tolist()
    return list(zip(keys, values, strict=True))
