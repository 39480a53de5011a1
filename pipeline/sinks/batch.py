"""The rows and erasures that a sink has read since its last commit."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import structlog
from prometheus_client import Counter

from cityahead.pipeline.erasures import compute_digest
from cityahead.pipeline.sinks.erasures import (
    CARD_COLUMNS,
    CardErasure,
    drop_erased_rows,
    find_earlier_erasures,
)
from cityahead.pipeline.sinks.rows import CONVERSION_ERRORS, Converter, Tables

log = structlog.get_logger(__name__)
MAX_BATCH_BYTES = 64 * 1024 * 1024
SKIPPED_RECORDS = Counter(
    "cityahead_sink_skipped_total", "Records that are not messages of their topic's type"
)


class SinkBatch:
    def __init__(self) -> None:
        self.erasures: list[CardErasure] = []
        self._start_time, self._byte_count = time.monotonic(), 0
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)

    def is_due(self, flush_s: float) -> bool:
        return self._byte_count > MAX_BATCH_BYTES or time.monotonic() - self._start_time >= flush_s

    def add_records(self, records: Sequence[Any], convert: Converter) -> None:
        """A record that `convert` cannot read is logged and skipped."""
        try:
            tables = convert(records)
        except CONVERSION_ERRORS as error:
            if len(records) > 1:
                self.add_records(records[: len(records) // 2], convert)
                self.add_records(records[len(records) // 2 :], convert)
                return
            position = {name: getattr(records[0], name) for name in ("topic", "partition", "offset")}
            log.error("skipped an unreadable message", **position, cause=type(error).__name__)
            SKIPPED_RECORDS.inc()
            return
        for name, table in tables.items():
            self._tables[name].append(table)
            self._byte_count += table.nbytes

    def add_erasures(self, records: Sequence[Any]) -> None:
        """Add the null values among the input topic's `records`."""
        self.erasures += [
            CardErasure(record.key, record.timestamp, record.partition, record.offset)
            for record in records
            if record.value is None and record.key
        ]

    def build_tables(self, erasure_times: dict[str, int]) -> Tables:
        """Return the rows that no erasure covers, and add this batch's erasures to `erasure_times`."""
        tables = {name: pa.concat_tables(parts) for name, parts in self._tables.items()}
        for name in CARD_COLUMNS.keys() & tables.keys():
            earlier_erasures = find_earlier_erasures(name, tables[name], erasure_times)
            tables[name] = drop_erased_rows(name, tables[name], [*self.erasures, *earlier_erasures])
        for erasure in self.erasures:
            digest = compute_digest(erasure.card)
            erasure_times[digest] = max(erasure.time_ms, erasure_times.get(digest, 0))
        return {name: table for name, table in tables.items() if len(table)}
