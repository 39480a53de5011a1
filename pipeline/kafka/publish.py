"""Publishes a recording to a job's input topic."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from cityahead.errors import CityaheadError
from cityahead.operators.events import ABSENT_TIME, LATEST_TIME, SECOND_MS, Array, EventBatch
from cityahead.operators.interfaces import Job
from cityahead.pipeline.batch import InputBatch, Tombstone
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.buffer import ProducerBuffer
from cityahead.pipeline.kafka.partitioner import KEY_HASHES, KeyValue, group_by_partition
from cityahead.pipeline.kafka.topics import ensure_topic, get_default_partition_count
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.capture import CapturedBatch
from cityahead.pipeline.settings import Settings

PACING_INTERVAL_S = 0.01
_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode


def _encode_events(events: EventBatch) -> list[bytes]:
    """Return each event as JSON. A missing value is null, because an event needs at least one channel."""
    messages = to_event_dicts(events)
    for name, column in events.columns.items():
        for row in np.flatnonzero(np.isnan(column)).tolist() if column.dtype.kind == "f" else ():
            messages[row][name] = None
    return list(map(_encode, messages))


class _PublishSchedule:
    """Maps event times to send times, at `speed` times real time.

    The origin is `start_ms`, or the first event time if that is 0. Events up to the origin are sent
    immediately. With `should_shift`, all times are shifted so that the origin is the current time.
    """

    def __init__(self, job: Job, speed: float | None, start_ms: int, should_shift: bool) -> None:
        self._job, self._speed, self._should_shift = job, speed, should_shift
        self._time_fields = [field.name for field in job.schema.fields if field.kind == "time"]
        self._origin_ms = start_ms or None
        self._shift_ms: int | None = None

    def schedule_records(self, batch: InputBatch) -> Iterator[tuple[float | None, list[KeyValue]]]:
        """Yield the records of `batch` in groups, each with its send time in seconds after the start.

        A send time of None means immediately.
        """
        groups = (
            self._encode_captured(batch) if isinstance(batch, CapturedBatch) else self._encode_parts(batch)
        )
        for times, pairs in groups:
            if not self._speed or self._origin_ms is None:
                yield None, pairs
                continue
            intervals = np.maximum(
                -1, (times - self._origin_ms) / SECOND_MS / self._speed // PACING_INTERVAL_S
            )
            starts = np.flatnonzero(np.diff(intervals, prepend=-np.inf)).tolist()
            for start, end in zip(starts, [*starts[1:], len(pairs)], strict=True):
                yield (
                    (intervals[start] * PACING_INTERVAL_S if intervals[start] >= 0 else None),
                    pairs[start:end],
                )

    def _shift_times(self, events: EventBatch) -> EventBatch:
        self._origin_ms = int(events.available_time.min()) if self._origin_ms is None else self._origin_ms
        if not self._should_shift:
            return events
        if self._shift_ms is None:
            self._shift_ms = int(time.time() - self._origin_ms / SECOND_MS) * SECOND_MS
        shifted = {
            name: np.where(events[name] == ABSENT_TIME, ABSENT_TIME, events[name] + self._shift_ms)
            for name in self._time_fields
            if name in events.columns
        }
        return replace(events, columns=events.columns | shifted)

    def _encode_parts(self, batch: InputBatch) -> Iterator[tuple[Array, list[KeyValue]]]:
        """Yield event times and encoded records. Tombstones and rejected records get `ABSENT_TIME`."""
        untimed_pairs: list[KeyValue] = []
        for part in batch.parts:
            if isinstance(part, Tombstone):
                untimed_pairs.append((part.key.encode(errors="surrogateescape"), None))
            elif not isinstance(part, EventBatch):
                untimed_pairs.append(batch.origin(part.record)[1:])
            elif len(part):
                key = self._job.key
                keys = list(map(str.encode, part[key])) if key else [None] * len(part)
                pairs = zip(keys, _encode_events(self._shift_times(part)), strict=True)
                yield (
                    np.append(np.full(len(untimed_pairs), ABSENT_TIME), part.available_time),
                    [*untimed_pairs, *pairs],
                )
                untimed_pairs = []
        if untimed_pairs:
            yield np.full(len(untimed_pairs), ABSENT_TIME), untimed_pairs

    def _encode_captured(self, batch: CapturedBatch) -> Iterator[tuple[Array, list[KeyValue]]]:
        """Yield event times and the captured bytes, which are re-encoded only if times are shifted.

        A record's time is the minimum over itself and all later records, so that it delays none of them.
        """
        pairs: list[KeyValue] = [(record.key, record.value) for record in batch.records]
        times = np.full(len(pairs), LATEST_TIME)
        for part in batch.parts:
            if isinstance(part, EventBatch):
                np.minimum.at(times, part.record, part.available_time)
                shifted = self._shift_times(part)
                record_indices, first_rows = np.unique(
                    part.record if self._should_shift else [], return_index=True
                )
                for index, first_row in zip(record_indices.tolist(), first_rows.tolist(), strict=True):
                    value = _decode(pairs[index][1] or b"")
                    for row, event in enumerate(value if isinstance(value, list) else [value], first_row):
                        event |= {
                            name: int(shifted[name][row])
                            for name in self._time_fields
                            if event.get(name) is not None
                        }
                    pairs[index] = (pairs[index][0], _encode(value))
        due_times = np.minimum.accumulate(times[::-1])[::-1]
        yield np.where(due_times == LATEST_TIME, ABSENT_TIME, due_times), pairs


async def publish(
    settings: Settings,
    job: Job,
    batches: Iterable[InputBatch],
    speed: float | None = None,
    since: int = 0,
    shift: bool = False,
) -> int:
    """Write `batches` to the input topic of `job`, and return the record count.

    `speed` is a multiple of real time, or None for no pacing. Events before `since` (epoch milliseconds) are
    sent immediately. `shift` moves all times so that `since`, or the first event, is the current time.
    Records without a key go to one partition, which keeps their order.
    """
    async with clients.open_admin(settings) as admin:
        partition_count = get_default_partition_count(settings, job)
        topic = await ensure_topic(admin, settings, settings.get_topic(job.topic), partition_count)
    hash_key, record_count = lru_cache(1 << 18)(KEY_HASHES[settings.partitioner]), 0
    schedule, start_time = _PublishSchedule(job, speed, since, shift), None
    try:
        async with clients.open_producer(settings) as producer:
            buffer = ProducerBuffer(producer)
            for batch in batches:
                for due_s, pairs in schedule.schedule_records(batch):
                    if due_s is not None:
                        start_time = start_time or time.monotonic() - due_s
                        await asyncio.sleep(max(0, start_time + due_s - time.monotonic()))
                    for partition, records in group_by_partition(
                        pairs, topic.partition_count, hash_key
                    ).items():
                        buffer.add_records(topic, partition, records)
                    await buffer.flush_records()
                    record_count += len(pairs)
    except MessageSizeTooLargeError:
        raise CityaheadError(
            f"a record after the first {record_count:,} is over "
            f"max.message.bytes={topic.max_message_bytes} of {topic.name}"
        ) from None
    except KafkaError as error:
        raise CityaheadError(
            f"writing to {topic.name} failed after {record_count:,} records: {error!r}"
        ) from None
    return record_count
