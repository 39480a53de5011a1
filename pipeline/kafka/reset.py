"""Deletes a stopped job's state, or moves its checkpoints past input that Kafka no longer holds."""

import asyncio
from typing import Any

import msgspec
from aiokafka import TopicPartition, errors

from cityahead.errors import CityaheadError
from cityahead.pipeline.kafka.changelog import Checkpoint
from cityahead.pipeline.kafka.clients import open_admin, open_consumer, open_producer
from cityahead.pipeline.kafka.topic_metadata import describe_topic
from cityahead.pipeline.kafka.transaction import TransactionWriter
from cityahead.pipeline.settings import Settings


async def delete_state(settings: Settings, service_name: str) -> bool:
    """Delete the state topic, which the next worker creates again. Return whether it existed."""
    topic = settings.get_state_topic(service_name)
    async with open_admin(settings) as admin:
        if not await describe_topic(admin, topic):
            return False
        await _require_stopped(admin, settings, service_name)
        if code := (await admin.delete_topics([topic])).topic_error_codes[0][1]:
            raise CityaheadError(f"cannot delete topic {topic} ({errors.for_code(code).__name__})")
        async with asyncio.timeout(settings.connect_timeout_ms / 1000):
            while await describe_topic(admin, topic, read_config=False):
                await asyncio.sleep(0.1)
    return True


async def skip_lost_input(settings: Settings, service_name: str) -> list[str]:
    """Move every checkpoint offset into the range that the input holds. Return a line for each move."""
    group_id, moves = f"{settings.prefix}.{service_name}", []
    async with open_admin(settings) as admin:
        if not (state_topic := await describe_topic(admin, settings.get_state_topic(service_name))):
            return []
        await _require_stopped(admin, settings, service_name)
        for task_id in range(state_topic.partition_count):
            async with (
                open_producer(settings, f"{group_id}.{task_id}") as producer,
                open_consumer(settings) as consumer,
            ):
                writer = TransactionWriter(producer, state_topic, task_id, group_id)
                _, old = await writer.restore_state(consumer, settings)
                if old and (new := await _clamp_checkpoint(admin, consumer, old)) != old:
                    await writer.commit_transaction([], new)
                    moves += [
                        f"{old.input}[{partition}]: moved from offset {offset} to {new.offsets[partition]}"
                        for partition, offset in old.offsets.items()
                        if offset != new.offsets[partition]
                    ]
    return moves


async def _clamp_checkpoint(admin: Any, consumer: Any, checkpoint: Checkpoint) -> Checkpoint:
    topic = await describe_topic(admin, checkpoint.input, read_config=False)
    if not topic or topic.partition_count < checkpoint.partitions:
        raise CityaheadError(
            f"to keep the state, create {checkpoint.input} with {checkpoint.partitions} partitions"
        )
    partitions = [TopicPartition(topic.name, partition) for partition in checkpoint.offsets]
    starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
    is_recreated = checkpoint.is_input_recreated(topic.topic_id)
    offsets = {}
    for partition in partitions:
        offset = 0 if is_recreated else checkpoint.offsets[partition.partition]
        if offset > ends[partition]:  # The log was truncated, or recreated where no topic id shows it.
            offset = ends[partition] if checkpoint.input_id else 0
        offsets[partition.partition] = max(offset, starts[partition])
    return msgspec.structs.replace(checkpoint, input_id=topic.topic_id, offsets=offsets)


async def _require_stopped(admin: Any, settings: Settings, service_name: str) -> None:
    group_id = f"{settings.prefix}.{service_name}"
    [response] = await admin.describe_consumer_groups([group_id])
    code, *_, members = response.groups[0][:6]
    if code:
        raise CityaheadError(f"cannot describe group {group_id} ({errors.for_code(code).__name__})")
    if members:
        raise CityaheadError(f"{len(members)} worker(s) still run {service_name}: stop them first")
