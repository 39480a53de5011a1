"""The aggregated values of the steps that have left the window."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.state.store import StateManager

BLOCK_STEPS = 64
Blocks = dict[int, Array]
"""By `step // BLOCK_STEPS`: [BLOCK_STEPS, entity indices, channels] of float32, with NaN where missing.

A block lacks the entities and channels that were added after it was written.
"""


@dataclass(frozen=True)
class HistorySnapshot:
    """Shares its blocks with the store, which replaces a block instead of changing it."""

    blocks: Blocks
    entity_indices: dict[str, int]
    length: int
    """The number of steps that a sample may read, its context included."""

    def read_steps(self, first_step: int, end_step: int, names: list[str], channel_count: int) -> Array:
        """Return [steps from `first_step` up to `end_step`, names, channel_count]."""
        values = np.full((end_step - first_step, len(names), channel_count), np.nan, np.float32)
        indices = np.array([self.entity_indices.get(name, -1) for name in names], np.int64)
        for block_start in range(first_step - first_step % BLOCK_STEPS, end_step, BLOCK_STEPS):
            if (block := self.blocks.get(block_start // BLOCK_STEPS)) is not None:
                start, end = max(block_start, first_step), min(block_start + BLOCK_STEPS, end_step)
                columns = np.flatnonzero((indices >= 0) & (indices < block.shape[1]))
                stored = block[start - block_start : end - block_start].take(indices[columns], 1)
                values[start - first_step : end - first_step, columns, : block.shape[2]] = stored
        return values


class HistoryStore:
    """The entry `STEP` holds the channel count and that step's frame. Channels are only ever appended."""

    def __init__(self, state: StateManager) -> None:
        self.blocks: Blocks = {}
        self.steps: set[int] = set()
        """Those with a frame."""
        self._dirty_steps: set[int] = set()
        self._is_logged = state.is_logged
        entries, decoder = state.take_entries("history"), msgspec.msgpack.Decoder(tuple[int, bytes])
        while entries:
            key, value = entries.popitem()
            channel_count, data = decoder.decode(value)
            frame = np.frombuffer(data, np.float32).reshape(-1, channel_count)
            number, row = divmod(int(key), BLOCK_STEPS)
            block = self.blocks.get(number)
            if block is None or len(frame) > block.shape[1] or channel_count > block.shape[2]:
                block = self._copy_block(number, frame.shape)
            block[row, : len(frame), :channel_count] = frame
            self.steps.add(int(key))
        state.register_store("history", self)

    def __len__(self) -> int:
        return len(self.steps)

    def _copy_block(self, number: int, frame_shape: tuple[int, ...]) -> Array:
        """Replace the block `number` by a copy that has room for `frame_shape`, and return the copy."""
        old = self.blocks.get(number, np.empty((BLOCK_STEPS, 0, 0), np.float32))
        block = np.full((BLOCK_STEPS, *map(max, old.shape[1:], frame_shape)), np.nan, np.float32)
        block[:, : old.shape[1], : old.shape[2]] = old
        self.blocks[number] = block
        return block

    def _mark_dirty(self, steps: list[int]) -> None:
        if self._is_logged:
            self._dirty_steps.update(steps)

    def get_frame(self, step: int) -> Array:
        """Return a view [entity indices, channels] of `step`, which is in `steps`."""
        frame: Array = self.blocks[step // BLOCK_STEPS][step % BLOCK_STEPS]
        return frame

    def has_values(self, step: int, entity: int, is_channel_selected: Array) -> bool:
        """Return whether the index `entity` has a value at `step` in any of the selected channels."""
        if step not in self.steps or entity >= len(frame := self.get_frame(step)):
            return False
        return not np.isnan(frame[entity][is_channel_selected[: frame.shape[1]]]).all()

    def write_frames(self, steps: Array, frames: Array) -> None:
        """Store the values of `frames` [steps, entity indices, channels] that are not NaN."""
        if not frames.size:
            return
        numbers, rows = np.divmod(steps, BLOCK_STEPS)
        for number in set(numbers.tolist()):
            block, is_in_block = self._copy_block(number, frames.shape[1:]), numbers == number
            cells = rows[is_in_block], slice(frames.shape[1]), slice(frames.shape[2])
            block[cells] = np.where(np.isnan(frames[is_in_block]), block[cells], frames[is_in_block])
        self.steps.update(steps.tolist())
        self._mark_dirty(steps.tolist())

    def evict_blocks(self, newest_step: int, length: int) -> None:
        """Keep at least `length` steps up to `newest_step`.

        It counts blocks instead of measuring their age, so a jump in time deletes nothing.
        """
        max_count = length // BLOCK_STEPS + 3
        if len(self.blocks) > max_count:
            for number in sorted(n for n in self.blocks if n * BLOCK_STEPS <= newest_step)[:-max_count]:
                steps = self.steps.intersection(range(number * BLOCK_STEPS, (number + 1) * BLOCK_STEPS))
                self.steps -= steps
                self._mark_dirty(list(steps))
                del self.blocks[number]

    def delete_entities(self, entities: list[int]) -> None:
        """Delete the values of the indices `entities`."""
        for number, block in self.blocks.items():
            columns = [entity for entity in entities if entity < block.shape[1]]
            if len(rows := np.flatnonzero(~np.isnan(block[:, columns]).all((1, 2)))):
                self._copy_block(number, block.shape[1:])[:, columns] = np.nan
                self._mark_dirty((number * BLOCK_STEPS + rows).tolist())

    def drain_changelog(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield the steps that were written or deleted since the previous call."""
        dirty_steps, self._dirty_steps = self._dirty_steps, set()
        for step in sorted(dirty_steps):
            if step in self.steps:
                frame = self.get_frame(step)
                yield str(step), msgspec.msgpack.encode((frame.shape[1], frame.tobytes()))
            else:
                yield str(step), None
