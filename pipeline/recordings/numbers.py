"""Parses cells as numbers. The decimal mark comes from the options, or is inferred from the file."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import Array
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.validation import to_mask

SAMPLE_SIZE, MAX_MARKER_COUNT = 1000, 5
_MISSING_MARKERS = ["", "-", "NA", "N/A", "#N/A", "NaN", "null", "None"]
_BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_GROUP_SPACES = r"[ '\x{a0}\x{202f}\x{2009}\x{2019}]"


def _build_pattern(decimal_mark: str, group_mark: str) -> str:
    integer = rf"(\d+|[1-9]\d{{0,2}}(({group_mark}|{_GROUP_SPACES})\d{{3}})+)"
    return rf"^[+-]?({integer}({decimal_mark}\d*)?|{decimal_mark}\d+)([eE][+-]?\d+)?$"


_PATTERNS = {".": _build_pattern(r"\.", ","), ",": _build_pattern(",", r"\.")}


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_number(data_type: pa.DataType) -> bool:
    return any(test(data_type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def to_floats(column: pa.Array) -> Array:
    """Return `column` as float64, with NaN for null."""
    values: Array = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def get_bytes(texts: pa.Array) -> Array:
    """Return the data buffer of a string array. Scanning it is much faster than a kernel over its cells."""
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)


def _match_patterns(texts: pa.Array) -> dict[str, Array]:
    """Return, for each decimal mark, which `texts` are numbers with that mark."""
    return {mark: to_mask(pc.match_substring_regex(texts, pattern)) for mark, pattern in _PATTERNS.items()}


def _normalize_digits(texts: pa.Array) -> pa.Array:
    characters = get_bytes(texts)
    if characters.max(initial=0) > 127:
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\N{MINUS SIGN}", "-")
    elif characters.min(initial=127) > ord(" "):
        return texts
    return pc.ascii_trim_whitespace(texts)


def is_any_number(texts: pa.Array) -> Array:
    matches = _match_patterns(texts)
    return np.asarray(matches["."] | matches[","])


def find_numbers(texts: pa.Array) -> Array:
    """Return which of the trimmed `texts` are unsigned numbers, with either decimal mark."""
    mask = np.array(to_mask(pc.match_substring_regex(texts, r"^\d[\d,.' ]*([eE][+-]?\d+)?$")))
    mask[mask] = is_any_number(texts.filter(mask)) if mask.any() else False
    return mask


def has_numbers(column: pa.Array) -> bool:
    """Return whether `column` has a numeric type, or a cell such as 12, <0.5 or 45% among its first ones."""
    if not is_text(column.type):
        return is_number(column.type) and column.null_count < len(column)
    texts = column.cast(pa.string())
    sample = _normalize_digits(texts.filter(pc.not_equal(texts, ""))[:SAMPLE_SIZE])
    has_unit = pc.match_substring_regex(sample, r"^[<>($€£]?[+-]?\d[\d.,]*\D*$")
    return bool(has_unit.true_count or is_any_number(sample).any())


def _replace_booleans(texts: pa.Array) -> pa.Array:
    indices = pc.index_in(pc.ascii_lower(texts), pa.array(_BOOLEANS))
    return pc.coalesce(pa.array(_BOOLEANS.values()).take(indices), texts)


def _count_non_numbers(rows: Rows, texts: pa.Array, name: str) -> None:
    if len(texts):
        rows.findings.non_number_counts[name] += len(texts)
        rows.findings.non_number_texts[name] += Counter(texts.to_pylist())


class NumberParser:
    """With `infer_format`, a file's cells determine its decimal mark. Without, cells are independent."""

    def __init__(self, dialect: ParseOptions, infer_format: bool) -> None:
        self._decimal_mark: str | None = dialect.decimal
        self._infer_format = infer_format
        markers = pa.array([str(marker) for marker in dialect.missing], pa.string())
        defaults = {text for marker in _MISSING_MARKERS for text in (marker, marker.lower(), marker.upper())}
        self._missing_markers = pa.array([*defaults, *markers.to_pylist()])
        self._missing_values = to_floats(
            markers.filter(pc.match_substring_regex(markers, r"^-?\d+(\.\d+)?$"))
        )

    def normalize_cells(self, column: pa.Array) -> pa.Array:
        """Return the trimmed text of `column`, with null for each missing-value marker."""
        texts = _normalize_digits(column.cast(pa.string()))
        is_marker = pc.is_in(texts, self._missing_markers)
        return pc.if_else(is_marker, None, texts) if is_marker.true_count else texts

    def is_measurement(self, column: pa.Array) -> bool:
        """Return whether the text `column` has mostly numbers, or numbers and a few markers like No data."""
        distinct = self.normalize_cells(column).drop_null().unique()[:SAMPLE_SIZE]
        others = distinct.filter(~is_any_number(distinct))
        marker_count = pc.match_substring_regex(
            others, "^[<>]"
        ).false_count  # <0.5 is below a detection limit.
        number_count = len(distinct) - len(others)
        return bool(number_count and marker_count <= max(number_count, MAX_MARKER_COUNT))

    def infer_decimal_mark(self, columns: Iterable[pa.Array]) -> None:
        """Choose the mark that more cells of `columns` are valid with, unless one is already known."""
        if self._decimal_mark or not self._infer_format:
            return
        point_lead = 0
        for texts in (column.cast(pa.string()) for column in columns if is_text(column.type)):
            if ord(",") in get_bytes(texts) or ord(".") in get_bytes(texts):
                matches = _match_patterns(_normalize_digits(texts))
                point_lead += int(matches["."].sum()) - int(matches[","].sum())
        self._decimal_mark = "." if point_lead > 0 else "," if point_lead < 0 else None

    def parse_column(
        self,
        rows: Rows | None,
        column: pa.Array,
        name: str,
        allow_booleans: bool = False,
        is_channel: bool = False,
    ) -> Array:
        """Return float64 values, with NaN for missing and invalid cells. The latter reject their `rows`.

        In a file's channel, text that is no number is only counted, so the row keeps its other values.
        """
        if is_text(column.type):
            texts = self.normalize_cells(column)
            values, is_invalid = self._parse_text(
                rows, _replace_booleans(texts) if allow_booleans else texts, name
            )
            if rows and is_channel and self._infer_format and is_invalid.any():
                _count_non_numbers(rows, texts.filter(is_invalid & rows.kept), name)
            elif rows:
                rows.reject(is_invalid, f"`{name}` is not a number")
        elif is_number(column.type) or (allow_booleans and pa.types.is_boolean(column.type)):
            values = to_floats(column)
        else:
            values = np.full(len(column), np.nan)
            if rows:
                rows.reject(to_mask(column.is_valid()), f"`{name}` is not a number")
        if len(self._missing_values):
            values = np.where(np.isin(values, self._missing_values), np.nan, values)
        return values

    def parse_time_digits(self, rows: Rows, texts: pa.Array, name: str) -> Array:
        """Parse the numbers of a time column, whose decimal point may differ from the file's."""
        is_plain = pc.match_substring_regex(texts, r"^(\d+|\d+\.(\d\d?|\d{4,})|(0|\d{4,})\.\d+)([eE].*)?$")
        plain = to_floats(pc.if_else(is_plain, texts, None))
        if not is_plain.false_count:
            return plain
        return np.asarray(np.fmax(plain, self._parse_text(rows, pc.if_else(is_plain, None, texts), name)[0]))

    def _parse_text(self, rows: Rows | None, texts: pa.Array, name: str) -> tuple[Array, Array]:
        """Return the values, and which cells are neither missing nor a number."""
        is_comma = self._decimal_mark == ","
        is_point_ambiguous = self._decimal_mark is None and rows is not None and rows.separator == ";"
        if not (is_comma or is_point_ambiguous) or not pc.match_substring(texts, ".").true_count:
            with_points = pc.replace_substring(texts, ",", ".") if is_comma else texts
            try:
                to_floats(with_points[:16])  # Fail early: a cast is slow on each invalid cell.
                return to_floats(with_points), np.zeros(len(texts), bool)
            except pa.ArrowInvalid:
                pass
        matches = _match_patterns(texts)
        if self._decimal_mark:
            matches["." if is_comma else ","][:] = False
        has_mark = to_mask(pc.match_substring_regex(texts, "[.,]" if is_point_ambiguous else ","))
        is_ambiguous = matches["."] & matches[","] & has_mark
        if rows:
            detail = f"`{name}` may have a decimal mark or a thousands mark: pass --decimal . or --decimal ,"
            rows.reject_ambiguous(is_ambiguous, detail, texts, candidate_count=int(has_mark.sum()))
        values = np.full(len(texts), np.nan)
        for decimal_mark, group_mark in (",.", ".,"):
            mask = matches[decimal_mark] & ~is_ambiguous
            digits = pc.replace_substring_regex(
                texts.filter(mask), rf"[{group_mark}]|{_GROUP_SPACES}|^\+", ""
            )
            values[mask] = to_floats(pc.replace_substring(digits, ",", "."))
        return values, to_mask(texts.is_valid()) & ~matches["."] & ~matches[","]
