"""The framing of a Confluent-compatible schema registry: a schema's id, before the payload or in a header."""

from collections.abc import Iterable
from uuid import UUID

KEY_HEADER, VALUE_HEADER = "__key_schema_id", "__value_schema_id"
_ID_LENGTHS = {0: 5, 1: 17}
"""By magic byte, the length with that byte: a 32-bit id, or a GUID."""

Headers = Iterable[tuple[str, bytes | None]]


class UndecodableValue(bytes):
    """A framed value that its schema could not decode."""

    detail = ""


def split_frame(data: bytes, headers: Headers, header_name: str) -> tuple[bytes, bytes] | None:
    """Return the schema id with its magic byte, and the rest, or None if `data` is not framed.

    For Protobuf the rest starts with the message indexes, which a header holds too.
    """
    for name, header in headers:
        if name == header_name and header:
            data = header + data
            break
    length = _ID_LENGTHS.get(data[0]) if data else None
    return (data[:length], data[length:]) if length and len(data) >= length else None


def format_schema_id(schema_id: bytes) -> str:
    """Return the number or the GUID of an id from `split_frame`."""
    return str(UUID(bytes=schema_id[1:]) if schema_id[0] else int.from_bytes(schema_id[1:]))


def build_prefix(schema_number: int) -> bytes:
    return b"\0" + schema_number.to_bytes(4)


def describe_binary_value(value: bytes, headers: Headers = ()) -> str | None:
    """Return why `value` was not converted to JSON, or None if it is in no known binary format."""
    if isinstance(value, UndecodableValue):
        return value.detail
    if value.startswith(b"Obj\x01"):
        return "the record is an Avro container file: produce it with a schema registry's serializer"
    if frame := split_frame(value, headers, VALUE_HEADER):
        return (
            f"the record is Avro, Protobuf or JSON Schema with the schema id {format_schema_id(frame[0])}: "
            "set schema_registry"
        )
    return None
