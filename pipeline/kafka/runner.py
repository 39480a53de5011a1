"""Runs one task on Kafka: fence its previous owner, restore its state, and start its agents."""

import asyncio
import gc
from contextlib import suppress
from typing import Any

import structlog
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from cityahead.errors import CityaheadError
from cityahead.pipeline import health, metrics
from cityahead.pipeline.app import App
from cityahead.pipeline.interfaces import Processor
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.changelog import Checkpoint
from cityahead.pipeline.kafka.context import INPUT_CHECK_INTERVAL_S, ConsumerGroupContext
from cityahead.pipeline.kafka.reader import PartitionReader
from cityahead.pipeline.kafka.routed_reader import RoutedReader
from cityahead.pipeline.kafka.routed_task import open_routed_task
from cityahead.pipeline.kafka.sink import KafkaSink
from cityahead.pipeline.kafka.source import KafkaSource
from cityahead.pipeline.kafka.transaction import TransactionWriter
from cityahead.pipeline.task import StreamTask

log = structlog.get_logger(__name__)
GAUGE_INTERVAL_S = 2


async def run_task(app: App, context: ConsumerGroupContext, task_id: int) -> None:
    """Return once `context.stopping` is set and every batch in flight is committed."""
    topology, settings, transactional_id = context.topology, context.settings, f"{context.group_id}.{task_id}"
    with health.register_heartbeat(transactional_id) as heartbeat:
        async with (
            clients.open_producer(settings, transactional_id) as producer,
            clients.open_consumer(settings) as consumer,
        ):
            writer = TransactionWriter(producer, context.state_topic, task_id, context.group_id)
            gc.collect()  # Reference cycles would keep the state of closed tasks beside the new one.
            state, checkpoint = await writer.restore_state(consumer, settings)
            if checkpoint:
                _validate_checkpoint(context, checkpoint)
            heartbeat.is_ready = True  # The next steps may wait for the first events, or for other workers.
            for output in topology.outputs.values():
                if output.encoder:
                    await output.encoder.register_schema(context.stopping)
            if topology.prepare_task:
                preview = await _open_reader(context, task_id, consumer, checkpoint)
                await topology.prepare_task(
                    state, KafkaSource(preview, topology.name, settings, context.stopping)
                )
            if context.stopping.is_set():
                return
            reader: PartitionReader | RoutedReader
            if topology.key_routing:
                reader, sink = await open_routed_task(context, task_id, consumer, writer, state, checkpoint)
            else:
                reader = await _open_reader(context, task_id, consumer, checkpoint)
                sink = KafkaSink(context, writer, await reader.get_next_offsets())
            processor = topology.create_processor(state, context.topics)
            source = KafkaSource(reader, topology.name, settings, context.stopping)
            log.info(
                "unit restored", job=topology.name, unit=task_id, records=processor.count_state_entries()
            )
            background = [_export_gauges((topology.name, str(task_id)), reader, source, processor, sink)]
            if topology.key_routing:
                background.append(context.input_monitor.poll_group_offsets())
            background_tasks = list(map(asyncio.create_task, background))
            try:
                await app.run_task(StreamTask(source, processor, sink, topology.max_in_flight))
            except OffsetOutOfRangeError as error:
                await _require_in_range(context, consumer, error.args[0])
                raise
            finally:
                for task in background_tasks:
                    task.cancel()


async def _open_reader(
    context: ConsumerGroupContext, task_id: int, consumer: Any, checkpoint: Checkpoint | None
) -> PartitionReader:
    topic, get_event_times = context.input_topic, context.topology.get_event_times
    partition_ids = range(topic.partition_count) if get_event_times else [task_id]
    partitions = [TopicPartition(topic.name, partition_id) for partition_id in partition_ids]
    consumer.assign(partitions)
    offsets = checkpoint.offsets if checkpoint else {}
    for partition, start_offset in (await consumer.beginning_offsets(partitions)).items():
        consumer.seek(partition, offsets.get(partition.partition, start_offset))
    return PartitionReader(consumer, partitions, get_event_times)


def _validate_checkpoint(context: ConsumerGroupContext, checkpoint: Checkpoint) -> None:
    topic = context.input_topic
    added_count = topic.partition_count - checkpoint.partitions
    if checkpoint.input != topic.name:
        raise _build_reset_error(context, f"the state was built from {checkpoint.input}")
    if added_count < 0 or (added_count > 0 and not context.topology.get_event_times):
        raise _build_reset_error(
            context, f"it had {checkpoint.partitions} partitions and now has {topic.partition_count}"
        )
    if checkpoint.is_input_recreated(topic.topic_id):
        cause = "the topic was deleted and created again, so the stored offsets are invalid"
        raise _build_reset_error(context, cause, can_keep_state=True)


async def _require_in_range(
    context: ConsumerGroupContext, consumer: Any, offsets: dict[TopicPartition, int]
) -> None:
    await asyncio.sleep(2 * INPUT_CHECK_INTERVAL_S)  # A deposed leader also answers OFFSET_OUT_OF_RANGE.
    await context.verify_input()
    starts, ends = await consumer.beginning_offsets([*offsets]), await consumer.end_offsets([*offsets])
    for partition, offset in offsets.items():
        if not starts[partition] <= offset <= ends[partition]:
            cause = (
                f"offset {offset} of partition {partition.partition} has expired or was deleted "
                f"(log_start_offset={starts[partition]}, log_end_offset={ends[partition]})"
            )
            raise _build_reset_error(context, cause, can_keep_state=True)


def _build_reset_error(
    context: ConsumerGroupContext, cause: str, can_keep_state: bool = False
) -> CityaheadError:
    command = context.topology.reset_command
    fix = (
        f"`{command} --keep-state` continues with"
        if can_keep_state
        else f"`{command}` rebuilds the state from"
    )
    return CityaheadError(
        f"cannot continue reading {context.topology.input}: {cause}; {fix} what the topic holds"
    )


async def _export_gauges(
    labels: tuple[str, str],
    reader: PartitionReader | RoutedReader,
    source: KafkaSource,
    processor: Processor,
    sink: KafkaSink,
) -> None:
    """Keep the task's gauges current, also while its agents wait for Triton and it fetches nothing."""
    gauges = metrics.STATE_RECORDS, metrics.NEWEST_INPUT, metrics.LAG, metrics.LAST_POLL
    state_records, newest_input, lag, last_poll = (gauge.labels(*labels) for gauge in gauges)
    state_records.set_function(processor.count_state_entries)
    newest_input.set_function(lambda: source.newest_timestamp_s)
    last_poll.set_to_current_time()
    try:
        while True:
            await asyncio.sleep(GAUGE_INTERVAL_S)
            with suppress(KafkaError):
                ends = await reader.get_end_offsets()
                lag.set(sum(max(0, end - sink.committed_offsets[p]) for p, end in ends.items()))
                last_poll.set_to_current_time()
    finally:
        for gauge in gauges:
            gauge.remove(*labels)
