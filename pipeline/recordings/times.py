"""Parses cells as epoch milliseconds. They are float64, with NaN for a missing value."""

import re
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.local_steps import WallClock
from cityahead.pipeline.recordings.numbers import NumberParser, find_numbers, is_number, to_floats
from cityahead.pipeline.recordings.options import TIME_UNITS_MS, ParseOptions
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.recordings.time_numbers import convert_numbers, require_epoch_ms
from cityahead.pipeline.recordings.time_patterns import (
    parse_declared_pattern,
    parse_patterns,
    replace_hour_24,
    to_milliseconds,
)
from cityahead.pipeline.recordings.time_suffixes import (
    RANGE,
    has_time_ranges,
    split_abbreviations,
    split_suffixes,
)
from cityahead.pipeline.validation import to_mask

SAMPLE_SIZE = 64
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%d.%m.%Y")
_NAMED_MONTHS = ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y")
_TIMES_OF_DAY = (" %H:%M:%S", " %H:%M", "T%H:%M:%S", "T%H:%M", "", " %I:%M:%S %p", " %I:%M %p", " %H")
_UNPARSED_ADVICE = {
    r"\d ?[A-Z]{3,5}$": "has a zone's abbreviation that is not known: pass the --timezone that uses it",
    r"\d[-/.]\d+ \d{3,6}$": "has a time of day without colons: pass a --time-format like '%Y-%m-%d %H%M'",
}


def _build_patterns(*dates: str) -> list[str]:
    return ["".join(parts) for parts in product(dates, _TIMES_OF_DAY)]


def _parse_iso(texts: pa.Array) -> pa.Array | None:
    for data_type in (pa.timestamp("us", "UTC"), pa.timestamp("us")):
        try:
            texts[:16].cast(data_type)  # Fail early: a cast is slow on each invalid cell.
            return texts.cast(data_type)
        except pa.ArrowInvalid:
            pass
    return None


def _get_sample_indices(row_count: int) -> Array:
    return np.linspace(0, row_count - 1, min(row_count, SAMPLE_SIZE)).round().astype(np.int64)


def _record_offsets(rows: Rows, times: Array, offsets_ms: Array) -> None:
    is_known = ~np.isnan(times + offsets_ms)
    distinct, indices = np.unique(offsets_ms[is_known], return_index=True)
    rows.findings.utc_offsets |= zip(map(int, distinct), map(int, times[is_known][indices]), strict=True)


class TimestampParser:
    """With `infer_format`, a file's cells determine its day and month order. Without, they are independent.

    The private methods that return a pair return the times, and a mask of those that have no UTC offset.
    """

    def __init__(self, dialect: ParseOptions, numbers: NumberParser, infer_format: bool) -> None:
        self._dialect, self._numbers, self._infer_format = dialect, numbers, infer_format
        self._day_first = dialect.day_first
        self._pattern = dialect.time_format if dialect.time_format not in TIME_UNITS_MS else None
        self.clock = WallClock(dialect.timezone or "UTC")
        self._unambiguous_patterns = _build_patterns(*_DATES, *_NAMED_MONTHS)
        # Both are keyed by day_first.
        self._long_year_patterns = {
            True: _build_patterns("%d/%m/%Y", "%d-%m-%Y"),
            False: _build_patterns("%m/%d/%Y", "%m-%d-%Y"),
        }
        self._short_year_patterns = {
            True: _build_patterns("%d/%m/%y", "%d-%m-%y", "%d.%m.%y", "%d-%b-%y"),
            False: _build_patterns("%m/%d/%y", "%m-%d-%y"),
        }
        self._range_columns: set[str] = set()

    def parse_column(self, rows: Rows, column: pa.Array, name: str, shift_ms: int = 0) -> Array:
        """Return UTC times, and reject the `rows` that hold none. Text must be trimmed, with nulls.

        `shift_ms` is added on the clock that the times are written in.
        """
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        times, is_local = self._parse_values(rows, column, name)
        if (is_unparsed := np.isnan(times)).any():
            self._reject_unparsed(rows, column, to_mask(column.is_valid()) & is_unparsed, name)
        times = times + shift_ms if shift_ms else times
        if (is_local := is_local & ~is_unparsed).any():
            if self._dialect.timezone:
                utc_times, is_skipped = self.convert_to_utc(rows, np.where(is_local, times, np.nan))
                rows.reject(is_skipped, f"`{name}` is in an hour that a clock change skips")
                return np.where(is_local, utc_times, times)
            detail = f"`{name}` is a local time: pass --timezone, such as Asia/Shanghai or UTC"
            rows.reject_ambiguous(is_local, detail, column if self._infer_format else None)
        return times

    def convert_to_utc(self, rows: Rows, wall_times: Array) -> tuple[Array, Array]:
        """Return the times, and which of them a clock change skips.

        A repeated hour is read as its first occurrence, and marked in `rows`. A date starts with its day.
        """
        before, after = self.clock.to_utc(wall_times)
        is_skipped, is_repeated = before > after, before < after
        if (is_skipped | is_repeated).any() and not np.nansum(wall_times % DAY_MS):
            return before, np.zeros(len(before), bool)
        rows.has_repeated_hour |= is_repeated
        return before, is_skipped

    def _reject_unparsed(self, rows: Rows, column: pa.Array, mask: Array, name: str) -> None:
        for expression, advice in (
            _UNPARSED_ADVICE.items() if column.type == pa.string() and not self._pattern else ()
        ):
            is_match = mask & to_mask(pc.match_substring_regex(column, expression))
            # One 130 shows that the column's 15 is not an hour.
            rows.reject_ambiguous(is_match, f"`{name}` {advice}", candidate_count=int(mask.sum()))
        rows.reject(mask, f"`{name}` is not a time: see --time-format")

    def _parse_values(self, rows: Rows, column: pa.Array, name: str) -> tuple[Array, Array]:
        if is_number(column.type) and not self._pattern:
            return self._parse_numbers(rows, to_floats(column), name)
        if pa.types.is_timestamp(column.type):
            if column.type.tz:
                sample = column.take(_get_sample_indices(len(column)))
                times = to_milliseconds(sample)
                _record_offsets(rows, times, to_milliseconds(pc.local_timestamp(sample)) - times)
            return to_milliseconds(column), np.full(len(column), column.type.tz is None)
        if not is_number(column.type) and column.type != pa.string():
            return np.full(len(column), np.nan), np.ones(len(column), bool)
        texts = self._remove_range_ends(rows, column.cast(pa.string()), name)
        if self._pattern or (timestamps := _parse_iso(texts)) is None:
            return self._parse_text(rows, texts, name)
        times = to_milliseconds(timestamps)
        if timestamps.type.tz:
            indices = _get_sample_indices(len(texts))
            _record_offsets(rows, times[indices], split_suffixes(texts.take(indices)).offset_ms)
        return times, np.full(len(texts), timestamps.type.tz is None)

    def _remove_range_ends(self, rows: Rows, texts: pa.Array, name: str) -> pa.Array:
        """Keep the start of ranges such as 07:00-07:15. With a pattern, only %z makes the end an offset."""
        if "%z" in (self._pattern or ""):
            return texts
        if not self._infer_format:
            verdicts = [has_time_ranges([cell]) for cell in texts.to_pylist()]
        elif name in self._range_columns or (
            verdict := has_time_ranges(texts.take(_get_sample_indices(len(texts))).to_pylist())
        ):
            self._range_columns.add(name)
            verdicts = [True]
        else:
            verdicts = [verdict]
        is_range = np.array(
            [verdict or (verdict is None and bool(self._pattern)) for verdict in verdicts], bool
        )
        if None in verdicts and not self._pattern:
            detail = f"`{name}` may hold ranges of times: pass --time-format, with %z for UTC offsets"
            rows.reject_ambiguous(np.array([verdict is None for verdict in verdicts]), detail, texts)
        if not is_range.any():
            return texts
        starts = pc.replace_substring_regex(texts, RANGE.pattern, r"\1\2")
        return pc.if_else(np.resize(is_range, len(texts)), starts, texts)

    def _parse_numbers(self, rows: Rows, values: Array, name: str) -> tuple[Array, Array]:
        if not (self._dialect.time_format or self._dialect.frame_rate):
            require_epoch_ms(rows, values, name, self._infer_format)
        return convert_numbers(values, self._dialect), np.full(
            len(values), self._dialect.time_format == "excel"
        )

    def _parse_text(self, rows: Rows, texts: pa.Array, name: str) -> tuple[Array, Array]:
        is_numeric = np.zeros(len(texts), bool) if self._pattern else find_numbers(texts)
        dates = pc.if_else(is_numeric, None, texts) if is_numeric.any() else texts
        times, is_local = self._parse_dates(rows, dates, name)
        if not is_numeric.any():
            return times, is_local
        is_rounded = to_mask(pc.match_substring_regex(texts, r"^\d[.,]\d{1,5}E\+\d\d$"))
        rows.reject(is_rounded, f"a spreadsheet has rounded `{name}`: export the column as text")
        values = self._numbers.parse_time_digits(rows, pc.if_else(is_numeric, texts, None), name)
        numbers, is_number_local = self._parse_numbers(rows, values, name)
        return np.fmax(times, numbers), np.where(is_numeric, is_number_local, is_local)

    def _parse_dates(self, rows: Rows, texts: pa.Array, name: str) -> tuple[Array, Array]:
        texts, named_offset_ms = split_abbreviations(texts, self._dialect.timezone)
        base, fraction_ms, offset_ms = split_suffixes(texts)
        if pattern := re.sub(" ?%Z", "", self._pattern or ""):
            times = parse_declared_pattern(texts, pattern)
            if "%z" in pattern:
                _record_offsets(rows, times, offset_ms)
                return times, np.zeros(len(texts), bool)
            if (is_unparsed := np.isnan(times)).any():
                times[is_unparsed] = (parse_declared_pattern(base, pattern.replace(".%f", "")) + fraction_ms)[
                    is_unparsed
                ]
        else:
            base, added_ms = replace_hour_24(base)
            times = self._parse_known_patterns(rows, base, name) + added_ms + fraction_ms
        offset_ms = np.where(np.isnan(offset_ms), named_offset_ms, offset_ms)
        times -= np.nan_to_num(offset_ms)
        _record_offsets(rows, times, offset_ms)
        return times, np.isnan(offset_ms)

    def _parse_known_patterns(self, rows: Rows, texts: pa.Array, name: str) -> Array:
        times: Array = np.full(len(texts), np.nan)
        if self._day_first is not None:
            times = parse_patterns(texts, self._long_year_patterns[self._day_first][:1])
        times = np.fmax(
            times, parse_patterns(pc.if_else(np.isnan(times), texts, None), self._unambiguous_patterns)
        )
        if (unparsed := pc.if_else(np.isnan(times), texts, None)).null_count < len(unparsed):
            times = np.fmax(times, self._parse_ambiguous_dates(rows, unparsed, name))
        return times

    def _parse_ambiguous_dates(self, rows: Rows, texts: pa.Array, name: str) -> Array:
        """Parse dates that begin with the day or the month. Two-digit years always need a flag."""
        detail = f"`{name}` may begin with the day or the month: pass --day-first or --month-first"
        long_year, short_year = self._long_year_patterns, self._short_year_patterns
        if self._day_first is None:
            fits_day, fits_month = (~np.isnan(parse_patterns(texts, long_year[key])) for key in (True, False))
            needs_day, needs_month = (fits_day & ~fits_month).any(), (fits_month & ~fits_day).any()
            if self._infer_format and needs_day != needs_month:
                self._day_first = bool(needs_day)
            else:
                rows.reject_ambiguous(fits_day | fits_month, detail, texts)
        day_first = bool(self._day_first)
        times = parse_patterns(texts, long_year[day_first])
        unparsed = pc.if_else(np.isnan(times), texts, None)
        if self._dialect.day_first is not None:
            return np.asarray(np.fmax(times, parse_patterns(unparsed, short_year[day_first])))
        other = parse_patterns(unparsed, long_year[not day_first] + short_year[True] + short_year[False])
        rows.reject_ambiguous(~np.isnan(other), detail, texts)
        return times
