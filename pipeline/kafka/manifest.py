"""Completes a torn transaction: one that Kafka committed on some partitions and aborted on others.

Kafka can do that when a transaction coordinator is killed during a commit (KAFKA-21349). Every record of such
a transaction is in a log. Its manifest, on the state partition, has their offsets, so they can be copied.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import structlog
from aiokafka import TopicPartition

from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.buffer import OffsetRange, ProducerBuffer
from cityahead.pipeline.kafka.partitioner import KeyValue
from cityahead.pipeline.kafka.reader import read_until
from cityahead.pipeline.kafka.topic_metadata import describe_topic
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
MANIFEST_PREFIX = b"manifest:"
FIRST_MANIFEST_KEY = MANIFEST_PREFIX + b"0"
MAX_RANGES_PER_RECORD = 40
"""With the longest topic names, that fits the smallest `max.message.bytes` that a worker accepts."""
OPEN_TRANSACTION_TIMEOUT_S = 90
"""Kafka aborts another producer's open transaction after 60 s. One that blocks a read for longer hangs."""


def build_manifest(ranges: list[OffsetRange]) -> Iterator[KeyValue]:
    """Yield the records that list `ranges`. They must be the last of their transaction."""
    for start in range(0, len(ranges), MAX_RANGES_PER_RECORD):
        value = msgspec.msgpack.encode(ranges[start : start + MAX_RANGES_PER_RECORD])
        yield b"%b%d" % (MANIFEST_PREFIX, start), value


async def buffer_torn_records(settings: Settings, state_range: OffsetRange, buffer: ProducerBuffer) -> None:
    """Add to `buffer` the aborted records of each torn transaction whose manifest is in `state_range`."""
    settings = settings.model_copy(update={"schema_registry": None})  # The copies keep their encoding.
    options = {"auto_offset_reset": "earliest"}
    async with (
        clients.open_admin(settings) as admin,
        clients.open_consumer(settings, **options) as committed,
        clients.open_consumer(settings, **options, isolation_level="read_uncommitted") as uncommitted,
    ):
        for manifest in _parse_manifests(await _read_ranges(uncommitted, [state_range])):
            names = {entry.topic for entry in manifest}
            topics = {name: topic for name in names if (topic := await describe_topic(admin, name))}
            ranges = [e for e in manifest if e.topic in topics and e.topic_id == topics[e.topic].topic_id]
            if records := await _find_torn_records(committed, uncommitted, ranges):
                log.warning("completing a torn transaction", state=state_range.topic, records=len(records))
                for record in records:
                    buffer.add_records(topics[record.topic], record.partition, [(record.key, record.value)])


def _parse_manifests(records: list[Any]) -> list[list[OffsetRange]]:
    manifests: list[list[OffsetRange]] = []
    for record in records:
        if record.key == FIRST_MANIFEST_KEY:
            manifests.append([])
        if manifests and record.key.startswith(MANIFEST_PREFIX):
            manifests[-1] += msgspec.msgpack.decode(record.value, type=list[OffsetRange])
    return manifests


async def _find_torn_records(committed: Any, uncommitted: Any, ranges: list[OffsetRange]) -> list[Any]:
    """Return the aborted records of one transaction's `ranges`, unless all of them are aborted."""
    written = await _read_ranges(uncommitted, ranges)
    try:
        visible = await asyncio.wait_for(_read_ranges(committed, ranges), OPEN_TRANSACTION_TIMEOUT_S)
    except TimeoutError:
        log.warning("a hanging transaction prevents the check of the last commit", topic=ranges[0].topic)
        return []
    committed_partitions = {(record.topic, record.partition) for record in visible}
    return [r for r in written if (r.topic, r.partition) not in committed_partitions] if visible else []


async def _read_ranges(consumer: Any, ranges: list[OffsetRange]) -> list[Any]:
    """Return the records in `ranges`, which are in offset order within each partition."""
    offsets: dict[TopicPartition, list[range]] = defaultdict(list)
    for topic, _, partition, start_offset, end_offset in ranges:
        offsets[TopicPartition(topic, partition)].append(range(start_offset, end_offset))
    if not offsets:
        return []
    consumer.assign(list(offsets))
    for topic_partition, batches in offsets.items():
        consumer.seek(topic_partition, batches[0].start)
    selected = []
    async for records in read_until(consumer, {key: batches[-1].stop for key, batches in offsets.items()}):
        topic_partition = TopicPartition(records[0].topic, records[0].partition)
        batches = offsets[topic_partition]
        selected += [record for record in records if any(record.offset in batch for batch in batches)]
        if records[-1].offset >= batches[-1].stop:
            consumer.pause(topic_partition)
    return selected
