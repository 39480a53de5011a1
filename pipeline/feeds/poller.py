"""Polls a feed, and commits its readings in one transaction with the record of what has been written."""

import asyncio
import hashlib
import time

import aiohttp
import msgspec
import structlog
from aiokafka.errors import KafkaError, ProducerFenced

from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job
from cityahead.pipeline.feeds.client import FeedClient, FeedError
from cityahead.pipeline.feeds.interfaces import Feed
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.changelog import Checkpoint
from cityahead.pipeline.kafka.topics import ensure_topic, get_default_partition_count
from cityahead.pipeline.kafka.transaction import TransactionWriter
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
RECONNECT_DELAY_S = 5


class _FeedWriter(TransactionWriter):
    def should_commit_group_offsets(self, offsets: dict[int, int]) -> bool:
        """A feed has no consumer group."""
        return False


class Poller:
    def __init__(self, feed: Feed, settings: Settings, interval_s: float | None) -> None:
        """A poll starts `interval_s` or the feed's ttl after the previous one. None means one poll."""
        self._feed, self._settings, self._interval_s = feed, settings, interval_s
        self._name = f"poll.{hashlib.sha256(str(feed.url).encode()).hexdigest()[:12]}"
        self._has_succeeded = False
        self.reading_count = 0

    async def run(self) -> None:
        """An error before the first complete poll ends the command. A later one is logged and retried."""
        async with aiohttp.ClientSession(trust_env=True) as session:
            while True:
                try:
                    return await self._poll_from_stored_state(FeedClient(session))
                except ProducerFenced:
                    raise CityaheadError("another `cityahead poll` has taken over this feed") from None
                except (KafkaError, clients.KafkaUnavailableError) as error:
                    if not self._has_succeeded:
                        raise CityaheadError(f"writing to Kafka failed: {error}") from None
                    log.warning("writing to Kafka failed", error=repr(error))
                    await asyncio.sleep(RECONNECT_DELAY_S)

    async def _poll_from_stored_state(self, client: FeedClient) -> None:
        settings, job = self._settings, find_job("sensor")
        async with clients.open_admin(settings) as admin:
            partition_count = get_default_partition_count(settings, job)
            topic = await ensure_topic(admin, settings, settings.get_topic(job.topic), partition_count)
            state_topic = await ensure_topic(
                admin, settings, settings.get_state_topic(self._name), 1, compact=True
            )
        checkpoint = Checkpoint(input=self._name, partitions=0, offsets={}, version=0)
        async with clients.open_producer(settings, f"{settings.prefix}.{self._name}") as producer:
            writer = _FeedWriter(producer, state_topic, 0, self._name)
            async with clients.open_consumer(settings) as consumer:
                state, _ = await writer.restore_state(consumer, settings)
            while True:
                start_time = time.monotonic()
                try:
                    async for readings in self._feed.read_pages(client, state):
                        if (changes := state.drain_changelog()) or readings:
                            # One partition keeps the order, as in `publish`.
                            writer.buffer.add_records(
                                topic, 0, [(None, msgspec.json.encode(r)) for r in readings]
                            )
                            await writer.commit_transaction(changes, checkpoint)
                            self.reading_count += len(readings)
                except FeedError as error:
                    if not self._has_succeeded:
                        raise
                    log.warning("poll failed", error=str(error))
                else:
                    self._has_succeeded = True
                    log.info("feed polled", topic=topic.name, total_readings=self.reading_count)
                if self._interval_s is None:
                    return
                await asyncio.sleep(start_time + max(self._interval_s, self._feed.ttl_s) - time.monotonic())
