"""Collects the parsed batches of files, and applies the rules that need all their rows.

`import`, `train`, `replay`, `publish` and `forecast` all read through it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import normalize_field_name
from cityahead.pipeline.recordings.channels import COUNT_ADVICE
from cityahead.pipeline.recordings.constant_channels import ConstantChannelDetector
from cityahead.pipeline.recordings.findings import Findings
from cityahead.pipeline.recordings.numbers import has_numbers
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.repeated_hours import RepeatedHourResolver
from cityahead.pipeline.recordings.repeats import RepeatResolver
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.recordings.running_totals import compute_differences, require_no_running_totals
from cityahead.pipeline.recordings.series import get_channel_names
from cityahead.pipeline.recordings.sorting import (
    ExternalSorter,
    SpillFile,
    align_tables,
    decode_dictionaries,
    get_available_times,
)

MAX_INVALID_FRACTION, MAX_INVALID_ROWS = 0.05, 20
RUNNING_TOTAL_SAMPLE_ROWS = 1 << 18


class ParsedBatch(NamedTuple):
    rows: Rows
    table: pa.Table
    """The events of the accepted rows."""


class SeriesRules(NamedTuple):
    """How the events of the flow or sensor job are checked."""

    entity: str
    should_drop_constants: bool
    is_cumulative: bool | None
    """With None, channels that look like running totals are an error."""
    should_merge: bool = False
    """Whether the rows of an entity and time become one event even without `repeats`."""
    should_require_channels: bool = True
    should_refuse_conflicts: bool = True

    def relax_for_own_recording(self) -> "SeriesRules":
        """A recording that cityahead wrote is read whole. As on a topic, the last of its repeats counts."""
        return self._replace(
            should_drop_constants=False, is_cumulative=bool(self.is_cumulative), should_refuse_conflicts=False
        )


@dataclass
class ReadReport:
    row_count: int = 0
    rejected: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Row counts by cause and detail."""
    first_rows: dict[str, int] = field(default_factory=dict)
    """By detail, the first rejected row."""
    findings: Findings = field(default_factory=Findings)

    def add_rejected_rows(self, rejected_rows: pa.Table) -> None:
        row_numbers, causes, details = rejected_rows.drop_columns("value").to_pydict().values()
        # Without the parser's byte position, equal errors are counted together.
        details = [detail.partition(" (byte ")[0] for detail in details]
        self.rejected.update(zip(causes, details, strict=True))
        self.first_rows = dict(zip(details[::-1], row_numbers[::-1], strict=True)) | self.first_rows

    def get_invalid_counts(self) -> Counter[str]:
        """Return the rejected rows by detail, without those that a mapping filters."""
        return Counter({detail: n for (cause, detail), n in self.rejected.items() if cause != "filtered"})


class EventCollector(ExitStack):
    """Add every file, then call `read_tables`. It holds temporary files, so it is a context manager."""

    def __init__(self, options: ParseOptions, series: SeriesRules | None = None) -> None:
        super().__init__()
        self._options, self._series = options, series
        self._sorter = self.enter_context(ExternalSorter())
        self.report = ReadReport()
        self._error: str | None = None
        self._channel_names: dict[str, str] = {}
        self.observed_channels: set[str] = set()
        """The channels that have a value."""
        self._read_names: set[str] = set()
        self._lane_tables: list[pa.Table] = []
        self._unread_numeric_names: dict[str, None] = {}

    def add_file(
        self,
        name: str,
        batches: Iterable[ParsedBatch],
        on_rejected: Callable[[Rows, pa.Table], None] = lambda *_: None,
    ) -> None:
        """`on_rejected` receives each batch's `Rows.get_rejected_rows`."""
        report, resolver = self.report, RepeatedHourResolver(self._options, bool(self._series))
        previous_row_count, previous_invalid = report.row_count, report.get_invalid_counts()
        for rows, table in batches:
            rows.require_unambiguous()
            report.row_count += len(rows) + len(rows.unparsed)
            report.add_rejected_rows(rejected_rows := rows.get_rejected_rows())
            report.findings.add_findings(rows.findings)
            on_rejected(rows, rejected_rows)
            if "time" not in table.column_names:
                self._lane_tables += [table] if len(table) else []
                continue
            self._record_unread_columns(rows)
            self._sorter.write_table(
                resolver.buffer_events(rows, self._normalize_series(table) if self._series else table)
            )
        if (resolved := resolver.resolve_events(report.findings)) is not None:
            self._sorter.keep_table(resolved)
        invalid, row_count = (
            report.get_invalid_counts() - previous_invalid,
            report.row_count - previous_row_count,
        )
        if invalid.total() > max(MAX_INVALID_ROWS, MAX_INVALID_FRACTION * row_count):
            [(detail, count)] = invalid.most_common(1)
            self._error = self._error or (
                f"{invalid.total():,} of the {row_count:,} rows of {name} are invalid, {count:,} of them "
                f"because {detail} (first in row {report.first_rows[detail]}). "
                "--allow-invalid reads the others"
            )

    def _record_unread_columns(self, rows: Rows) -> None:
        self._read_names |= rows.get_read_names()
        for name in rows.get_unread_names():
            if name not in self._unread_numeric_names and has_numbers(rows.peek_column(name)):
                self._unread_numeric_names[name] = None

    def _normalize_series(self, table: pa.Table) -> pa.Table:
        """Decode dictionaries, and spell each channel as the first file does."""
        channels, names = get_channel_names(table), table.column_names
        for channel in channels:
            first_name = self._channel_names.setdefault(normalize_field_name(channel), channel)
            name = names[names.index(channel)] = channel if first_name in channels else first_name
            if name not in self.observed_channels and not np.isnan(table[channel].to_numpy()).all():
                self.observed_channels.add(name)
        return decode_dictionaries(table).rename_columns(names)

    def read_tables(self) -> Iterator[pa.Table]:
        """Return the events in time order. All checks are done before it returns."""
        report = self.report
        if not self._sorter.row_count and not self._lane_tables:
            causes = report.get_invalid_counts() or Counter(detail for _, detail in report.rejected)
            details = (f"no row was kept; row {report.first_rows[d]}: {d}" for d, _ in causes.most_common(1))
            raise CityaheadError(next(details, "there are no rows"))
        if self._error and not self._options.allow_invalid:
            raise CityaheadError(self._error)
        unread_names = [name for name in self._unread_numeric_names if name not in self._read_names]
        report.findings.names["Columns with numbers that were not read"] = unread_names
        if self._lane_tables:
            return iter(self._lane_tables)
        return self._check_series(self._series) if self._series else self._sorter.read_tables()

    def _check_series(self, series: SeriesRules) -> Iterator[pa.Table]:
        if series.should_require_channels and not self.observed_channels:
            advice = f". {COUNT_ADVICE}" if series.entity == "station" else ""
            raise CityaheadError(
                f"no column holds numbers to forecast (quoted ones in JSON need `cityahead import`){advice}"
            )
        resolver = RepeatResolver(series.entity, self._options.repeats, series.should_merge)
        detector, resolved = ConstantChannelDetector(series.entity), self.enter_context(SpillFile())
        sample, sample_row_count = [], 0
        for table in align_tables(self._sorter.read_tables(), get_available_times):
            if sample_row_count < RUNNING_TOTAL_SAMPLE_ROWS:
                sample.append(table)
                sample_row_count += len(table)
            if series.should_drop_constants:
                detector.add_table(table)
            resolved.write_table(resolver.resolve_table(table))
        constant_names = detector.get_constant_names()
        description = f"Columns that are constant for each {series.entity}, and were left out"
        self.report.findings.names[description] = constant_names
        if series.is_cumulative is None:
            sample_table = pa.concat_tables(sample).drop_columns(constant_names)
            require_no_running_totals(sample_table, is_count=series.entity == "station")
        if resolver.conflict_count and series.should_refuse_conflicts:
            device_advice = ", or name the counters with cumulative.device" if series.is_cumulative else ""
            raise CityaheadError(
                f"{resolver.conflict_count:,} {resolver.describe_conflicts()}{device_advice}"
            )
        self.report.findings.counts[f"{resolver.describe_conflicts()}. The last one counts"] += (
            resolver.conflict_count
        )
        tables = (table.drop_columns(constant_names) for table in resolved.read_tables())
        if series.is_cumulative:
            return iter([compute_differences(pa.concat_tables(tables), self.report.findings)])
        return tables
