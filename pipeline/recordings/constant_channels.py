"""Finds the numeric columns that describe an entity, such as its latitude, and are no measurement."""

import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.timeseries.covariate_samples import CLOSED
from cityahead.pipeline.recordings.series import get_channel_names

MIN_VALUES_PER_ENTITY = 2


class ConstantChannelDetector:
    def __init__(self, entity: str) -> None:
        self._entity = entity
        self._varying: set[str] = set()
        self._inputs = {CLOSED}
        """The known future inputs. A closure has one value, and only in the rows that it applies to."""
        self._value_counts: dict[str, int] = {}
        self._pairs: dict[str, pa.Table] = {}
        """For each channel that is constant so far, its distinct entities and values."""

    def add_table(self, table: pa.Table) -> None:
        if "issued" in table.column_names:
            issued = table.filter(pc.greater_equal(table["issued"].cast(pa.int64()), 0))
            self._inputs.update(
                name for name in get_channel_names(table) if pc.any(pc.is_finite(issued[name])).as_py()
            )
        for name in set(get_channel_names(table)) - self._varying:
            rows = table.select([self._entity, name]).filter(pc.is_finite(table[name]))
            self._value_counts[name] = self._value_counts.get(name, 0) + len(rows)
            pairs = pa.concat_tables([self._pairs.pop(name, rows[:0]), rows])
            pairs = pairs.group_by(pairs.column_names, use_threads=False).aggregate([])
            if len(pairs) > len(pairs[self._entity].unique()):
                self._varying.add(name)
            else:
                self._pairs[name] = pairs

    def get_constant_names(self) -> list[str]:
        """Return none if no channel varies. A column of zeros, such as rain, is a measurement."""
        return [
            name
            for name, pairs in sorted(self._pairs.items())
            if self._varying
            and name not in self._inputs
            and self._value_counts[name] >= MIN_VALUES_PER_ENTITY * len(pairs)
            and pc.any(pc.not_equal(pairs[name], 0)).as_py()
        ]
