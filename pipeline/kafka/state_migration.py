"""Moves each key's state to the task that it is routed to.

Release 0.1.0 stored a key in the task of whichever partition held its records. Each task copies its keys
from the other state partitions, and deletes foreign keys once every task has committed its copy.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from aiokafka import TopicPartition

from cityahead.operators.interfaces import StateMigration
from cityahead.pipeline.health import record_heartbeat
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.changelog import CHECKPOINT_KEY, parse_checkpoint
from cityahead.pipeline.kafka.context import ConsumerGroupContext
from cityahead.pipeline.kafka.input_monitor import POLL_INTERVAL_S
from cityahead.pipeline.kafka.key_router import KeyRouter
from cityahead.pipeline.kafka.reader import read_until

Entries = dict[bytes, bytes]


class CopiedState(NamedTuple):
    changes: Entries
    offsets: dict[int, int]
    """For each other partition that has state, the offset up to which `changes` has its records' effect."""
    has_foreign_entries: bool


class StateMigrator:
    def __init__(
        self, context: ConsumerGroupContext, migration: StateMigration, router: KeyRouter, task_id: int
    ) -> None:
        self._context, self._migration, self._router, self._task_id = context, migration, router, task_id

    async def copy_own_entries(self) -> CopiedState:
        """Return what the other tasks have stored of this task's keys."""
        changes, offsets = Entries(), dict[int, int]()
        if self._router.task_count == 1:
            return CopiedState(changes, offsets, False)
        async with self._open_consumers() as consumers:
            target = await self._read_entries(*consumers, self._task_id)
            has_foreign_entries = bool(self._find_foreign_keys(target))
            for peer_id in set(range(self._router.task_count)) - {self._task_id}:
                source = await self._read_entries(*consumers, peer_id)
                if CHECKPOINT_KEY not in source:
                    continue
                checkpoint = parse_checkpoint(source[CHECKPOINT_KEY])
                routing = checkpoint.routing
                offsets[peer_id] = routing.start_offset if routing else checkpoint.offsets[peer_id]
                for key in self._find_foreign_keys(source):
                    del source[key]
                merged = self._migration.merge_entries(target, source)
                target |= merged
                changes |= merged
        return CopiedState(changes, offsets, has_foreign_entries)

    async def release_foreign_entries(self) -> list[bytes]:
        """Wait until every task has committed its copy. Return the keys of the entries to delete."""
        monitor = self._context.input_monitor
        while len(monitor.routings) < self._router.task_count:
            record_heartbeat()
            await asyncio.sleep(POLL_INTERVAL_S)
            await monitor.read_group_offsets()
        async with self._open_consumers() as consumers:
            return self._find_foreign_keys(await self._read_entries(*consumers, self._task_id))

    @asynccontextmanager
    async def _open_consumers(self) -> AsyncIterator[tuple[Any, Any]]:
        async with (
            clients.open_consumer(self._context.settings) as committed,
            clients.open_consumer(self._context.settings, isolation_level="read_uncommitted") as uncommitted,
        ):
            yield committed, uncommitted

    async def _read_entries(self, committed: Any, uncommitted: Any, task_id: int) -> Entries:
        """Read up to the high watermark, which waits for the outcome of a transaction that is open."""
        partition, entries = TopicPartition(self._context.state_topic.name, task_id), Entries()
        committed.assign([partition])
        await committed.seek_to_beginning()
        async for records in read_until(committed, await uncommitted.end_offsets([partition])):
            for record in records:
                if record.value is None:
                    entries.pop(record.key, None)
                else:
                    entries[record.key] = record.value
        return entries

    def _find_foreign_keys(self, entries: Entries) -> list[bytes]:
        """Return the keys of the `entries` whose entity is routed to another task."""
        entities = {key: entity for key in entries if (entity := self._migration.get_entity(key))}
        task_ids = self._router.route_keys(list(entities.values()))
        return [key for key, task_id in zip(entities, task_ids, strict=True) if task_id != self._task_id]
