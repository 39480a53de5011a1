"""A topology's consumer group, which only assigns tasks. Any Kafka error closes them all, and joins again."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress

import structlog
from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from cityahead.errors import CityaheadError
from cityahead.pipeline import health, metrics
from cityahead.pipeline.app import App
from cityahead.pipeline.event_loop import cancel_tasks
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.context import ConsumerGroupContext, TopicChangedError
from cityahead.pipeline.kafka.runner import run_task
from cityahead.pipeline.kafka.topics import prepare_topics
from cityahead.pipeline.kafka.topology import Topology
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
POLL_INTERVAL_S = 0.1
REJOIN_BACKOFF_S = 0.5
REVOCATION_TIMEOUT_S = 3
DRAIN_TIMEOUT_S = 10
RETRIABLE_ERRORS = (
    TopicChangedError,
    errors.KafkaError,
    errors.IllegalOperation,
    TimeoutError,
    clients.KafkaUnavailableError,
)
FATAL_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.InvalidSessionTimeoutError,
    errors.UnsupportedCodecError,
    errors.UnsupportedVersionError,
)


class TaskRebalanceListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """A task that stays with this worker keeps running through a rebalance, without a restore."""

    def __init__(self, app: App, context: ConsumerGroupContext) -> None:
        self._app, self._context, self._tasks = app, context, context.tasks

    async def on_partitions_revoked(self, _: Iterable[TopicPartition]) -> None:
        self._context.stable.clear()
        deadline = time.monotonic() + REVOCATION_TIMEOUT_S
        while self._context.open_commit_count and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        task_ids = {partition.partition for partition in assigned}
        await self.close_tasks(self._tasks.keys() - task_ids)
        for task_id in task_ids - self._tasks.keys():
            self._tasks[task_id] = asyncio.create_task(run_task(self._app, self._context, task_id))
        log.info("units assigned", job=self._context.topology.name, units=sorted(task_ids))
        self._context.stable.set()

    async def close_tasks(self, task_ids: Iterable[int]) -> None:
        await cancel_tasks([self._tasks.pop(task_id) for task_id in list(task_ids)])

    def raise_task_error(self) -> None:
        for task in self._tasks.values():
            if task.cancelled():
                raise errors.KafkaError("a task's client was closed")
            if task.done():
                task.result()


async def run_topology(app: App, topology: Topology, settings: Settings, stopping: asyncio.Event) -> None:
    """Run until `stopping` is set. Kafka must respond within `connect_timeout_ms`, and may fail later."""
    connect_deadline = time.monotonic() + settings.connect_timeout_ms / 1000
    undersized_topics = None
    with health.register_heartbeat(topology.name) as heartbeat:
        while not stopping.is_set():
            health.record_heartbeat()
            try:
                async with clients.open_admin(settings) as admin:
                    topics = await prepare_topics(admin, topology, settings)
                    if topics == undersized_topics:
                        raise CityaheadError(
                            f"Kafka refused a batch of {topology.name} as too large: allow DescribeConfigs "
                            "on its output topics, so that the worker can read max.message.bytes"
                        )
                    connect_deadline = math.inf
                    await _run_session(
                        app, ConsumerGroupContext(topology, settings, admin, topics, stopping), heartbeat
                    )
            except errors.MessageSizeTooLargeError:
                undersized_topics = topics  # The next attempt reads the limits again.
            except FATAL_ERRORS as error:
                raise CityaheadError(f"Kafka refused the {topology.name} worker: {error!r}") from None
            except RETRIABLE_ERRORS as error:
                if time.monotonic() > connect_deadline and isinstance(error, CityaheadError):
                    raise
                heartbeat.is_ready = False
                log.warning("joining the group anew", job=topology.name, cause=repr(error))
                metrics.REJOINS.labels(topology.name).inc()
                await asyncio.sleep(REJOIN_BACKOFF_S)


async def _run_session(app: App, context: ConsumerGroupContext, heartbeat: health.Heartbeat) -> None:
    settings, listener = context.settings, TaskRebalanceListener(app, context)
    # The assignor keeps its last assignment on its class, which groups must not share.
    assignor = type("Sticky", (StickyPartitionAssignor,), {})
    async with clients.open_consumer(
        settings,
        group_id=context.group_id,
        partition_assignment_strategy=[assignor],
        session_timeout_ms=settings.session_timeout_ms,
        heartbeat_interval_ms=min(1000, settings.session_timeout_ms // 6),
        auto_offset_reset="latest",
        # A group leader whose metadata lacks a new state topic assigns no tasks until its next refresh.
        metadata_max_age_ms=2000,
    ) as consumer:
        try:
            consumer.subscribe([context.state_topic.name], listener=listener)
            while not context.stopping.is_set():
                health.record_heartbeat()
                consumer.pause(*consumer.assignment())
                await asyncio.sleep(POLL_INTERVAL_S)
                with suppress(TimeoutError):  # It reads nothing, but raises errors and counts as a poll.
                    await asyncio.wait_for(consumer.getmany(), 1)
                listener.raise_task_error()
                heartbeat.is_ready = context.stable.is_set()
                with suppress(errors.KafkaError):
                    await context.verify_input()
            if context.tasks:
                await asyncio.wait(context.tasks.values(), timeout=DRAIN_TIMEOUT_S)
        finally:
            consumer.unsubscribe()
            await listener.close_tasks(context.tasks)
