"""Compares and joins the cells of columns of any type as text."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cityahead.pipeline.importers.mapping import Value, to_list
from cityahead.pipeline.recordings.fields import normalize_text
from cityahead.pipeline.validation import to_mask


def to_text(column: pa.Array) -> pa.Array:
    """Convert any scalar type to normalized text, and a nested type to null."""
    if pa.types.is_nested(column.type):
        return pa.nulls(len(column), pa.string())
    return normalize_text(column.cast(pa.string()))


def match_values(column: pa.Array, values: list[Value] | Value) -> Any:
    texts = [
        value if isinstance(value, str) else to_text(pa.array([value]))[0].as_py()
        for value in to_list(values)
    ]
    return to_mask(pc.is_in(to_text(column).fill_null(""), normalize_text(pa.array(texts, pa.string()))))


def join_time_parts(parts: list[pa.Array]) -> pa.Array:
    """Join a date and a time of day, or a year, month, day, hour, minute and second."""
    # A spreadsheet or a portal writes a date as its midnight.
    date = pc.replace_substring_regex(parts[0], r"[ T](00:00(:00(\.0+)?)?|12:00:00 AM)$", "")
    spaced = pc.binary_join_element_wise(date, *parts[1:], " ")
    if len(parts) == 2:
        return spaced
    pieces = [piece for pair in zip(parts, "-- :: ", strict=False) for piece in pair][:-1]
    return pc.if_else(pc.ascii_is_decimal(parts[0]), pc.binary_join_element_wise(*pieces, ""), spaced)
