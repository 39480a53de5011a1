"""Reads Protobuf payloads as JSON values. Unlike Protobuf's own JSON, zeros stay and integers are numbers."""

import base64
import binascii
from collections.abc import Callable, Iterable
from datetime import UTC
from functools import lru_cache
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from cityahead.errors import CityaheadError
from cityahead.pipeline.codecs.protobuf_writer import is_wrapper

MAX_INDEX_COUNT = 100


def _parse_descriptor(name: str, text: str) -> Any:
    try:
        descriptor = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    except binascii.Error:
        raise CityaheadError("schema_registry must serve Protobuf schemas with format=serialized") from None
    descriptor.name = name
    return descriptor


def _add_file(pool: Any, descriptor: Any, names: set[str]) -> None:
    """A registry omits the references to Protobuf's own files, such as timestamp.proto."""
    for name in descriptor.dependency:
        if name not in names and name.startswith("google/protobuf/"):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            _add_file(
                pool, descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb), names
            )
    if descriptor.name not in names:
        names.add(descriptor.name)
        pool.Add(descriptor)


def _read_varint(payload: bytes, start: int) -> tuple[int, int]:
    """Return the zigzag integer at `start`, and the index after it."""
    value = 0
    for index in range(start, start + 5):
        value |= (payload[index] & 0x7F) << 7 * (index - start)
        if payload[index] < 0x80:
            return (value >> 1) ^ -(value & 1), index + 1
    raise ValueError("a message index is too long")


def _split_indexes(payload: bytes) -> tuple[tuple[int, ...], bytes]:
    """Return the path of the message type in its file, and the message. An empty path is the first type."""
    index_count, start = _read_varint(payload, 0)
    indexes = []
    for _ in range(min(index_count, MAX_INDEX_COUNT)):
        index, start = _read_varint(payload, start)
        indexes.append(index)
    return tuple(indexes) or (0,), payload[start:]


def _convert_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return _convert_message(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value


def _convert_field(message: Any, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        item_field = field.message_type.fields_by_name["value"]
        return {str(key): _convert_value(item_field, value[key]) for key in sorted(value)}
    if field.is_repeated:
        return [_convert_value(field, item) for item in value]
    return _convert_value(field, value)


def _convert_message(message: Any) -> Any:
    descriptor = message.DESCRIPTOR
    if descriptor.full_name == "google.protobuf.Timestamp":
        return message.ToDatetime(UTC)
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return message.value
    if descriptor.file.package == "google.protobuf":
        return json_format.MessageToDict(message)
    values = {field.name: _convert_field(message, field) for field in descriptor.fields}
    return next((v for v in values.values() if v is not None), None) if is_wrapper(descriptor) else values


def create_reader(text: str, references: Iterable[tuple[str, str]]) -> Callable[[bytes], Any]:
    """Return a decoder for payloads, with their message indexes, of the serialized descriptor `text`."""
    pool, names, root = (
        descriptor_pool.DescriptorPool(),
        set[str](),
        _parse_descriptor("_payload.proto", text),
    )
    for descriptor in (*(_parse_descriptor(*reference) for reference in references), root):
        _add_file(pool, descriptor, names)

    @lru_cache(256)
    def get_message_class(indexes: tuple[int, ...]) -> Any:
        path, types = [root.package], root.message_type
        for index in indexes:
            path, types = [*path, types[index].name], types[index].nested_type
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(filter(None, path))))

    def read_payload(payload: bytes) -> Any:
        indexes, data = _split_indexes(payload)
        return _convert_message(get_message_class(indexes).FromString(data))

    return read_payload
