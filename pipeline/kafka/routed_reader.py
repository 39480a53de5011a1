"""Reads the records of one task's keys, whichever partitions the producers wrote them to."""

import math
import time
from collections.abc import Sequence
from typing import Any

import structlog
from aiokafka import TopicPartition

from cityahead.errors import CityaheadError
from cityahead.operators.events import LATEST_TIME
from cityahead.pipeline.kafka.changelog import Routing
from cityahead.pipeline.kafka.context import ConsumerGroupContext
from cityahead.pipeline.kafka.key_router import KeyRouter, find_misplaced_records
from cityahead.pipeline.kafka.reader import GetEventTimes, PartitionReader, fill_missing_times

log = structlog.get_logger(__name__)
MERGE_TIMEOUT_S = 600
"""After this time without a misplaced record, a task without lag reads only its own partition again."""


class RoutedReader:
    """While records are misplaced, it merges all partitions by event time and skips other tasks' records.

    Otherwise it reads its own partition, and moves its other offsets over what `InputMonitor` has checked.
    Either way the checkpoint has an offset in every partition, so each record takes effect exactly once.
    """

    def __init__(
        self,
        context: ConsumerGroupContext,
        consumer: Any,
        routing: Routing,
        offsets: dict[int, int],
        get_event_times: GetEventTimes,
    ) -> None:
        """`routing` is updated in place. `offsets` holds the position in every partition."""
        self._context, self._consumer, self._routing = context, consumer, routing
        self._offsets, self._get_event_times = dict(offsets), get_event_times
        self._router = KeyRouter(routing.partitioner, len(offsets))
        self._misplaced_time = -math.inf
        self._log = log.bind(
            job=context.topology.name, unit=routing.partition, partitioner=routing.partitioner
        )
        self._assign_partitions(is_merging=False)

    def _assign_partitions(self, is_merging: bool) -> None:
        """Read on from `_offsets`, and discard what was fetched beyond them."""
        partition_ids = self._offsets if is_merging else [self._routing.partition]
        partitions = [TopicPartition(self._context.input_topic.name, index) for index in partition_ids]
        self._consumer.assign(partitions)
        for partition in partitions:
            self._consumer.seek(partition, self._offsets[partition.partition])
        self._is_merging = is_merging
        self._reader = PartitionReader(
            self._consumer, partitions, lambda records: fill_missing_times(self._get_event_times(records))
        )

    def _start_merging(self) -> None:
        self._log.warning("reading all partitions, because a producer uses another partitioner")
        self._misplaced_time = time.monotonic()
        self._assign_partitions(is_merging=True)

    async def read_records(self, timeout_ms: int) -> list[Any]:
        """Return the task's next records, of which there may be none."""
        await self._select_partitions()
        read = self._reader.read_ready_records if self._is_merging else self._reader.read_records
        records, routing = await read(timeout_ms), self._routing
        task_ids = self._router.route_records(records) if records else []
        if misplaced := find_misplaced_records(records, task_ids):
            if not self._is_merging:
                self._start_merging()
                return await self.read_records(timeout_ms)
            self._misplaced_time = time.monotonic()
            end_offsets = [record.offset + 1 for record in misplaced if record.partition == routing.partition]
            routing.misplaced_end_offset = max([routing.misplaced_end_offset, *end_offsets])
        self._offsets |= await self._reader.get_next_offsets()
        records = [r for r, task_id in zip(records, task_ids, strict=True) if task_id == routing.partition]
        return _sort_by_key_time(records, self._get_event_times(records)) if self._is_merging else records

    async def _select_partitions(self) -> None:
        monitor = self._context.input_monitor
        if any(peer.partitioner != self._routing.partitioner for peer in monitor.routings.values()):
            raise CityaheadError(
                "the tasks were started with different values of the setting partitioner: give all workers "
                f"the same one, and run `{self._context.topology.reset_command}`"
            )
        peer_ranges = {i: r for i, r in monitor.checked_ranges.items() if i != self._routing.partition}
        if any(checked.misplaced_end_offset > self._offsets[i] for i, checked in peer_ranges.items()):
            if not self._is_merging:
                self._start_merging()
        elif not self._is_merging:
            self._offsets |= {i: max(self._offsets[i], r.end_offset) for i, r in peer_ranges.items()}
        elif time.monotonic() - self._misplaced_time > MERGE_TIMEOUT_S and not await self.has_lag():
            self._log.info("reading only its own partition again")
            self._assign_partitions(is_merging=False)

    async def get_next_offsets(self) -> dict[int, int]:
        return dict(self._offsets)

    async def get_end_offsets(self) -> dict[int, int]:
        """Return that of the task's own partition, so that the lags of all tasks add up."""
        return {self._routing.partition: (await self._reader.get_end_offsets())[self._routing.partition]}

    async def has_lag(self) -> bool:
        return await self._reader.has_lag()

    async def is_caught_up(self) -> bool:
        return await self._reader.is_caught_up()


def _sort_by_key_time(records: list[Any], times: Sequence[int]) -> list[Any]:
    """Order each key's records by event time across partitions, and by offset within a partition."""
    max_times: dict[tuple[int, bytes | None], int] = {}
    sort_keys = []
    for record, event_time in zip(records, times, strict=True):
        stream = record.partition, record.key
        max_times[stream] = max(max_times.get(stream, 0), 0 if event_time == LATEST_TIME else event_time)
        sort_keys.append(max_times[stream])
    return [records[index] for index in sorted(range(len(records)), key=sort_keys.__getitem__)]
