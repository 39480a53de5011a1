"""Station names as small integers."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import Array
from cityahead.operators.state.store import KeyValueStore


class StationVocabulary:
    """Numbers a task's stations from 1, in `store`. Index 0 is no station, and a free index has no name."""

    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self._load_names()

    def __len__(self) -> int:
        return len(self._indices)

    def _load_names(self) -> None:
        stored = self._store.values
        names = ["", *(stored[str(index)].decode() for index in range(1, len(stored) + 1))]
        self._indices = {name: index for index, name in enumerate(names) if name}
        self._free_indices = [index for index in range(len(names) - 1, 0, -1) if not names[index]]
        self.names: pa.StringArray = pa.array(names, pa.string())
        """By index. A change replaces the array."""

    def find_indices(self, names: Sequence[str]) -> Array:
        """Return the index of each of `names`, or 0 if it is missing."""
        return np.fromiter(map(self._indices.get, names, repeat(0)), np.int32, len(names))

    def encode_names(self, names: Sequence[str]) -> Array:
        """Return the index of each of `names`, after adding those that are missing."""
        if (indices := self.find_indices(names)).all():
            return indices
        new_names = [name for name in dict.fromkeys(names) if name not in self._indices]
        for name in new_names:
            self._indices[name] = self._free_indices.pop() if self._free_indices else len(self._store) + 1
            self._store.put(str(self._indices[name]), name.encode())
        positions = np.arange(len(self._store) + 1)
        positions[self.find_indices(new_names)] = len(self.names) + np.arange(len(new_names))
        self.names = pa.concat_arrays([self.names, pa.array(new_names, pa.string())]).take(positions)
        return self.find_indices(names)

    def free_indices(self, indices: Array) -> None:
        """Delete the names at `indices`, to which nothing may refer."""
        for index in indices.tolist():
            self._store.put(str(index), b"")
        self._load_names()


class ModelStations:
    """Numbers stations as a model's tensors do: its own from 1, then those that only the task has."""

    def __init__(self, names: Sequence[str]) -> None:
        self._model_names = pa.array(["", *names], pa.string())
        self._task_names: pa.StringArray | None = None

    def map_stations(self, task_names: pa.StringArray) -> tuple[Array, pa.StringArray]:
        """Return the tensor index of each of `task_names`, and the name of each tensor index."""
        if task_names is not self._task_names:
            indices = np.array(pc.index_in(task_names, self._model_names).fill_null(-1), np.int32)
            unknown = np.flatnonzero(indices < 0)
            indices[unknown] = len(self._model_names) + np.arange(len(unknown))
            self._mapping = indices, pa.concat_arrays([self._model_names, task_names.take(unknown)])
            self._task_names = task_names
        return self._mapping
