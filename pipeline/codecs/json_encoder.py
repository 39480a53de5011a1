"""Encodes batches of messages as JSON, one column at a time."""

from functools import lru_cache

import msgspec
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.columns import OPTIONAL_FIELD, Messages
from cityahead.operators.events import Array

Fragments = list[bytes | pa.BinaryArray]
"""Constants and columns. A row's JSON text is their concatenation."""

MAX_ROW_WISE_BYTES = 32 * 1024
"""Below this size, the fixed cost of each column outweighs that of building Python objects."""

_encoder = msgspec.json.Encoder()
_get_scalar = lru_cache(256)(pa.scalar)  # Converting a constant costs as much as joining a small batch.


def encode_records(messages: Messages) -> list[bytes]:
    """Return each message as one JSON value."""
    if not isinstance(messages, pa.RecordBatch):
        return list(map(_encoder.encode, messages))
    if not len(messages):
        return []
    if messages.get_total_buffer_size() <= MAX_ROW_WISE_BYTES and _is_plain(messages.to_struct_array()):
        return list(map(_encoder.encode, messages.to_pylist()))
    values: list[bytes] = _join(_encode_structs(messages.to_struct_array())).to_numpy(False).tolist()
    return values


def encode_lines(messages: Messages) -> bytes | memoryview:
    """Return the messages as JSON Lines."""
    if not isinstance(messages, pa.RecordBatch):
        return _encoder.encode_lines(messages)
    if not len(messages):
        return b""
    return _get_bytes(_join([*_encode_structs(messages.to_struct_array()), b"\n"])).data


def _is_plain(column: pa.Array) -> bool:
    """Return whether `to_pylist` gives the JSON values of `column`: no map, float32 or omitted field."""
    if pa.types.is_struct(column.type):
        return all(
            not (child.null_count and field.metadata == OPTIONAL_FIELD) and _is_plain(child)
            for field, child in zip(column.type, column.flatten(), strict=True)
        )
    if pa.types.is_list(column.type):
        return _is_plain(column.values)
    return not (pa.types.is_map(column.type) or pa.types.is_float32(column.type))


def _encode_column(column: pa.Array) -> Fragments:
    fragments = _encode_valid_values(column)
    return [pc.if_else(column.is_valid(), _join(fragments), b"null")] if column.null_count else fragments


def _encode_valid_values(column: pa.Array) -> Fragments:
    """The text of a null row is unspecified."""
    if pa.types.is_string(column.type):
        return _encode_strings(column)
    if pa.types.is_struct(column.type):
        return _encode_structs(column)
    if pa.types.is_map(column.type):
        entries = [*_encode_column(column.keys), b":", *_encode_column(column.items)]
        return [b"{", _join_items(entries, column.offsets), b"}"]
    if not pa.types.is_list(column.type):
        return [_encode_numbers(column, np.arange(len(column) + 1))]
    if pa.types.is_primitive(column.type.value_type) and not column.values.null_count:
        return [b"[", _encode_numbers(column.values, column.offsets.to_numpy()), b"]"]
    return [b"[", _join_items(_encode_column(column.values), column.offsets), b"]"]


def _encode_structs(structs: pa.StructArray) -> Fragments:
    """The first field is never optional."""
    fragments: Fragments = []
    for field, column in zip(structs.type, structs.flatten(), strict=True):
        key = (b"," if fragments else b"{") + _encoder.encode(field.name) + b":"
        if column.null_count and field.metadata == OPTIONAL_FIELD:
            fragments.append(pc.if_else(column.is_valid(), _join([key, *_encode_valid_values(column)]), b""))
        else:
            fragments += [key, *_encode_column(column)]
    return [*fragments, b"}"]


def _encode_strings(strings: pa.StringArray) -> Fragments:
    texts = strings.view(pa.binary())
    data = _get_bytes(texts)
    if ((data < ord(" ")) | (data == ord('"')) | (data == ord("\\"))).any():
        return [pa.array(list(map(_encoder.encode, strings.to_pylist())), pa.binary())]
    return [b'"', texts, b'"']


def _encode_numbers(numbers: pa.Array, offsets: Array) -> pa.BinaryArray:
    """Return the numbers or booleans between each two consecutive `offsets`, with commas between them."""
    if numbers.null_count:
        numbers = numbers.fill_null(pa.scalar(0).cast(numbers.type))
    text = orjson.dumps(numbers.to_numpy(False), option=orjson.OPT_SERIALIZE_NUMPY)
    # Number i follows separator i: the opening bracket, or a comma. The closing bracket is the last.
    is_separator = np.frombuffer(text, np.uint8) == ord(",")
    is_separator[[0, -1]] = True
    starts = np.flatnonzero(is_separator)[offsets].astype(np.int32)
    runs = pa.Array.from_buffers(
        pa.binary(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(text)]
    )
    return pc.binary_replace_slice(runs, 0, 1, b"")


def _join_items(items: Fragments, offsets: pa.Int32Array) -> pa.BinaryArray:
    return pc.binary_join(pa.ListArray.from_arrays(offsets, _join(items)), _get_scalar(b","))


def _join(fragments: Fragments) -> pa.BinaryArray:
    merged: Fragments = []
    for fragment in fragments:
        if merged and isinstance(fragment, bytes) and isinstance(merged[-1], bytes):
            merged[-1] += fragment
        else:
            merged.append(fragment)
    if len(merged) == 1:
        return merged[0]
    arguments = [_get_scalar(fragment) if isinstance(fragment, bytes) else fragment for fragment in merged]
    return pc.binary_join_element_wise(*arguments, _get_scalar(b""))


def _get_bytes(texts: pa.BinaryArray) -> Array:
    """Return the concatenated rows of `texts` as a view of unsigned bytes."""
    _, offset_buffer, data_buffer = texts.buffers()
    start, end = np.frombuffer(offset_buffer, np.int32)[[texts.offset, texts.offset + len(texts)]]
    return np.frombuffer(data_buffer or b"", np.uint8)[start:end]
