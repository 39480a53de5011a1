"""Reads one partition in its own order, or several merged by event time."""

from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from aiokafka import TopicPartition

from cityahead.operators.events import LATEST_TIME, Array
from cityahead.pipeline.health import record_heartbeat

MAX_BATCH_BYTES = 512 * 1024
MAX_BATCH_RECORDS = 2048
MAX_BUFFERED_RECORDS = 4096
LOOKAHEAD_RECORDS = 16
"""A partition's time is the minimum over this many records, so that one wrong clock cannot advance it."""
MAX_SCAN_RECORDS = 20_000

GetEventTimes = Callable[[Sequence[Any]], Sequence[int]]
"""Returns each consumer record's event time, or `LATEST_TIME` if it has none."""


def fill_missing_times(times: Sequence[int] | Array) -> list[int]:
    """Replace each `LATEST_TIME` by the previous time, or 0, so that a merge does not delay its record."""
    padded = np.append(0, times).astype(np.int64)
    timed_indices = np.maximum.accumulate(np.where(padded < LATEST_TIME, np.arange(len(padded)), 0))
    filled: list[int] = padded[timed_indices[1:]].tolist()
    return filled


async def read_until(consumer: Any, end_offsets: Mapping[TopicPartition, int]) -> AsyncIterator[list[Any]]:
    """Yield records, one partition's at a time, until `consumer` has reached all of `end_offsets`."""
    while any([await consumer.position(partition) < end for partition, end in end_offsets.items()]):
        for records in (await consumer.getmany(timeout_ms=100, max_records=MAX_SCAN_RECORDS)).values():
            yield records
        record_heartbeat()


class PartitionReader:
    """`consumer` is assigned `partitions`, and positioned in each."""

    def __init__(
        self,
        consumer: Any,
        partitions: Sequence[TopicPartition],
        get_event_times: GetEventTimes | None = None,
    ) -> None:
        self._consumer = consumer
        self._get_event_times = get_event_times if len(partitions) > 1 else None
        self._buffers: dict[TopicPartition, list[Any]] = {partition: [] for partition in partitions}
        self._times: dict[TopicPartition, list[int]] = {partition: [] for partition in partitions}
        self._ready: list[Any] = []
        self._end_offsets: dict[TopicPartition, int] = {}

    async def read_records(self, timeout_ms: int) -> list[Any]:
        """Return the next batch, which is empty if no record is ready within `timeout_ms`."""
        if not self._ready:
            await self._fetch_records(timeout_ms)
        head = self._ready[:MAX_BATCH_RECORDS]
        cumulative_bytes = list(accumulate([record.serialized_value_size for record in head]))
        record_count = max(1, bisect_right(cumulative_bytes, MAX_BATCH_BYTES))
        del self._ready[:record_count]
        return head[:record_count]

    async def read_ready_records(self, timeout_ms: int) -> list[Any]:
        """As `read_records`, but a batch is not limited to `MAX_BATCH_RECORDS` and `MAX_BATCH_BYTES`."""
        records = await self.read_records(timeout_ms) + self._ready
        self._ready = []
        return records

    async def _fetch_records(self, timeout_ms: int) -> None:
        if not self._get_event_times:
            fetched = await self._consumer.getmany(timeout_ms=timeout_ms, max_records=MAX_BATCH_RECORDS)
            for records in fetched.values():
                self._ready += records
            return
        if fetchable := [p for p, buffer in self._buffers.items() if len(buffer) < MAX_BUFFERED_RECORDS]:
            self._consumer.pause(*self._buffers.keys() - fetchable)
            self._consumer.resume(*fetchable)
            for partition, records in (await self._consumer.getmany(timeout_ms=timeout_ms)).items():
                self._buffers[partition] += records
                self._times[partition] += self._get_event_times(records)
        if any(self._buffers.values()):
            self._merge_buffers(await self._find_lagging_partitions())

    async def _find_lagging_partitions(self) -> list[TopicPartition]:
        """Return those with records left to fetch. That a partition has none is always confirmed anew."""
        positions = {partition: await self._consumer.position(partition) for partition in self._buffers}
        if any(position >= self._end_offsets.get(p, 0) for p, position in positions.items()):
            self._end_offsets = await self._consumer.end_offsets(list(positions))
        return [p for p, position in positions.items() if position < self._end_offsets[p]]

    def _merge_buffers(self, lagging: list[TopicPartition]) -> None:
        if any(len(self._times[partition]) < LOOKAHEAD_RECORDS for partition in lagging):
            return
        max_time = min((min(self._times[p][-LOOKAHEAD_RECORDS:]) for p in lagging), default=np.inf)
        records, sort_keys = [], []
        for partition, times in self._times.items():
            # A record is ready as soon as any later one of its partition is.
            ready_times = np.minimum.accumulate(np.array(times[::-1], np.int64))[::-1]
            record_count = ready_times.searchsorted(max_time, "right")
            records += self._buffers[partition][:record_count]
            sort_keys.append(ready_times[:record_count])
            del times[:record_count], self._buffers[partition][:record_count]
        self._ready = [records[i] for i in np.argsort(np.concatenate(sort_keys), kind="stable").tolist()]

    async def get_next_offsets(self) -> dict[int, int]:
        """Return, by partition, the offset after the records that `read_records` has returned."""
        offsets = {
            partition.partition: buffer[0].offset if buffer else await self._consumer.position(partition)
            for partition, buffer in self._buffers.items()
        }
        return offsets | {record.partition: record.offset for record in reversed(self._ready)}

    async def get_end_offsets(self) -> dict[int, int]:
        end_offsets = await self._consumer.end_offsets(list(self._buffers))
        return {partition.partition: offset for partition, offset in end_offsets.items()}

    async def has_lag(self) -> bool:
        """Return whether committed records are known to be waiting, without asking the brokers."""
        if self._ready or any(self._buffers.values()):
            return True
        for partition in self._buffers:
            if await self._consumer.position(partition) < (self._consumer.last_stable_offset(partition) or 0):
                return True
        return False

    async def is_caught_up(self) -> bool:
        """Ask the brokers. A producer's open transaction counts as records that are still to come."""
        self._end_offsets = {}
        offsets = await self.get_next_offsets()
        has_read_all = all((self._consumer.highwater(p) or 0) <= offsets[p.partition] for p in self._buffers)
        return has_read_all and not await self._find_lagging_partitions()
