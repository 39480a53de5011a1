"""Erases cards from the destination job's state, and waits until every task has committed that."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import GroupAuthorizationFailedError, KafkaError

from cityahead.errors import CityaheadError
from cityahead.operators.events import MAX_ID_LENGTH
from cityahead.operators.registry import find_job
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.key_router import BROADCAST_HEADER
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata, describe_topic
from cityahead.pipeline.settings import Settings

POLL_INTERVAL_S = 0.2


async def erase_cards(settings: Settings, cards: Sequence[str], timeout_s: float = 60) -> int:
    """Write a null value for each of `cards` to every partition. Return the number of tasks that confirmed.

    Raise `CityaheadError` unless all confirm within `timeout_s`. No error holds a card id.
    """
    keys, job = _encode_cards(cards), find_job("destination")
    async with clients.open_admin(settings) as admin:
        topic_name = settings.get_topic(job.topic)
        if not (topic := await describe_topic(admin, topic_name, read_config=False)):
            raise CityaheadError(f"there is no topic {topic_name}: check --prefix")
        try:
            last_offsets = await _write_tombstones(settings, topic, keys)
        except KafkaError as error:
            raise CityaheadError(f"writing to {topic_name} failed ({type(error).__name__})") from None
        pending_count = await _wait_for_commits(
            admin, f"{settings.prefix}.{job.name}", last_offsets, timeout_s
        )
    if pending_count:
        raise CityaheadError(
            f"{pending_count} of {topic.partition_count} tasks did not confirm within {timeout_s:g} s: "
            f"the erasure is in {topic_name}, and takes effect when `cityahead run {job.name}` reads it"
        )
    return topic.partition_count


def _encode_cards(cards: Sequence[str]) -> list[bytes]:
    if isinstance(cards, str) or not cards:
        raise CityaheadError("cards must be a list of at least one card id")
    for number, card in enumerate(cards, start=1):
        if not isinstance(card, str) or not 0 < len(card) <= MAX_ID_LENGTH:
            raise CityaheadError(f"card {number} is not a string of 1 to {MAX_ID_LENGTH} characters")
    return [card.encode(errors="surrogateescape") for card in dict.fromkeys(cards)]


async def _write_tombstones(
    settings: Settings, topic: TopicMetadata, keys: list[bytes]
) -> dict[TopicPartition, int]:
    """Return the last offset written in each partition. One timestamp marks the copies as one erasure."""
    timestamp_ms = int(time.time() * 1000)
    async with clients.open_producer(settings) as producer:
        sends = [
            await producer.send(topic.name, None, key, partition, timestamp_ms, [BROADCAST_HEADER])
            for partition in range(topic.partition_count)
            for key in keys
        ]
        return {written.topic_partition: written.offset for written in await asyncio.gather(*sends)}


async def _wait_for_commits(
    admin: Any, group_id: str, last_offsets: dict[TopicPartition, int], timeout_s: float
) -> int:
    """Return the number of partitions whose group offset has not passed `last_offsets` after `timeout_s`."""
    pending = list(last_offsets)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while pending:
                await asyncio.sleep(POLL_INTERVAL_S)
                try:
                    committed = await admin.list_consumer_group_offsets(group_id, partitions=pending)
                except GroupAuthorizationFailedError:
                    raise CityaheadError(
                        f"the erasure is written; to confirm it, allow this user Describe on group {group_id}"
                    ) from None
                except KafkaError:
                    continue  # The group's coordinator is moving.
                pending = [p for p in pending if p not in committed or committed[p].offset <= last_offsets[p]]
    return len(pending)
