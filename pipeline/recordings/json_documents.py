"""Reads a file that is one JSON value, and finds the array of rows in it."""

import codecs
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.pipeline.recordings.findings import format_names

MAX_DOCUMENT_BYTES = 1 << 30
MAX_ARRAY_DEPTH = 4


def decode_json(text: bytes | msgspec.Raw, value_type: Any = Any) -> Any:
    """Parse `text` as a value of the msgspec type `value_type`."""
    try:
        return msgspec.json.decode(text, type=value_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CityaheadError(str(error)) from None


def read_document(stream: pa.NativeFile) -> bytes:
    """Return all of `stream`, without a BOM."""
    content = bytearray()
    while block := stream.read(1 << 22):
        content += block
        if len(content) > MAX_DOCUMENT_BYTES:
            raise CityaheadError(f"the document is over {MAX_DOCUMENT_BYTES >> 20:,} MiB")
    return bytes(content).removeprefix(codecs.BOM_UTF8)


def select_records(document: bytes, path: str) -> list[bytes]:
    """Return the items of the array at the dotted `path` of `document`.

    Each object also gets the scalar fields around the array, such as a response's time, unless it has them.
    """
    value, shared = msgspec.Raw(document), dict[str, msgspec.Raw]()
    for name in path.split("."):
        fields = decode_json(value, dict[str, msgspec.Raw])
        if name not in fields:
            raise CityaheadError(
                f'there is no array at records = "{path}"{describe_arrays(decode_json(document))}'
            )
        shared |= {key: cell for key, cell in fields.items() if memoryview(cell)[0] not in b"[{"}
        value = fields[name]
    items = decode_json(value, list[dict[str, msgspec.Raw]])
    return [msgspec.json.encode(shared | item) for item in items]


def describe_arrays(document: Any) -> str:
    """Return advice that names the arrays of objects in `document`, or "" if it has none."""
    paths = list(_find_arrays(document, ()))
    if not paths:
        return ""
    return f', with rows in {format_names(paths)}: set records = "{paths[0]}" in a mapping'


def _find_arrays(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, dict) and len(names) < MAX_ARRAY_DEPTH:
        for name, item in value.items():
            yield from _find_arrays(item, (*names, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield ".".join(names)
