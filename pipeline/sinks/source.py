"""Reads a topic from the position in a sink's checkpoint."""

from contextlib import AsyncExitStack
from typing import Any

import structlog
from aiokafka import TopicPartition

from cityahead.errors import CityaheadError
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.reader import GetEventTimes, PartitionReader
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.sinks.store import TopicPosition

log = structlog.get_logger(__name__)


def _report_loss(problem: str, should_skip: bool) -> None:
    if not should_skip:
        raise CityaheadError(f"{problem}: pass --skip-lost once to continue from the oldest retained record")
    log.warning("skipping lost records", cause=problem)


async def open_reader(
    stack: AsyncExitStack,
    settings: Settings,
    topic: TopicMetadata,
    position: TopicPosition | None,
    get_event_times: GetEventTimes | None,
    should_skip_lost: bool,
) -> PartitionReader:
    """Return a reader at `position`, or at the oldest records. Its consumer closes with `stack`."""
    consumer: Any = await stack.enter_async_context(clients.open_consumer(settings))
    partitions = [TopicPartition(topic.name, number) for number in range(topic.partition_count)]
    consumer.assign(partitions)
    start_offsets = await consumer.beginning_offsets(partitions)
    next_offsets = position.next_offsets if position else {}
    if position and position.topic_id != topic.topic_id:
        _report_loss(f"topic {topic.name} was recreated after the sink last read it", should_skip_lost)
        next_offsets = {}
    for partition, start_offset in start_offsets.items():
        offset = next_offsets.get(partition.partition, start_offset)
        if offset < start_offset:
            span = f"offsets {offset} to {start_offset - 1} of {topic.name}[{partition.partition}]"
            _report_loss(f"{span} expired before the sink read them", should_skip_lost)
        consumer.seek(partition, max(offset, start_offset))
    return PartitionReader(consumer, partitions, get_event_times)
