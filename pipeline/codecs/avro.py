"""Reads Avro payloads as JSON values, and writes the messages of a job as Avro."""

from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any

import fastavro
import msgspec
from msgspec import inspect

NAMESPACE = "cityahead"
_SCALAR_TYPES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
    inspect.BytesType: "bytes",
    inspect.NoneType: "null",
}


def create_reader(text: str, references: Iterable[tuple[str, str]]) -> Callable[[bytes], Any]:
    """Return a decoder for payloads that were written with the schema `text`."""
    named_schemas: dict[str, Any] = {}
    for _, reference in references:
        fastavro.parse_schema(msgspec.json.decode(reference), named_schemas)
    read: Any = fastavro.schemaless_reader
    schema = msgspec.json.decode(text)
    if isinstance(schema, dict) and schema.get("type") == "record":
        parsed = fastavro.parse_schema(schema, named_schemas)
        return lambda payload: read(BytesIO(payload), parsed)
    # fastavro keeps named types only with a record. A record of one field is encoded as that field.
    envelope = {"type": "record", "name": "_Payload", "fields": [{"name": "value", "type": schema}]}
    parsed = fastavro.parse_schema(envelope, named_schemas)
    return lambda payload: read(BytesIO(payload), parsed)["value"]


def _convert_type(type_info: inspect.Type, defined_names: set[str]) -> Any:
    match type_info:
        case inspect.StructType(cls=struct, fields=fields):
            if struct.__name__ in defined_names:
                return struct.__name__
            defined_names.add(struct.__name__)
            converted = [_convert_field(field, defined_names) for field in fields]
            return {"type": "record", "name": struct.__name__, "namespace": NAMESPACE, "fields": converted}
        case inspect.DictType(value_type=value):
            return {"type": "map", "values": _convert_type(value, defined_names)}
        case inspect.CollectionType(item_type=item) | inspect.TupleType(item_types=[item, *_]):
            return {"type": "array", "items": _convert_type(item, defined_names)}
        case inspect.UnionType(types=types):  # A default must have the first type.
            return sorted((_convert_type(t, defined_names) for t in types), key=lambda name: name != "null")
    return _SCALAR_TYPES[type(type_info)]


def _convert_field(field: inspect.Field, defined_names: set[str]) -> dict[str, Any]:
    converted = {"name": field.encode_name, "type": _convert_type(field.type, defined_names)}
    if field.default_factory is not msgspec.NODEFAULT:
        return converted | {"default": field.default_factory()}
    return converted if field.required else converted | {"default": field.default}


class AvroWriter:
    schema_type = "AVRO"

    def __init__(self, message_type: Any) -> None:
        self.schema: Any = _convert_type(inspect.type_info(message_type), set())
        self.registered_text = msgspec.json.encode(self.schema).decode()
        self._schema = fastavro.parse_schema(self.schema)

    def encode_message(self, message: msgspec.Struct) -> bytes:
        fastavro.schemaless_writer(
            stream := BytesIO(),
            self._schema,
            msgspec.to_builtins(message, builtin_types=[bytes]),
            disable_tuple_notation=True,
        )
        return stream.getvalue()
