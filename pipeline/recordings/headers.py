"""Finds the header of a CSV file, which also sets its separator: it is the line with the required columns."""

import csv
import re
from collections.abc import Sequence
from io import StringIO
from itertools import zip_longest
from statistics import median_low, mode
from typing import NamedTuple

from cityahead.errors import CityaheadError
from cityahead.operators.events import normalize_field_name
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import UNNAMED_PREFIX

SEPARATORS = ",;\t|"
WHITESPACE = " "
"""The separator that stands for a run of spaces."""
LEVEL_SEPARATOR = "\x1f"
"""Joins the two cells of a column's name in a header of two rows."""
MAX_TITLE_LINES, MAX_HEAD_LINES = 100, 2000


class MissingColumnsError(CityaheadError):
    pass


class Header(NamedTuple):
    line_count: int
    """The lines before the first row."""
    separator: str
    names: list[str]
    width: int = 0
    """The commonest number of cells in a row."""


def require_columns(names: Sequence[str], required_columns: Sequence[str]) -> None:
    present = set(map(normalize_field_name, names))
    missing = [f"`{name}`" for name in required_columns if normalize_field_name(name) not in present]
    if not missing:
        return
    # Without a header, `names` are a row of data, which may hold a card id.
    actual = f" among {', '.join(names[:30])}" if len(missing) < len(required_columns) else ""
    advice = "`cityahead import table` takes a mapping"
    if f"{UNNAMED_PREFIX}0" in names:
        advice += f', in which the first column is "{UNNAMED_PREFIX}0"'
    elif not actual and any(re.match(r"\s*\d", name) for name in names):
        advice = "the file seems to have no header, so name its columns with `header = [...]` in a mapping"
    raise MissingColumnsError(f"there is no column {', '.join(missing)}{actual}: {advice}")


def split_line(line: str, separator: str) -> list[str]:
    """Return the trimmed cells of one row."""
    if separator == WHITESPACE:
        return line.split()
    try:
        cells = next(csv.reader(StringIO(line, newline=""), delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # A cell is over the module's size limit.
        cells = [line]
    return [cell.strip() for cell in cells]


def is_comment(line: str, separator: str) -> bool:
    return line.startswith("# ") or (line.startswith("#") and separator not in line)


def count_cells(cells: Sequence[str]) -> int:
    """Return the number of `cells` up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def fill_names(cells: Sequence[str]) -> list[str]:
    """Name the empty `cells` of a header as pandas does."""
    return [cell or f"{UNNAMED_PREFIX}{index}" for index, cell in enumerate(cells)]


def find_header(head: str, required_columns: Sequence[str], options: ParseOptions) -> Header:
    """Return the header of the file that starts with `head`."""
    lines = re.split(r"\r\n|\r|\n", head, maxsplit=MAX_HEAD_LINES)[:MAX_HEAD_LINES]
    header = (
        _declare_header(lines, options.header) if options.header else _search_header(lines, required_columns)
    )
    require_columns(fill_names(header.names), required_columns)
    if options.header_row_count == 2:
        header = _join_header_rows(lines, header, required_columns)
    rows, names = _split_rows(lines[header.line_count :], header.separator), header.names
    width = mode([len(names), *map(len, rows)])
    if width > len(names) and max(map(count_cells, rows)) > len(names):
        width = len(names)
    return header._replace(names=fill_names(names + [""] * (width - len(names))), width=width)


def _split_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    rows = (
        split_line(line, separator) for line in lines[:MAX_TITLE_LINES] if not is_comment(line, separator)
    )
    return [cells for cells in rows if any(cells)]


def _declare_header(lines: Sequence[str], names: Sequence[str]) -> Header:
    """Return the header `names`, with the separator that splits the rows into as many cells."""
    for separator in SEPARATORS + WHITESPACE:
        rows = _split_rows(lines, separator)
        if rows and median_low(map(count_cells, rows)) <= len(names) <= max(map(len, rows)):
            return Header(0, separator, list(names))
    raise CityaheadError(f"`header` has {len(names)} names, and the rows have another number of cells")


def _search_header(lines: Sequence[str], required_columns: Sequence[str]) -> Header:
    """Return the first line with the most of `required_columns` that is as wide as the rows after it."""
    expected = set(map(normalize_field_name, required_columns))
    comment_count = next((index for index, line in enumerate(lines) if not line.startswith("#")), 0)
    candidates = [
        Header(index + 1, separator, split_line(line, separator))
        for index, line in enumerate(lines[: comment_count + MAX_TITLE_LINES])
        for separator in SEPARATORS
        if separator in line and line.strip(separator)
    ]
    scores = [len(expected.intersection(map(normalize_field_name, fill_names(c.names)))) for c in candidates]
    if not (best_score := max(scores, default=0)):
        return next(iter(candidates), Header(1, ",", split_line(lines[0], ",")))
    best = [candidate for candidate, score in zip(candidates, scores, strict=True) if score == best_score]
    for header in best:
        rows = _split_rows(lines[header.line_count : header.line_count + 9], header.separator)
        if count_cells(header.names) >= median_low([*map(count_cells, rows)] or [0]):
            return header
    return best[0]


def _join_header_rows(lines: Sequence[str], header: Header, required_columns: Sequence[str]) -> Header:
    """`header` is either row. It is the second if the next line has a value in a required column."""
    expected = set(map(normalize_field_name, required_columns))
    keys = {
        i: name for i, name in enumerate(fill_names(header.names)) if normalize_field_name(name) in expected
    }
    next_row = split_line("".join(lines[header.line_count : header.line_count + 1]), header.separator)
    is_second = any(re.search(r"\d", cell) for index, cell in enumerate(next_row) if index in keys)
    line_count = header.line_count + (not is_second)
    if not 2 <= line_count <= len(lines):
        raise CityaheadError("wide.header_rows needs two header rows, and the file has one")
    rows = (split_line(line, header.separator) for line in lines[line_count - 2 : line_count])
    names, top, bottom = [], "", ""
    for index, cells in enumerate(zip_longest(*rows, fillvalue="")):
        if index in keys or not any(cells):
            names.append(keys.get(index, ""))
        else:
            top, bottom = cells[0] or top, cells[1] or bottom
            names.append(f"{top}{LEVEL_SEPARATOR}{bottom}" if top and bottom else top or bottom)
    return Header(line_count, header.separator, names)
