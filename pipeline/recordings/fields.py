"""Parses a file's columns into the fields of a schema, and rejects the rows that fail validation."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import ABSENT_TIME, Array, Field, Schema
from cityahead.pipeline.recordings.channels import ChannelFinder
from cityahead.pipeline.recordings.json_rows import FRACTION_PREFIX, NON_SCALAR
from cityahead.pipeline.recordings.numbers import (
    NumberParser,
    get_bytes,
    is_any_number,
    is_number,
    is_text,
    to_floats,
)
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import ROW_NUMBER, Rows
from cityahead.pipeline.recordings.times import TimestampParser
from cityahead.pipeline.validation import Violation, find_violations, to_mask

_WHITESPACE = " \t\r\n"
_NON_TEXT = rf"^({NON_SCALAR}|{FRACTION_PREFIX}-?\d+e-\d+$)"


def normalize_text(texts: pa.Array) -> pa.Array:
    """Trim whitespace, compose accents (NFC) and replace no-break spaces."""
    if get_bytes(texts).max(initial=0) < 128:
        return pc.ascii_rtrim(pc.ascii_ltrim(texts, _WHITESPACE), _WHITESPACE + "\0")
    encoded = texts.dictionary_encode()
    distinct = pc.replace_substring(pc.utf8_normalize(encoded.dictionary, "NFC"), "\N{NO-BREAK SPACE}", " ")
    return pc.ascii_rtrim(pc.ascii_ltrim(distinct, _WHITESPACE), _WHITESPACE + "\0").take(encoded.indices)


def replace_values(texts: pa.Array, replacements: Mapping[str, str]) -> pa.Array:
    """Replace the `texts` that are keys of `replacements`, and keep the others."""
    indices = pc.index_in(texts, normalize_text(pa.array(list(replacements), pa.string())))
    return pc.coalesce(pa.array(list(replacements.values()), pa.string()).take(indices), texts)


def _convert_to_text(column: pa.Array, name: str, is_csv: bool) -> tuple[pa.Array, list[Violation]]:
    """An integer becomes its digits."""
    not_text = f"`{name}` is not text"
    if is_text(column.type):
        texts, violations = normalize_text(column.cast(pa.string())), []
        characters = get_bytes(texts)
        if characters.min(initial=127) <= ord(FRACTION_PREFIX):
            violations.append(Violation(to_mask(pc.match_substring_regex(texts, _NON_TEXT)), not_text))
        if ord("+") in characters:
            is_rounded = to_mask(pc.match_substring_regex(texts, r"^\d[.,]\d+E\+\d\d$"))
            detail = f"a spreadsheet has rounded `{name}`: export the column as text"
            violations.append(Violation(is_rounded, detail))
        # pandas writes the id 17 as 17.0 if its column has an empty cell.
        has_points = is_csv and ord(".") in characters
        if has_points and not pc.match_substring_regex(texts, r"^(\d+(\.0)?)?$").false_count:
            texts = pc.replace_substring(texts, ".0", "")
        return texts, violations
    if pa.types.is_floating(column.type):
        values, max_exact = to_floats(column), 2.0 ** (53 if column.type.bit_width == 64 else 24)
        is_integer = (np.abs(values) < max_exact) & (values == np.floor(values))
        integers = pa.array(np.where(is_integer, values, 0).astype(np.int64), mask=~is_integer)
        return integers.cast(pa.string()), [Violation(~is_integer & ~np.isnan(values), not_text)]
    if is_number(column.type):
        return column.cast(pa.string()), []
    return pa.nulls(len(column), pa.string()), [Violation(to_mask(column.is_valid()), not_text)]


class FieldParser:
    """Parses the columns of one file. With `infer_format`, a format that earlier rows showed persists."""

    def __init__(self, dialect: ParseOptions, infer_format: bool = True) -> None:
        self.numbers = NumberParser(dialect, infer_format)
        self.times = TimestampParser(dialect, self.numbers, infer_format)
        self.channels = ChannelFinder(self.numbers)
        markers = pa.array([marker for marker in dialect.missing if isinstance(marker, str)], pa.string())
        # A numeric marker is for values: 999 may also be a station.
        self._missing_ids = pa.array(["", *markers.filter(~is_any_number(markers)).to_pylist()])

    def parse_column(
        self, rows: Rows, field: Field, column: pa.Array, name: str | None = None, shift_ms: int = 0
    ) -> Any:
        """Return `column` as values of `field`, and reject its invalid rows. `name` is the file's for it.

        Text is an Arrow array with nulls. Times are int64 with `ABSENT_TIME`, and numbers float64 with NaN.
        `shift_ms` is added to times.
        """
        name = name or field.name
        if field.kind == "text":
            values, violations = self._parse_text(field, column, name, bool(rows.separator))
        else:
            if field.kind == "time":
                cells = self.numbers.normalize_cells(column) if is_text(column.type) else column
                values = self.times.parse_column(rows, cells, name, shift_ms)
            else:
                is_flag = field.largest == 1
                values = self.numbers.parse_column(
                    rows, column, name, is_flag, not (field.required or is_flag)
                )
            violations = list(find_violations(field, values, name))
            is_absent = np.isnan(values)
            violations += [Violation(is_absent, f"`{name}` is missing")] * field.required
            if field.kind == "time":
                values = np.where(is_absent | violations[0].mask, ABSENT_TIME, values).astype(np.int64)
        for mask, detail in violations:
            rows.reject(mask, detail)
        return values

    def _parse_text(
        self, field: Field, column: pa.Array, name: str, is_csv: bool
    ) -> tuple[pa.Array, list[Violation]]:
        texts, violations = _convert_to_text(column, name, is_csv)
        if (is_marker := pc.is_in(texts, self._missing_ids)).true_count:
            texts = pc.if_else(is_marker, None, texts)
        if field.choices and pc.is_in(texts, pa.array(field.choices)).false_count > texts.null_count:
            texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
        violations += find_violations(field, texts, name)
        if field.required and texts.null_count:
            violations.append(Violation(to_mask(texts.is_null()), f"`{name}` is missing"))
        return texts, violations

    def _parse_field(self, rows: Rows, field: Field) -> Any:
        """As `parse_column`, but text is dictionary-encoded, so each distinct value is validated once."""
        if field.kind != "text":
            return self.parse_column(rows, field, rows.get_column(field.name))
        column = rows.get_column(field.name, keep_dictionary=True)
        if is_text(column.type):
            column = column.dictionary_encode()
        if not pa.types.is_dictionary(column.type):
            return self.parse_column(rows, field, column).fill_null("").dictionary_encode()
        distinct, indices = column.dictionary, column.indices.cast(pa.int32())
        if indices.null_count:
            indices = indices.fill_null(len(distinct))
            distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
        texts, violations = self._parse_text(field, distinct, field.name, bool(rows.separator))
        for mask, detail in violations:
            if mask.any():
                rows.reject(mask[indices.to_numpy()], detail)
        return pa.DictionaryArray.from_arrays(indices, texts.fill_null(""), safe=False)

    def parse_table(self, rows: Rows, schema: Schema) -> pa.Table:
        """Return the valid events of `rows`, whose columns are named after the fields of `schema`."""
        if schema.open:
            schema = schema.with_channels(
                self.channels.find_channels(rows, [field.name for field in schema.fields])
            )
        self.numbers.infer_decimal_mark(rows.get_column(f.name) for f in schema.fields if f.kind == "number")
        return build_event_table(rows, [{f.name: self._parse_field(rows, f) for f in schema.fields}])


def build_event_table(rows: Rows, events: Iterable[dict[str, Any]], mask: Array | None = None) -> pa.Table:
    """Return the events of the accepted rows, row by row, with the column `ROW_NUMBER`.

    Each item of `events` holds columns with one value per row. `mask` [events, rows] selects among them.
    """
    tables = [pa.table(columns | {ROW_NUMBER: rows.row_numbers}) for columns in events]
    if len(tables) == 1 and mask is None:
        return tables[0] if rows.kept.all() else tables[0].filter(rows.kept)
    indices = np.arange(len(tables) * len(rows)).reshape(len(tables), len(rows))
    is_selected = np.broadcast_to(rows.kept if mask is None else rows.kept & mask, indices.shape)
    return pa.concat_tables(tables).take(indices.T[is_selected.T])
