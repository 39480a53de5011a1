"""Groups the event tables of the flow and sensor jobs, whose float columns are channels."""

import numpy as np
import pyarrow as pa

from cityahead.operators.events import ABSENT_TIME, Array
from cityahead.pipeline.recordings.rows import ROW_NUMBER


def get_channel_names(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if field.type == pa.float64()]


def get_key_names(table: pa.Table) -> list[str]:
    """Return the columns that identify a value, such as the entity, `source` and `time`."""
    return [field.name for field in table.schema if field.type != pa.float64() and field.name != ROW_NUMBER]


def _encode_column(column: pa.ChunkedArray) -> Array:
    """Small codes let NumPy use a radix sort."""
    column = column.fill_null("" if column.type == pa.string() else ABSENT_TIME)
    encoded = column.combine_chunks().dictionary_encode()
    return np.asarray(encoded.indices).astype(np.min_scalar_type(len(encoded.dictionary)))


class SeriesGroups:
    """The rows of a time-ordered table, by series and then by time. A group is one series at one time."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        codes = [_encode_column(table[name]) for name in get_key_names(table) if name != "time"]
        time_codes = _encode_column(table["time"])
        self.order = np.lexsort([time_codes, *codes])
        """The sort is stable, so a group keeps its file order."""
        is_series_start = np.any([np.diff(code[self.order], prepend=-1) != 0 for code in codes], axis=0)
        self.starts = np.flatnonzero(is_series_start | (np.diff(time_codes[self.order], prepend=-1) != 0))
        """[group] indices into `order`."""
        self.is_series_start = is_series_start[self.starts]
        """[group], True for the first of each series."""

    def get_values(self, channel: str) -> Array:
        """Return the values of `channel` in `order`."""
        return np.asarray(self._table[channel].to_numpy()[self.order])

    def get_first_rows(self) -> Array:
        """Return the index in the table of each group's first row."""
        return np.asarray(self.order[self.starts])
