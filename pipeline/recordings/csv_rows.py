"""Reads CSV as text cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array, normalize_field_name
from cityahead.operators.interfaces import RejectedRecord
from cityahead.pipeline.recordings.headers import (
    LEVEL_SEPARATOR,
    WHITESPACE,
    Header,
    count_cells,
    fill_names,
    find_header,
    is_comment,
    split_line,
)
from cityahead.pipeline.recordings.numbers import get_bytes
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.validation import to_mask

BLOCK_BYTES = 1 << 20
UNCLOSED_QUOTE = "a quote is opened and never closed, so the rows after it cannot be separated"
_PADDING = " \t\N{BYTE ORDER MARK}"

RaggedRows = list[tuple[int, str]]
"""The number and text of each row that has more or fewer cells than most."""
Unparsed = list[tuple[RejectedRecord, bytes]]


def read_csv_rows(
    open_stream: Callable[[], pa.NativeFile],
    head: str,
    required_columns: Sequence[str],
    options: ParseOptions,
) -> Iterator[Rows]:
    """Yield the rows of the stream that `open_stream` returns. `head` is the text of its start."""
    header = find_header(head, required_columns, options)
    for columns, row_numbers, ragged_rows, is_last in _read_blocks(open_stream, header):
        if header.separator == WHITESPACE:
            columns, row_numbers, ragged_rows = _split_on_whitespace(columns[0], row_numbers, header)
        columns += [pa.repeat("", len(row_numbers))] * (len(header.names) - len(columns))
        cut_row_number = ragged_rows[-1][0] if is_last and not _has_final_line_end(open_stream) else 0
        padded, unparsed = _pad_ragged_rows(ragged_rows, header, required_columns, cut_row_number)
        if padded:
            order = np.argsort(row_numbers := np.append(row_numbers, list(padded)))
            cells = (pa.array(texts, pa.string()) for texts in zip(*padded.values(), strict=True))
            columns = [pa.concat_arrays(parts).take(order) for parts in zip(columns, cells, strict=True)]
            row_numbers = row_numbers[order]
        table, row_numbers = _select_data_rows(columns, row_numbers, header, required_columns)
        yield Rows(table, row_numbers, unparsed, untyped_columns=header.names, separator=header.separator)


def _read_blocks(
    open_stream: Callable[[], pa.NativeFile], header: Header
) -> Iterator[tuple[list[pa.Array], Array, RaggedRows, bool]]:
    """Yield columns, their row numbers, the ragged rows among them, and whether the last ends the file."""
    ragged_rows: RaggedRows = []

    def skip_ragged_row(row: Any) -> str:
        ragged_rows.append((row.number, row.text))
        return "skip"

    is_line_per_cell = header.separator == WHITESPACE
    keys = [str(index) for index in range(1 if is_line_per_cell else header.width)]
    read_options = pa.csv.ReadOptions(
        use_threads=False, block_size=BLOCK_BYTES, skip_rows=header.line_count, column_names=keys
    )
    parse_options = pa.csv.ParseOptions(
        delimiter=LEVEL_SEPARATOR if is_line_per_cell else header.separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=skip_ragged_row,
    )
    convert_options = pa.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()))
    next_row_number = header.line_count + 1
    try:
        with (
            open_stream() as stream,
            pa.csv.open_csv(stream, read_options, parse_options, convert_options) as reader,
        ):
            for batch in reader:
                skipped = [number for number, _ in ragged_rows[:]]
                row_numbers = np.arange(next_row_number, next_row_number + len(batch) + len(skipped))
                row_numbers = row_numbers[~np.isin(row_numbers, skipped)][: len(batch)]
                next_row_number = int(row_numbers[-1]) + 1 if len(batch) else next_row_number
                ragged_in_batch = ragged_rows[: np.searchsorted(skipped, next_row_number)]
                del ragged_rows[: len(ragged_in_batch)]
                yield batch.columns, row_numbers, ragged_in_batch, False
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise UnicodeError from None
        if "straddl" in str(error):
            raise CityaheadError(f"after row {next_row_number - 1}: {UNCLOSED_QUOTE}") from None
        if not re.search("Empty CSV|Could not skip", str(error)):
            raise
    if ragged_rows:
        yield [pa.array([], pa.string())] * len(keys), np.arange(0), ragged_rows, not is_line_per_cell


def _has_final_line_end(open_stream: Callable[[], pa.NativeFile]) -> bool:
    last_block = b""
    with open_stream() as stream:
        while block := stream.read(BLOCK_BYTES):
            last_block = block
    return last_block.endswith((b"\n", b"\r"))


def _split_on_whitespace(
    lines: pa.Array, row_numbers: Array, header: Header
) -> tuple[list[pa.Array], Array, RaggedRows]:
    cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    is_complete = to_mask(pc.equal(pc.list_value_length(cells), len(header.names)))
    ragged_rows = zip(row_numbers[~is_complete].tolist(), lines.filter(~is_complete).to_pylist(), strict=True)
    columns = [pc.list_element(cells.filter(is_complete), index) for index in range(len(header.names))]
    return columns, row_numbers[is_complete], list(ragged_rows)


def _pad_ragged_rows(
    ragged_rows: RaggedRows, header: Header, required_columns: Sequence[str], cut_row_number: int
) -> tuple[dict[int, list[str]], Unparsed]:
    """Return the cells of the rows that differ from the header only in trailing empty cells, and the rest."""
    padded, unparsed, width = {}, [], len(header.names)
    for number, text in ragged_rows:
        cells = split_line(text, header.separator)
        if "\n" in text and _has_merged_rows(pa.array(cells, pa.string()), header).any():
            raise CityaheadError(f"row {number}: {UNCLOSED_QUOTE}")
        if is_comment(text, header.separator) or not any(cells):
            continue
        if count_cells(cells) <= width and header.separator != WHITESPACE and number != cut_row_number:
            padded[number] = (cells + [""] * width)[:width]
        elif _count_required_names(pa.array(cells), required_columns).sum() >= _get_min_names(
            required_columns
        ):
            _require_same_header(cells, number, header)
        else:
            detail = f"the row does not have the header's {width} cells"
            unparsed.append((RejectedRecord(number, "malformed", detail), text.encode()))
    return padded, unparsed


def _select_data_rows(
    columns: list[pa.Array], row_numbers: Array, header: Header, required_columns: Sequence[str]
) -> tuple[pa.Table, Array]:
    """Unquote `columns`, and drop the empty rows and the repetitions of the header."""
    unquoted, is_skipped = [], np.ones(len(row_numbers), bool)
    for cells in columns:
        characters = get_bytes(cells).tobytes()
        if b"\n" in characters and (is_merged := _has_merged_rows(cells, header)).any():
            raise CityaheadError(f"row {row_numbers[is_merged.argmax()]}: {UNCLOSED_QUOTE}")
        if b'"' in characters:  # pyarrow does not unquote a cell that starts with a space.
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        if is_skipped.any():
            is_skipped &= to_mask(pc.equal(pc.ascii_trim_whitespace(cells), ""))
        unquoted.append(cells)
    for index in _find_header_rows(unquoted, required_columns):
        _require_same_header([cells[index].as_py() for cells in unquoted], row_numbers[index], header)
        is_skipped[index] = True
    table = pa.table(unquoted, names=header.names)
    return (table.filter(~is_skipped), row_numbers[~is_skipped]) if is_skipped.any() else (table, row_numbers)


def _find_header_rows(columns: list[pa.Array], required_columns: Sequence[str]) -> list[int]:
    """A search of each column's bytes rules out most batches, at a small part of the cost of its cells."""
    contents = [get_bytes(cells).tobytes().lower() for cells in columns]
    names = sorted((name.encode().lower() for name in required_columns), key=len)
    # A header has most of the names, and so one of the longer half.
    if not any(name in content for name in names[len(names) // 2 :] for content in contents):
        return []
    name_counts = sum(
        _count_required_names(cells, required_columns)
        for cells, content in zip(columns, contents, strict=True)
        if any(name in content for name in names)
    )
    return list(np.flatnonzero(name_counts >= _get_min_names(required_columns)).tolist())


def _get_min_names(required_columns: Sequence[str]) -> int:
    """Return how many of `required_columns` a row must name to be a header."""
    return len(required_columns) // 2 + 1


def _count_required_names(cells: pa.Array, required_columns: Sequence[str]) -> Array:
    names = pc.utf8_lower(pa.array(required_columns, pa.string()))
    return to_mask(pc.is_in(pc.utf8_lower(pc.utf8_trim(cells, _PADDING)), names))


def _require_same_header(cells: Sequence[str], row_number: int, header: Header) -> None:
    padded = [cell.strip(_PADDING) for cell in cells] + [""] * (len(header.names) - len(cells))
    if [*map(normalize_field_name, fill_names(padded))] != [*map(normalize_field_name, header.names)]:
        raise CityaheadError(
            f"row {row_number} is a second header, with other columns: "
            "split the file there, and pass each part as a file"
        )


def _has_merged_rows(cells: pa.Array, header: Header) -> Any:
    """Return which `cells` span lines and hold a row's separators, as after an unclosed quote."""
    separator_counts = pc.count_substring(cells, header.separator).to_numpy()
    return to_mask(pc.match_substring_regex(cells, r"\n.")) & (separator_counts >= header.width - 1)
