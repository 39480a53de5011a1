"""The dense state of the time series rules: arrays of rows by entities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from cityahead.operators.events import Array
from cityahead.operators.state.store import StateManager

TABLE_STORE = "alert-tables"
ENTITIES_KEY = "entities"


@dataclass
class Table:
    keys: list[str]
    """The changelog key of each row."""
    cells: Array
    """[rows, entities]. A new entity's cells are zero."""


class EntityTables:
    """Tables that share their columns, the sorted `entities`. A drain writes the rows that changed."""

    def __init__(self, state: StateManager) -> None:
        self._logged = state.take_entries(TABLE_STORE)
        self.entities = msgspec.json.decode(self._logged.get(ENTITIES_KEY, b"[]"), type=list[str])
        self.is_dirty = False
        """Whoever changes a cell sets it."""
        self._tables: list[Table] = []
        state.register_store(TABLE_STORE, self)

    def __len__(self) -> int:
        return len(self._logged)

    def open_table(self, name: str, row_names: Sequence[object], dtype: DTypeLike) -> Table:
        """Return a table with its restored rows. The next drain deletes stored rows that nobody opened."""
        keys = [f"{name}:{row_name}" for row_name in row_names]
        table = Table(keys, np.zeros((len(keys), len(self.entities)), dtype))
        for key, row in zip(keys, table.cells, strict=True):
            if key in self._logged:
                row[:] = np.frombuffer(self._logged[key], dtype)
        self._tables.append(table)
        return table

    def set_entities(self, entities: list[str]) -> None:
        """Give every table the columns `entities`, and keep the cells of those that it had."""
        previous_indices = {name: index for index, name in enumerate(self.entities)}
        indices = np.array([previous_indices.get(name, -1) for name in entities], np.intp)
        for table in self._tables:
            zeros = np.zeros((len(table.keys), 1), table.cells.dtype)
            table.cells = np.concatenate([table.cells, zeros], 1).take(indices, 1)
        self.entities = entities

    def clear_column(self, column: int) -> None:
        """Make the cells of one entity those of a new one."""
        for table in self._tables:
            table.cells[:, column] = np.zeros((), table.cells.dtype)

    def drain_changelog(self) -> Iterator[tuple[str, bytes | None]]:
        if not self.is_dirty:
            return
        entries = {ENTITIES_KEY: msgspec.json.encode(self.entities)}
        for table in self._tables:
            entries.update(zip(table.keys, map(np.ndarray.tobytes, table.cells), strict=True))
        logged, self._logged, self.is_dirty = self._logged, entries, False
        yield from ((key, None) for key in logged.keys() - entries.keys())
        yield from ((key, value) for key, value in entries.items() if logged.get(key) != value)
