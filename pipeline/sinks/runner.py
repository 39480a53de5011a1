"""The loop of a sink: read, convert, and commit the rows together with the offsets."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from aiokafka.errors import KafkaError

from cityahead.errors import CityaheadError
from cityahead.operators.events import DAY_MS, SECOND_MS
from cityahead.operators.interfaces import Job
from cityahead.pipeline import health
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.job_topology import get_event_times
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.reader import PartitionReader
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata, describe_topic
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.sinks import rows
from cityahead.pipeline.sinks.batch import SinkBatch
from cityahead.pipeline.sinks.source import open_reader
from cityahead.pipeline.sinks.store import Checkpoint, Store, TopicPosition

log = structlog.get_logger(__name__)
POLL_INTERVAL_S = 0.05
TOPIC_CHECK_INTERVAL_S = 5
Readers = dict[TopicMetadata, PartitionReader]


@dataclass(frozen=True)
class SinkOptions:
    is_archive: bool = False
    """Whether to write the input records instead of the outputs."""
    includes_cards: bool = False
    flush_s: float | None = None
    stop_at_end: bool = False
    should_skip_lost: bool = False


class SinkRunner:
    def __init__(self, settings: Settings, job: Job, store: Store, options: SinkOptions) -> None:
        self._settings, self._job, self._store, self._options = settings, job, store, options
        self._input_topic = settings.get_topic(job.topic)
        self._checkpoint = store.read_checkpoint() or Checkpoint(settings.prefix)
        if self._checkpoint.prefix != settings.prefix:
            raise CityaheadError(f"--to holds the prefix {self._checkpoint.prefix}, not {settings.prefix}")
        self._converters = self._select_converters()
        self.row_counts = Counter[str]()

    def _select_converters(self) -> dict[str, rows.Converter | None]:
        """Return the converter of each topic, which is None for one that is only read for its erasures."""
        job, get_topic = self._job, self._settings.get_topic
        if self._options.is_archive:
            return {self._input_topic: rows.convert_inputs}
        converters: dict[str, rows.Converter | None] = {
            get_topic(f"{job.name}.scores"): rows.convert_scores,
            get_topic(f"{job.name}.alerts"): rows.convert_alerts,
        }
        if self._options.includes_cards or not job.supports_tombstones:
            converters[get_topic(f"{job.name}.predictions")] = rows.PREDICTION_CONVERTERS[job.prediction]
        # Once card-level rows were written, erasures are applied with or without --cards.
        if self._options.includes_cards or self._input_topic in self._checkpoint.topics:
            converters[self._input_topic] = None
        return converters

    async def run(self, stopping: asyncio.Event) -> None:
        """Copy until `stopping` is set, or with `stop_at_end` until the topics' current ends."""
        try:
            async with clients.open_admin(self._settings) as admin:
                while not stopping.is_set():
                    await self._copy_topics(admin, stopping)
        except KafkaError as error:
            raise CityaheadError(f"reading from Kafka failed: {error!r}") from None

    async def _describe_topics(self, admin: Any) -> list[TopicMetadata]:
        topics = [await describe_topic(admin, name, read_config=False) for name in self._converters]
        if not any(topics):
            raise CityaheadError(
                f"there is no topic {next(iter(self._converters))}: "
                "check --prefix, or start `cityahead run` first"
            )
        return [topic for topic in topics if topic]

    async def _open_readers(self, stack: AsyncExitStack, topics: list[TopicMetadata]) -> Readers:
        # An archive is in event-time order, as `record` writes it.
        get_times = partial(get_event_times, JsonDecoder(self._job, self._job.schema, check_keys=False))
        return {
            topic: await open_reader(
                stack,
                self._settings,
                topic,
                self._checkpoint.topics.get(topic.name),
                get_times if self._options.is_archive else None,
                self._options.should_skip_lost,
            )
            for topic in topics
        }

    async def _copy_topics(self, admin: Any, stopping: asyncio.Event) -> None:
        """Return when `stopping` is set, or when a topic has appeared or changed."""
        topics, batch, check_time = await self._describe_topics(admin), SinkBatch(), time.monotonic()
        flush_s = self._store.default_flush_s if self._options.flush_s is None else self._options.flush_s
        async with AsyncExitStack() as stack:
            heartbeat = stack.enter_context(health.register_heartbeat("sink"))
            readers = await self._open_readers(stack, topics)
            end_offsets = {reader: await reader.get_end_offsets() for reader in readers.values()}
            heartbeat.is_ready = True
            log.info("copying", topics=[topic.name for topic in topics])
            while not stopping.is_set():
                await asyncio.sleep(0 if await self._read_records(readers, batch) else POLL_INTERVAL_S)
                health.record_heartbeat()
                if self._options.stop_at_end and await _has_reached(end_offsets):
                    stopping.set()
                elif batch.is_due(flush_s):
                    await self._commit_batch(readers, batch)
                    batch = SinkBatch()
                if time.monotonic() - check_time > TOPIC_CHECK_INTERVAL_S:
                    if await self._describe_topics(admin) != topics:
                        break
                    check_time = time.monotonic()
            await self._commit_batch(readers, batch)

    async def _read_records(self, readers: Readers, batch: SinkBatch) -> bool:
        """Add what each reader has fetched to `batch`, and return whether there was any."""
        has_records = False
        for topic, reader in readers.items():
            if records := await reader.read_records(0):
                has_records = True
                if convert := self._converters[topic.name]:
                    batch.add_records(records, convert)
                if topic.name == self._input_topic and self._job.supports_tombstones:
                    batch.add_erasures(records)
        return has_records

    async def _commit_batch(self, readers: Readers, batch: SinkBatch) -> None:
        positions = self._checkpoint.topics | {
            topic.name: TopicPosition(topic.topic_id, await reader.get_next_offsets())
            for topic, reader in readers.items()
        }
        # A record that an erasure covers may wait in the input topic, and then in the output topic.
        min_time_ms = time.time() * SECOND_MS - 2 * self._settings.retention_days * DAY_MS
        erasure_times = dict(self._checkpoint.erasure_times)
        tables = batch.build_tables(erasure_times)
        erasure_times = {
            digest: time_ms for digest, time_ms in erasure_times.items() if time_ms > min_time_ms
        }
        checkpoint = Checkpoint(self._settings.prefix, positions, erasure_times)
        if checkpoint != self._checkpoint:
            await asyncio.to_thread(self._store.commit_tables, tables, batch.erasures, checkpoint)
            self._checkpoint = checkpoint
            self.row_counts.update({name: len(table) for name, table in tables.items()})


async def _has_reached(end_offsets: dict[PartitionReader, dict[int, int]]) -> bool:
    for reader, offsets in end_offsets.items():
        if any(
            offset < offsets[partition] for partition, offset in (await reader.get_next_offsets()).items()
        ):
            return False
    return True
