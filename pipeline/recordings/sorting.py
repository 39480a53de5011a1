"""An external merge sort of event tables by time. Memory grows only with the disorder of the input."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa

from cityahead.operators.events import ABSENT_TIME, LATEST_TIME, Array

MAX_IN_MEMORY_BYTES = 16 << 20
MERGE_ROW_COUNT = 1 << 18
SAMPLE_STRIDE = 1024


class SpillFile:
    """Stores tables to be read back once. Past `MAX_IN_MEMORY_BYTES` they move to an unnamed file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._table_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write_table(self, table: pa.Table) -> None:
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._table_count += 1

    def read_tables(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        return (pa.ipc.open_stream(self._file).read_all() for _ in range(self._table_count))


def get_available_times(table: pa.Table) -> Array:
    """Return `EventBatch.available_time` for an event table."""
    times: Array = table["time"].to_numpy()
    if "issued" in table.column_names:
        issued = table["issued"].fill_null(ABSENT_TIME).to_numpy()
        return np.where(issued == ABSENT_TIME, times, issued)
    return times


def align_tables(tables: Iterable[pa.Table], get_keys: Callable[[pa.Table], Array]) -> Iterator[pa.Table]:
    """Split the sorted `tables` again, so that the rows with one value of `get_keys` are in one table."""
    buffered: list[pa.Table] = []
    for table in tables:
        keys = get_keys(table)
        last_start = int(keys.searchsorted(keys[-1]))
        if last_start or (buffered and get_keys(buffered[-1][:1])[0] != keys[0]):
            yield pa.concat_tables([*buffered, table[:last_start]])
            buffered = []
        buffered.append(table[last_start:])
    if buffered:
        yield pa.concat_tables(buffered)


def _sort_table(table: pa.Table) -> pa.Table:
    """NumPy's stable sort exploits sorted runs, so it is faster here than Arrow's."""
    times = get_available_times(table)
    return table if (times[:-1] <= times[1:]).all() else table.take(np.argsort(times, kind="stable"))


def decode_dictionaries(table: pa.Table) -> pa.Table:
    columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table.columns]
    return pa.table(columns, table.column_names)


def _merge_runs(runs: list[pa.Table]) -> pa.Table:
    """Dictionaries are decoded first, since unifying them would cost their whole size for each slice."""
    if len(runs) == 1:
        return runs[0]
    return _sort_table(decode_dictionaries(pa.concat_tables(runs)))


class ExternalSorter(SpillFile):
    """Write every table, then read them back in time order. The sort is stable."""

    def __init__(self) -> None:
        super().__init__()
        self._start_times: list[int] = []
        self._column_types: dict[str, pa.DataType] = {}
        self._kept_tables: list[pa.Table] = []
        self.row_count = 0

    def write_table(self, table: pa.Table) -> None:
        if len(table):
            super().write_table(table := _sort_table(table))
            self._start_times.append(int(get_available_times(table[:1])[0]))
            self._register_table(table)

    def keep_table(self, table: pa.Table) -> None:
        """Add a small table in memory. Written last, its early rows would keep all later ones in memory."""
        if len(table):
            self._kept_tables.append(_sort_table(table))
            self._register_table(table)

    def _register_table(self, table: pa.Table) -> None:
        self._column_types |= zip(table.column_names, table.schema.types, strict=True)
        self.row_count += len(table)

    def _add_missing_columns(self, table: pa.Table) -> pa.Table:
        """A channel may first appear late in a file."""
        names, types = set(table.column_names), self._column_types
        return pa.table({n: table[n] if n in names else pa.nulls(len(table), t) for n, t in types.items()})

    def read_tables(self) -> Iterator[pa.Table]:
        # For each run, the earliest time of all later runs: rows up to it are final.
        start_times = [0] * len(self._kept_tables) + self._start_times
        watermarks = np.minimum.accumulate([LATEST_TIME, *start_times[::-1]])[-2::-1]
        runs: list[tuple[pa.Table, Array]] = []
        runs_until_merge = 0
        for table, watermark in zip(chain(self._kept_tables, super().read_tables()), watermarks, strict=True):
            runs.append((self._add_missing_columns(table), get_available_times(table)))
            runs_until_merge -= 1
            if runs_until_merge > 0 and watermark < LATEST_TIME:  # A merge for every run would be quadratic.
                continue
            samples = np.sort(np.concatenate([times[::SAMPLE_STRIDE] for _, times in runs]))
            stride = max(MERGE_ROW_COUNT // SAMPLE_STRIDE, 4 * len(runs))
            for end_time in [*samples[samples < watermark][stride::stride], watermark]:
                splits = [(run, times, int(times.searchsorted(end_time, "right"))) for run, times in runs]
                if ready := [run[:end] for run, _, end in splits if end]:
                    yield _merge_runs(ready)
                runs = [(run[end:], times[end:]) for run, times, end in splits if end < len(times)]
            runs_until_merge = len(runs) // 2
