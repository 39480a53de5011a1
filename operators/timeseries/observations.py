"""Raw observations by step, so that a repeat can replace one, and their sums by step, entity and channel."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import align_axis

ENTITY, TIME, SOURCE, VALUES = range(4)
"""The columns of a row of float64. There is one value per channel."""


def hash_names(names: list[str]) -> Array:
    """Return a hash of each of `names` that is exact in float64, and 0 for the empty name."""
    hashes = {name: int.from_bytes(blake2b(name.encode(), digest_size=6).digest()) for name in set(names)}
    return np.fromiter(map((hashes | {"": 0}).__getitem__, names), np.float64, len(names))


class StoredRows(msgspec.Struct, array_like=True, gc=False):
    channels: list[str]
    rows: bytes
    """Without the column `SOURCE`."""
    sources: bytes = b""
    """That column, unless no row has a source."""


class ObservationBuffer:
    """An append-only store. The entry `STEP:NUMBER` holds channel names and the rows of one drain."""

    def __init__(self, state: StateManager, store_name: str, channels: list[str]) -> None:
        self._channels, self._is_logged = channels, state.is_logged
        self.steps: dict[int, list[Array]] = {}
        """Blocks of rows, in order of arrival."""
        self._entry_counts: dict[int, int] = {}
        """The first blocks of a step are each stored as one entry."""
        self._dirty_steps: set[int] = set()
        self._deleted_keys: set[str] = set()
        entries, decoder = state.take_entries(store_name), msgspec.msgpack.Decoder(StoredRows)
        for step, number in sorted(tuple(map(int, key.split(":"))) for key in entries):
            stored = decoder.decode(entries[f"{step}:{number}"])
            rows = np.frombuffer(stored.rows).reshape(-1, SOURCE + len(stored.channels))
            rows = np.insert(rows, SOURCE, np.frombuffer(stored.sources) if stored.sources else 0, 1)
            self.steps.setdefault(step, []).append(self._align_channels(rows, stored.channels))
            self._entry_counts[step] = number + 1
        state.register_store(store_name, self)

    def __len__(self) -> int:
        return sum(self._entry_counts.values())

    def _align_channels(self, rows: Array, names: list[str]) -> Array:
        return np.hstack([rows[:, :VALUES], align_axis(rows[:, VALUES:], 1, names, self._channels)])

    def set_channels(self, channels: list[str]) -> None:
        """Give all rows the value columns `channels`."""
        previous_channels, self._channels = self._channels, channels
        for blocks in self.steps.values():
            blocks[:] = [self._align_channels(rows, previous_channels) for rows in blocks]

    def append_rows(self, steps: Array, rows: Array) -> list[int]:
        """Append each of `rows` to its step in `steps`, and return the distinct steps."""
        if not len(steps):
            return []
        order = np.argsort(steps, kind="stable")
        steps, rows = steps[order], rows[order]
        starts = [0, *(np.flatnonzero(steps[1:] != steps[:-1]) + 1).tolist()]
        changed_steps: list[int] = steps[starts].tolist()
        for step, (start, end) in zip(changed_steps, pairwise([*starts, len(steps)]), strict=True):
            self.steps.setdefault(step, []).append(rows[start:end])
        if self._is_logged:
            self._dirty_steps.update(changed_steps)
        return changed_steps

    def add_steps(self, steps: list[int]) -> None:
        """Buffer each of `steps`, if need be without rows."""
        for step in steps:
            self.steps.setdefault(step, []).append(np.empty((0, VALUES + len(self._channels))))
        if self._is_logged:
            self._dirty_steps.update(steps)

    def get_steps_before(self, end_step: int) -> list[int]:
        """Return the buffered steps before `end_step`, in increasing order."""
        return sorted([step for step in self.steps if step < end_step])

    def gather_rows(self, steps: list[int]) -> tuple[Array, Array]:
        """Return the rows of `steps`, and for each row the index of its step in `steps`."""
        blocks = [(index, rows) for index, step in enumerate(steps) for rows in self.steps.get(step, ())]
        all_rows = np.concatenate(
            [np.empty((0, VALUES + len(self._channels))), *(rows for _, rows in blocks)]
        )
        return all_rows, np.array([index for index, _ in blocks], np.int64).repeat(
            [len(rows) for _, rows in blocks]
        )

    def delete_steps(self, steps: list[int]) -> None:
        """Delete the rows of the buffered `steps`."""
        self._dirty_steps.difference_update(steps)
        for step in steps:
            del self.steps[step]
            if entry_count := self._entry_counts.pop(step, 0):
                self._deleted_keys.update(f"{step}:{number}" for number in range(entry_count))

    def delete_entities(self, entities: list[int]) -> None:
        """Delete the rows of the indices `entities`, and the steps that have no other rows."""
        for step, blocks in list(self.steps.items()):
            rows = np.concatenate(blocks)
            if (is_deleted := np.isin(rows[:, ENTITY], entities)).any():
                self.delete_steps([step])
                self.append_rows(np.full(np.count_nonzero(~is_deleted), step), rows[~is_deleted])

    def drain_changelog(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield the deleted entries, then one new entry for each step with new rows."""
        yield from ((key, None) for key in sorted(self._deleted_keys))
        for step in self._dirty_steps:
            blocks, number = self.steps[step], self._entry_counts.get(step, 0)
            blocks[number:] = [np.concatenate(blocks[number:])]
            self._entry_counts[step] = number + 1
            rows, sources = np.delete(blocks[number], SOURCE, 1), blocks[number][:, SOURCE]
            stored = StoredRows(self._channels, rows.tobytes(), sources.tobytes() if sources.any() else b"")
            yield f"{step}:{number}", msgspec.msgpack.encode(stored)
        self._dirty_steps, self._deleted_keys = set(), set()


class Aggregates(NamedTuple):
    sums: Array
    """[steps, entities, channels], with NaN where there is no observation."""
    counts: Array
    """[steps, entities, channels]"""
    repeat_counts: Array
    """[steps, entities]: the rows of which a later one replaced a value."""
    conflict_counts: Array
    """[steps, entities]: those among them that had a different value."""


def aggregate_observations(
    rows: Array, step_indices: Array, step_count: int, entity_count: int
) -> Aggregates:
    """Sum the result of `gather_rows`. Of one entity's values for a time and source, the last counts."""
    cells, values = step_indices * entity_count + rows[:, ENTITY].astype(np.int64), rows[:, VALUES:]
    shape = (step_count, entity_count, values.shape[1])
    sums = np.full((step_count * entity_count, values.shape[1]), np.nan, np.float32)
    if np.bincount(cells).max(initial=0) <= 1:
        sums[cells], zeros = values, np.zeros(shape[:2], np.int64)
        return Aggregates(sums.reshape(shape), ~np.isnan(sums).reshape(shape), zeros, zeros)
    order = np.lexsort((rows[:, SOURCE], rows[:, TIME], cells))
    cells, values = cells[order], values[order]
    groups = np.diff(rows[order, :VALUES], axis=0, prepend=-1).any(1).cumsum()
    counts = np.zeros(sums.shape, np.int32)
    is_replaced, is_conflicting = np.zeros((2, len(cells)), bool)
    for channel, column in enumerate(values.T):
        valid = np.flatnonzero(~np.isnan(column))
        is_repeat = np.diff(groups[valid]) == 0
        is_replaced[valid[:-1][is_repeat]] = True
        is_conflicting[valid[:-1][is_repeat & (np.diff(column[valid]) != 0)]] = True
        valid = np.delete(valid, np.flatnonzero(is_repeat))
        counts[:, channel] = np.bincount(cells[valid], minlength=len(sums))
        sums[:, channel] = np.bincount(cells[valid], column[valid], len(sums))
    sums[counts == 0] = np.nan
    repeat_counts, conflict_counts = (
        np.bincount(cells[mask], minlength=len(sums)).reshape(shape[:2])
        for mask in (is_replaced, is_conflicting)
    )
    return Aggregates(sums.reshape(shape), counts.reshape(shape), repeat_counts, conflict_counts)
