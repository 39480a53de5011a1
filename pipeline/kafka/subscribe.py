"""Reads topics as a `read_committed` consumer."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError

from cityahead.errors import CityaheadError
from cityahead.operators.arrivals.messages import Arrival
from cityahead.operators.interfaces import Job
from cityahead.operators.messages import DeadLetter
from cityahead.pipeline.entity_filter import has_entity
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.topics import get_partition_counts
from cityahead.pipeline.recordings.outputs import get_message_types
from cityahead.pipeline.settings import Settings

MAX_GROUP_BATCH_RECORDS = 100
"""At most this many records are delivered again after a subscriber of a group stops."""


async def list_topic_partitions(settings: Settings, topics: Sequence[str]) -> list[TopicPartition]:
    """Return all partitions of `topics`. Raise `CityaheadError` if a topic does not exist."""
    async with clients.open_admin(settings) as admin:
        partition_counts = await get_partition_counts(admin)
    for topic in topics:
        if topic not in partition_counts:
            raise CityaheadError(f"there is no topic {topic}: check --prefix, or start `cityahead run` first")
    return [
        TopicPartition(topic, partition_id)
        for topic in topics
        for partition_id in range(partition_counts[topic])
    ]


async def _has_reached(consumer: Any, end_offsets: dict[TopicPartition, int]) -> bool:
    return not [p for p in consumer.assignment() if await consumer.position(p) < end_offsets.get(p, 0)]


async def read_topics(
    settings: Settings, topics: Sequence[str], from_start: bool = False, stop_at_end: bool = False
) -> AsyncGenerator[list[Any], None]:
    """Yield lists of aiokafka records from `topics`, each from a single partition.

    `from_start` begins at the log start offsets instead of the end offsets. `stop_at_end` stops at the end
    offsets at the time of the call.
    """
    partitions = await list_topic_partitions(settings, topics)
    async with clients.open_consumer(settings, auto_offset_reset="earliest") as consumer:
        consumer.assign(partitions)
        await (consumer.seek_to_beginning() if from_start else consumer.seek_to_end())
        end_offsets = await consumer.end_offsets(partitions)
        while not (stop_at_end and await _has_reached(consumer, end_offsets)):
            for records in (await consumer.getmany(timeout_ms=100, max_records=10_000)).values():
                yield records


class _AssignmentListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Tells an empty assignment from a pending one."""

    is_assigned = False

    def on_partitions_revoked(self, revoked: object) -> None:
        self.is_assigned = False

    def on_partitions_assigned(self, assigned: object) -> None:
        self.is_assigned = True


async def read_topic_in_group(
    settings: Settings, topic: str, group_id: str, from_start: bool, stop_at_end: bool
) -> AsyncGenerator[list[Any], None]:
    """As `read_topics`, from the offsets of `group_id`. A list is committed when the next is requested."""
    partitions = await list_topic_partitions(settings, [topic])
    options = {
        "group_id": group_id,
        "auto_offset_reset": "earliest" if from_start else "latest",
        "session_timeout_ms": max(6000, settings.session_timeout_ms),  # The brokers' default minimum.
    }
    async with clients.open_consumer(settings, **options) as consumer:
        consumer.subscribe([topic], listener=(listener := _AssignmentListener()))
        end_offsets = await consumer.end_offsets(partitions)
        committed_offsets: dict[TopicPartition, int] = {}
        while not (stop_at_end and listener.is_assigned and await _has_reached(consumer, end_offsets)):
            fetched = await consumer.getmany(timeout_ms=100, max_records=MAX_GROUP_BATCH_RECORDS)
            offsets = {partition: await consumer.position(partition) for partition in consumer.assignment()}
            if fetched:
                yield [record for records in fetched.values() for record in records]
            if offsets and offsets != committed_offsets:
                # After a rebalance the commit fails, and the partition's next owner repeats the records.
                with suppress(CommitFailedError, IllegalStateError):
                    await consumer.commit(offsets)
                    committed_offsets = offsets


@dataclass(frozen=True)
class Subscription:
    """The messages of one output of a job. `cityahead.AsyncClient.subscribe` describes the fields."""

    job: Job
    output: str
    entity: str | None = None
    group: str | None = None
    from_start: bool = False
    stop_at_end: bool = False

    def __post_init__(self) -> None:
        if "entity" not in self.get_message_type().__struct_fields__ and self.entity is not None:
            raise CityaheadError(f"{self.output} have no entity to filter by")

    def get_message_type(self) -> Any:
        types = get_message_types(self.job) | {"bridge.dead-letters": DeadLetter}
        if self.job.name == "destination":
            types["arrivals"] = Arrival
        if self.output not in types:
            raise CityaheadError(
                f"{self.job.name} has no output {self.output!r}: choose from {', '.join(types)}"
            )
        return types[self.output]

    async def read_records(self, settings: Settings) -> AsyncGenerator[list[Any], None]:
        """Yield lists of the selected records that have a value."""
        topic = settings.get_topic(f"{self.job.name}.{self.output}")
        if self.group is None:
            batches = read_topics(settings, [topic], self.from_start, self.stop_at_end)
        else:
            group_id = f"{settings.prefix}.subscribers.{self.group}"
            batches = read_topic_in_group(settings, topic, group_id, self.from_start, self.stop_at_end)
        try:
            async with aclosing(batches):
                async for records in batches:
                    yield [
                        record for record in records if record.value and has_entity(record.value, self.entity)
                    ]
        except KafkaError as error:
            raise CityaheadError(f"reading {topic} failed: {error!r}") from None
