"""The rules for input records and their fields. Files and topics share them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta

from cityahead.operators.events import LATEST_TIME, MAX_ID_LENGTH, Array, Field
from cityahead.operators.interfaces import RejectedRecord

MAX_RECORD_BYTES = 2 * 1024 * 1024
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_MAX_JSON_TIME = 2**62


class Violation(NamedTuple):
    mask: Array
    """[values], True where the rule is broken."""
    detail: str
    """Names the field and the rule. It holds no value, which could be a card id."""


def to_mask(booleans: pa.Array) -> Array:
    """Convert an Arrow boolean array to NumPy, with False for null."""
    mask: Array = (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(False)
    return mask


def is_time_out_of_range(times_ms: Array) -> Array:
    """Also True from 1e9 to 5e9: those are epoch seconds, which would be read as a few weeks of 1970."""
    mask: Array = (times_ms < 0) | (times_ms >= LATEST_TIME) | ((times_ms >= 1e9) & (times_ms < 5e9))
    return mask


def find_violations(field: Field, values: Any, name: str) -> Iterator[Violation]:
    """Check a column against the type and range of `field`. Absent values break none of these rules.

    `values` is an Arrow string array with nulls for a text field, and otherwise a NumPy array with NaNs.
    `name` is the column's name in the input.
    """
    if field.kind == "time":
        detail = f"`{name}` must be from 1970 to 2104, and epoch milliseconds rather than seconds"
        yield Violation(is_time_out_of_range(values), detail)
    elif field.kind == "number":
        limit = f"within ±{field.largest:g}" if field.largest < 1e308 else "finite"
        yield Violation(np.abs(values) > field.largest, f"`{name}` must be {limit}")
    elif field.choices:
        is_unknown = ~to_mask(pc.is_in(values, pa.array([*field.choices, None])))
        yield Violation(is_unknown, f"`{name}` must be one of {', '.join(field.choices)}")
    elif (pc.max(pc.binary_length(values)).as_py() or 0) > MAX_ID_LENGTH:
        is_too_long = to_mask(pc.greater(pc.utf8_length(values), MAX_ID_LENGTH))
        yield Violation(is_too_long, f"`{name}` is over {MAX_ID_LENGTH} characters")


def build_json_type(field: Field) -> Any:
    """Return the msgspec type of a value of `field`, which is also its published JSON Schema.

    msgspec enforces its limits while it parses. It cannot bound a date-time, or the length of an integer id.
    """
    if field.choices:
        return Literal[field.choices]
    if field.kind == "text":
        return Annotated[str, Meta(min_length=int(field.required), max_length=MAX_ID_LENGTH)] | int
    if field.kind == "time":
        return Annotated[datetime, Meta(tz=True)] | Annotated[float, Meta(ge=0, le=_MAX_JSON_TIME)]
    number = Annotated[float, Meta(ge=-field.largest, le=field.largest)]
    return number | bool if field.is_flag else number


def check_record_value(index: int, value: bytes | None) -> RejectedRecord | None:
    """Return the rejection of the Kafka record at `index` if its `value` is null or too large to parse."""
    if value is None:
        return RejectedRecord(index, "malformed", "the value is null")
    if len(value) > MAX_RECORD_BYTES:
        return RejectedRecord(index, "limit", f"the record is over {MAX_RECORD_BYTES} bytes")
    return None
