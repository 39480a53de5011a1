"""Reads the output topics into the dashboard state, and the workers' group offsets for throughput and lag.

It joins no consumer group and commits no offsets, so it cannot block a worker.
"""

import asyncio
import time
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from cityahead.errors import CityaheadError
from cityahead.pipeline.dashboard.message_log import StorageError
from cityahead.pipeline.dashboard.state import OUTPUTS, SAMPLE_INTERVAL_S, DashboardState, JobState
from cityahead.pipeline.explanations.requests import WorkerExplainer
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.topics import get_partition_counts
from cityahead.pipeline.settings import Settings

MAX_LAG_IN_BACKLOGS = 10
"""If a partition's lag exceeds this multiple of `View.backlog`, the reader seeks to the newest messages."""
UNSKIPPED_OUTPUTS = ("scores", "alerts", "dead-letters")
"""These outputs are read in full, from the log start offset."""


class TopicReader:
    def __init__(self, state: DashboardState, settings: Settings) -> None:
        self._state, self._settings = state, settings
        self._outputs = {
            settings.get_topic(f"{job}.{output}"): (job_state, output)
            for job, job_state in state.jobs.items()
            for output in OUTPUTS
        }
        for job, job_state in state.jobs.items():
            job_state.explanations.explainer = WorkerExplainer(settings, job)
        self._positions: dict[TopicPartition, int] = {}
        self._catch_up_offsets: dict[TopicPartition, int] | None = None
        """The end offsets at the time of the connection that have not been reached."""
        self._was_connected = False

    async def run(self) -> None:
        """Read until cancelled. Raise if the first connection fails, and retry after later failures."""
        while True:
            try:
                async with (
                    clients.open_admin(self._settings) as admin,
                    clients.open_consumer(self._settings, auto_offset_reset="earliest") as consumer,
                ):
                    self._was_connected, self._catch_up_offsets = True, None
                    await self._poll_topics(admin, consumer)
            except (CityaheadError, KafkaError, OSError) as error:
                if not self._was_connected or isinstance(error, StorageError):
                    raise
                cause = error if isinstance(error, CityaheadError) else type(error).__name__
                self._state.notice = f"Not reading from Kafka ({cause}). Trying again."
                for job_state in self._state.jobs.values():
                    job_state.mark_disconnected()
                await asyncio.sleep(SAMPLE_INTERVAL_S)

    async def _poll_topics(self, admin: Any, consumer: Any) -> None:
        while True:
            async with asyncio.timeout(self._settings.connect_timeout_ms / 1000):
                partition_counts = await get_partition_counts(admin)
                await self._assign_partitions(consumer, partition_counts)
                for job_state in self._state.jobs.values():
                    await self._measure_lag(admin, consumer, job_state, partition_counts)
            await self._update_phases(consumer)
            if not consumer.assignment():
                self._state.notice = (
                    f"No output topic begins with “{self._settings.prefix}.” yet: "
                    "start cityahead run, or check --prefix."
                )
                await asyncio.sleep(SAMPLE_INTERVAL_S)
                continue
            self._state.notice = ""
            deadline = time.monotonic() + SAMPLE_INTERVAL_S
            while time.monotonic() < deadline:
                for partition, records in (await consumer.getmany(timeout_ms=100, max_records=2000)).items():
                    job_state, output = self._outputs[partition.topic]
                    job_state.add_messages(output, [record.value or b"" for record in records])
                    self._positions[partition] = records[-1].offset + 1
                if self._catch_up_offsets:
                    await self._update_phases(consumer)
                await asyncio.sleep(0)

    async def _update_phases(self, consumer: Any) -> None:
        async with asyncio.timeout(self._settings.connect_timeout_ms / 1000):
            self._catch_up_offsets = {
                partition: offset
                for partition, offset in (self._catch_up_offsets or {}).items()
                if partition in consumer.assignment() and await consumer.position(partition) < offset
            }
        lagging = [self._outputs[partition.topic][0] for partition in self._catch_up_offsets]
        for job_state in self._state.jobs.values():
            job_state.phase = "catching_up" if job_state in lagging else "ready"

    async def _assign_partitions(self, consumer: Any, partition_counts: dict[str, int]) -> None:
        partitions = [p for topic in self._outputs for p in _list_partitions(topic, partition_counts)]
        if not partitions:
            consumer.unsubscribe()
            return
        start_offsets, end_offsets = (
            await consumer.beginning_offsets(partitions),
            await consumer.end_offsets(partitions),
        )
        if self._catch_up_offsets is None:
            self._catch_up_offsets = end_offsets
        if is_assignment_changed := set(partitions) != consumer.assignment():
            consumer.assign(partitions)
        for partition in partitions:
            job_state, output = self._outputs[partition.topic]
            start, end = start_offsets[partition], end_offsets[partition]
            previous_position = position = self._positions.get(partition)
            if position is None or end - position > MAX_LAG_IN_BACKLOGS * job_state.view.backlog:
                position = (
                    (position or start)
                    if output in UNSKIPPED_OUTPUTS
                    else max(start, end - job_state.view.backlog)
                )
            if is_assignment_changed or position != previous_position:
                consumer.seek(partition, position)
                self._positions[partition] = position

    async def _measure_lag(
        self, admin: Any, consumer: Any, job_state: JobState, partition_counts: dict[str, int]
    ) -> None:
        job_state.lag = None
        if not (
            partitions := _list_partitions(self._settings.get_topic(job_state.job.topic), partition_counts)
        ):
            return
        try:
            group_offsets = await admin.list_consumer_group_offsets(
                f"{self._settings.prefix}.{job_state.job.name}"
            )
        except KafkaError:  # No coordinator yet, or this user may not describe the group.
            return
        start_offsets, end_offsets = (
            await consumer.beginning_offsets(partitions),
            await consumer.end_offsets(partitions),
        )
        committed = {
            p: max(start_offsets[p], group_offsets[p].offset if p in group_offsets else 0) for p in partitions
        }
        job_state.record_progress(
            sum(committed.values()), sum(max(0, end_offsets[p] - committed[p]) for p in partitions)
        )


def _list_partitions(topic: str, partition_counts: dict[str, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, partition_id) for partition_id in range(partition_counts.get(topic, 0))]
