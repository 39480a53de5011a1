"""Prepares a restored task of a topology that routes by key."""

from typing import Any

from aiokafka import TopicPartition

from cityahead.operators.state.store import StateManager
from cityahead.pipeline.erasures import ErasureFilter
from cityahead.pipeline.kafka.changelog import Checkpoint, Routing
from cityahead.pipeline.kafka.context import ConsumerGroupContext
from cityahead.pipeline.kafka.key_router import KeyRouter
from cityahead.pipeline.kafka.routed_reader import RoutedReader
from cityahead.pipeline.kafka.sink import KafkaSink
from cityahead.pipeline.kafka.state_migration import StateMigrator
from cityahead.pipeline.kafka.transaction import TransactionWriter


async def open_routed_task(
    context: ConsumerGroupContext,
    task_id: int,
    consumer: Any,
    writer: TransactionWriter,
    state: StateManager,
    checkpoint: Checkpoint | None,
) -> tuple[RoutedReader, KafkaSink]:
    """Return the task's reader and sink, once `state` holds the keys that are routed to it and no others.

    1. On its first run, the task copies its keys from the other tasks.
    2. If its state is empty, it stores the erasures in the input, so that it skips what precedes them.
    3. It commits, which publishes its routing, and deletes the keys of other tasks.
    4. It checks the backlog for misplaced records.
    """
    topic, monitor, key_routing = context.input_topic, context.input_monitor, context.topology.key_routing
    assert key_routing
    routing = checkpoint.routing if checkpoint else None
    router = KeyRouter((routing or context.settings).partitioner, topic.partition_count)
    migrator = StateMigrator(context, key_routing.migration, router, task_id)
    offsets, version = (checkpoint.offsets, checkpoint.version) if checkpoint else ({}, 0)
    changes: dict[bytes, bytes | None] = {}
    if not routing:
        copied = await migrator.copy_own_entries()
        changes |= copied.changes
        partitions = [TopicPartition(topic.name, index) for index in range(topic.partition_count)]
        for partition, first_offset in (await consumer.beginning_offsets(partitions)).items():
            index = partition.partition
            offsets.setdefault(index, max(first_offset, copied.offsets.get(index, 0)))
        routing = Routing(
            scope=monitor.scope,
            partitioner=router.partitioner,
            partition=task_id,
            start_offset=offsets[task_id],
            # A worker of release 0.1.0 may have applied misplaced records after their task made its copy.
            misplaced_end_offset=offsets[task_id] if copied.has_foreign_entries else 0,
            has_foreign_entries=copied.has_foreign_entries,
        )
    erasures = ErasureFilter(state)
    if routing.scope != monitor.scope:  # `reset --keep-state` moved the offsets to a new topic of that name.
        routing.scope, routing.misplaced_end_offset = monitor.scope, 0
        erasures.clear_erasures()
    if not checkpoint and not changes:
        tombstones = await monitor.find_tombstones(consumer, router)
        for record, owner_id in zip(tombstones, router.route_records(tombstones), strict=True):
            if owner_id == task_id:
                erasures.add_erasure(record.key, record)
    sink = KafkaSink(context, writer, offsets, routing)
    await sink.commit_transaction(changes | dict(state.drain_changelog()), offsets, version)
    if routing.has_foreign_entries:
        deletions = dict.fromkeys(await migrator.release_foreign_entries())
        routing.has_foreign_entries = False
        await sink.commit_transaction(deletions, offsets, version)
        changes |= deletions
    for key, value in changes.items():
        state.restore_record(key, value)
    await monitor.scan_backlog(consumer, router)
    return RoutedReader(context, consumer, routing, offsets, key_routing.get_event_times), sink
