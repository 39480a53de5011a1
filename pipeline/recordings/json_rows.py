"""Reads JSON objects as rows. A nested field is the column `outer.inner`."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from cityahead.errors import CityaheadError
from cityahead.operators.events import normalize_field_name
from cityahead.operators.interfaces import RejectedRecord
from cityahead.pipeline.recordings.json_documents import (
    decode_json,
    describe_arrays,
    read_document,
    select_records,
)
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.validation import JSON_ERRORS, MAX_RECORD_BYTES, check_record_value

FIRST_BLOCK_BYTES, BLOCK_BYTES = 1 << 15, 1 << 21
DOCUMENT_BATCH_ROWS = 16_384
MAX_FIELDS, MAX_DEPTH, MAX_CELLS = 10_000, 8, 1 << 21
NON_SCALAR = "\0"
"""Replaces an object, array or boolean in a column of mixed types."""
FRACTION_PREFIX = "\f"
"""Marks a non-integer in such a column. Only the number and time parsers trim it, so it is never an id."""
_ARROW_TYPES = {
    frozenset(): pa.null(),
    frozenset([str]): pa.string(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([bool]): pa.bool_(),
}
_parse_json = msgspec.json.Decoder().decode


def _flatten_object(fields: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    flat = dict(fields)
    for name, value in fields.items():
        if type(value) is dict and depth < MAX_DEPTH:
            flat |= {f"{name}.{inner}": cell for inner, cell in _flatten_object(value, depth + 1).items()}
    return flat


def _format_value(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    if type(value) not in (int, float):
        return NON_SCALAR
    if value == int(value):
        return str(int(value))
    sign, digits, exponent = Decimal(repr(value)).as_tuple()  # No decimal mark, so no dialect changes it.
    return f"{FRACTION_PREFIX}{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def build_object_rows(objects: Sequence[dict[str, Any]], row_numbers: Sequence[int]) -> Iterator[Rows]:
    """Yield flat `objects` as rows, in batches of at most `MAX_CELLS` cells and `MAX_FIELDS` columns."""
    names = dict.fromkeys(name for fields in objects for name in fields)
    if len(objects) > 1 and (len(names) > MAX_FIELDS or len(names) * len(objects) > MAX_CELLS):
        half = len(objects) // 2
        yield from build_object_rows(objects[:half], row_numbers[:half])
        yield from build_object_rows(objects[half:], row_numbers[half:])
        return
    columns, mixed_columns = {}, set()
    for name in names:
        values = [fields.get(name) for fields in objects]
        value_types = frozenset(map(type, values)) - {type(None)}
        try:
            columns[name] = pa.array(values, _ARROW_TYPES[value_types])
        except (KeyError, OverflowError, pa.ArrowInvalid):
            columns[name] = pa.array(list(map(_format_value, values)), pa.string())
            mixed_columns.add(name)
    yield Rows(
        pa.table(columns),
        np.array(row_numbers, np.int64),
        untyped_columns=mixed_columns,
        get_raw_rows=lambda indices: [msgspec.json.encode(objects[index]) for index in indices],
    )


def parse_json_records(records: Iterable[tuple[int, bytes]]) -> Iterator[Rows]:
    """Yield the rows of `records`: pairs of a row number and a JSON object or array of objects."""
    objects, row_numbers, unparsed = [], [], []
    for number, text in records:
        if rejected := check_record_value(number, text):
            unparsed.append((rejected, text))
            continue
        try:
            decoded = _parse_json(text)
        except JSON_ERRORS as error:
            unparsed.append((RejectedRecord(number, "malformed", str(error)), text))
            continue
        items = decoded if type(decoded) is list else [decoded]
        if not all(type(item) is dict for item in items):
            detail = "the record is neither an object nor an array of objects"
            unparsed.append((RejectedRecord(number, "invalid", detail), text))
            continue
        items = [_flatten_object(item) if dict in map(type, item.values()) else item for item in items]
        if max(map(len, items), default=0) > MAX_FIELDS:
            unparsed.append(
                (RejectedRecord(number, "limit", f"an object has over {MAX_FIELDS} fields"), text)
            )
            continue
        objects += items
        row_numbers += [number] * len(items)
    for rows in build_object_rows(objects, row_numbers):
        rows.unparsed, unparsed = unparsed, []
        yield rows


def _read_line_blocks(stream: pa.NativeFile) -> Iterator[bytes]:
    """Yield blocks that end with a line feed. A line far over `MAX_RECORD_BYTES` loses its middle."""
    chunks = [stream.read(FIRST_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)]
    while chunks[-1] or len(chunks) == 1:
        if end := chunks[-1].rfind(b"\n") + 1:
            yield b"".join([*chunks[:-1], memoryview(chunks[-1])[:end]])
            chunks = [chunks[-1][end:]]
        elif sum(map(len, chunks[:-1])) > MAX_RECORD_BYTES:
            chunks.pop()
        chunks.append(stream.read(BLOCK_BYTES))
    if rest := b"".join(chunks):
        yield rest + b"\n"


def _parse_uniform_block(block: bytes, schema: pa.Schema, first_row_number: int) -> Rows | None:
    """Parse with Arrow. Return None unless each line is one object whose fields and types fit `schema`."""
    characters = np.frombuffer(block, np.uint8)
    starts = np.concatenate([[0], np.flatnonzero(characters == ord("\n")) + 1])
    if (characters[starts[:-1]] != ord("{")).any() or np.diff(starts).max() > MAX_RECORD_BYTES:
        return None
    try:
        table = pa.json.read_json(
            pa.BufferReader(block),
            pa.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    floats = (column for column in table.columns if column.type == pa.float64())  # JSON has no NaN.
    if len(table) != len(starts) - 1 or any(pc.all(pc.is_finite(c)).as_py() is False for c in floats):
        return None
    return Rows(
        table,
        np.arange(first_row_number, first_row_number + len(table)),
        get_raw_rows=lambda indices: [block[starts[index] : starts[index + 1]].rstrip() for index in indices],
    )


def _split_first_line(head: str) -> tuple[str, str]:
    """Return the first line that is not empty, and the text after it."""
    first, *rest = re.split(r"[\r\n]", head.strip(), maxsplit=1)
    return first.rstrip(), "".join(rest)


def _is_one_document(head: str) -> bool:
    """Return False for JSON Lines, even if each line holds an array."""
    first, rest = _split_first_line(head)
    if first.startswith("["):
        return not (rest and first.endswith("]"))
    return bool(rest) and first.endswith(("{", "[", ",")) and first.count("{") > first.count("}")


def _read_items(stream: pa.NativeFile, head: str, records_path: str | None) -> Iterator[bytes]:
    """Yield the rows of one document, or of each line if the lines are responses with `records_path`."""
    document = read_document(stream)
    if records_path:
        for text in [document] if _is_one_document(head) else filter(bytes.strip, document.splitlines()):
            yield from select_records(text, records_path)
    elif head.lstrip().startswith("["):
        yield from map(bytes, decode_json(document, list[msgspec.Raw]))
    else:
        yield document


def _require_no_envelope(stream: pa.NativeFile, head: str, required_columns: Sequence[str]) -> None:
    """Refuse a first object that lacks `required_columns`, and holds an array of objects."""
    first_line, rest = _split_first_line(head)
    document = first_line.encode() if rest and not _is_one_document(head) else read_document(stream)
    with suppress(*JSON_ERRORS):
        names = set(map(normalize_field_name, _flatten_object(value := _parse_json(document))))
        if not names.issuperset(map(normalize_field_name, required_columns)) and (
            advice := describe_arrays(value)
        ):
            raise CityaheadError(f"this is a JSON document{advice}")


def read_json_rows(
    open_stream: Callable[[], pa.NativeFile],
    head: str,
    required_columns: Sequence[str],
    records_path: str | None,
) -> Iterator[Rows]:
    """Yield the rows of the stream that `open_stream` returns. `head` is the text of its start."""
    if not records_path and head.lstrip().startswith("{") and re.search(r"\[\s*\{", head):
        with open_stream() as stream:
            _require_no_envelope(stream, head, required_columns)
    with open_stream() as stream:
        if records_path or _is_one_document(head):
            items = enumerate(_read_items(stream, head, records_path), 1)
            while batch := list(islice(items, DOCUMENT_BATCH_ROWS)):
                yield from parse_json_records(batch)
            return
        types: dict[str, pa.DataType] = {}
        line = 1
        for block in _read_line_blocks(stream):
            if types and (uniform_rows := _parse_uniform_block(block, pa.schema(types), line)):
                line += len(uniform_rows)
                yield uniform_rows
                continue
            lines = block.splitlines()
            numbered = ((n, text.rstrip(b", \t")) for n, text in enumerate(lines, line) if text.strip())
            for rows in parse_json_records(numbered):
                if len(types) < MAX_FIELDS:
                    types |= {f.name: f.type for f in rows.table.schema if f.name not in rows.untyped_columns}
                yield rows
            line += len(lines)
