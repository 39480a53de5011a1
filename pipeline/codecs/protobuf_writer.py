"""Writes the messages of a job as Protobuf.

Protobuf cannot nest collections, or put a union or a null in one. Such a value is in a wrapper message.
"""

import base64
from collections.abc import Iterator
from typing import Any

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from msgspec import inspect

PACKAGE, WRAPPER_SUFFIX = "cityahead", "Wrapper"
_FIRST_MESSAGE_INDEXES = b"\0"
_Field: Any = descriptor_pb2.FieldDescriptorProto
_SCALAR_TYPES = {
    inspect.BoolType: "bool",
    inspect.IntType: "int64",
    inspect.FloatType: "double",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
    inspect.BytesType: "bytes",
}
_VALUE_TYPES = {bool: "bool", int: "int64", float: "double", str: "string", bytes: "bytes"}


def is_wrapper(descriptor: Any) -> bool:
    return bool(descriptor.file.package == PACKAGE and descriptor.name.endswith(WRAPPER_SUFFIX))


def _get_item_type(type_info: inspect.Type) -> inspect.Type | None:
    match type_info:
        case inspect.CollectionType(item_type=item) | inspect.TupleType(item_types=[item, *_]):
            return item
        case inspect.DictType(value_type=item):
            return item
    return None


def _get_alternatives(type_info: inspect.Type) -> list[inspect.Type]:
    types = type_info.types if isinstance(type_info, inspect.UnionType) else [type_info]
    return [alternative for alternative in types if not isinstance(alternative, inspect.NoneType)]


class _DescriptorBuilder:
    """Fields are numbered in the order of their struct. The root is the file's first message."""

    def __init__(self, root: inspect.Type) -> None:
        self.file: Any = descriptor_pb2.FileDescriptorProto(
            name="cityahead.proto", package=PACKAGE, syntax="proto3"
        )
        self._define_type(root)

    def _define_type(self, type_info: inspect.Type) -> str:
        """Return the name of a type that holds one `type_info`, and define it if it is a new message."""
        if scalar := _SCALAR_TYPES.get(type(type_info)):
            return scalar
        if isinstance(type_info, inspect.StructType):
            name, fields = (
                type_info.cls.__name__,
                {field.encode_name: field.type for field in type_info.fields},
            )
        elif item := _get_item_type(type_info):
            item_name = self._define_type(item).removesuffix(WRAPPER_SUFFIX)
            kind = "Map" if isinstance(type_info, inspect.DictType) else "List"
            name, fields = (
                f"{item_name[0].upper()}{item_name[1:]}{kind}{WRAPPER_SUFFIX}",
                {"values": type_info},
            )
        else:
            types = {_SCALAR_TYPES[type(t)]: t for t in _get_alternatives(type_info)}
            name = "".join(map(str.title, types)) + WRAPPER_SUFFIX
            fields = {
                f"{scalar}_value": inspect.UnionType((t, inspect.NoneType())) for scalar, t in types.items()
            }
        if name not in [message.name for message in self.file.message_type]:
            message = self.file.message_type.add(name=name)
            for number, (field_name, field_type) in enumerate(fields.items(), 1):
                self._add_field(message, message.field.add(name=field_name, number=number), field_type)
        return name

    def _add_field(self, message: Any, field: Any, type_info: inspect.Type) -> None:
        item, alternatives = _get_item_type(type_info), _get_alternatives(type_info)
        field.label = _Field.LABEL_REPEATED if item else _Field.LABEL_OPTIONAL
        if item and isinstance(type_info, inspect.DictType):
            entry = message.nested_type.add(
                name=f"{field.name.title().replace('_', '')}Entry", options={"map_entry": True}
            )
            _set_type(entry.field.add(name="key", number=1, label=_Field.LABEL_OPTIONAL), "string")
            _set_type(
                entry.field.add(name="value", number=2, label=_Field.LABEL_OPTIONAL), self._define_type(item)
            )
            _set_type(field, f"{message.name}.{entry.name}")
            return
        _set_type(
            field, self._define_type(item or (alternatives[0] if len(alternatives) == 1 else type_info))
        )
        if isinstance(type_info, inspect.UnionType):
            field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{field.name}")


def _set_type(field: Any, name: str) -> None:
    if name in _SCALAR_TYPES.values():
        field.type = getattr(_Field, f"TYPE_{name.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{PACKAGE}.{name}"


def _format_type(field: Any) -> str:
    return str(
        field.type_name.rpartition(".")[2] or _Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    )


def _format_file(file: Any) -> Iterator[str]:
    """Yield the lines of the .proto source of `file`."""
    yield f'syntax = "proto3";\npackage {PACKAGE};'
    for message in file.message_type:
        yield f"\nmessage {message.name} {{"
        maps = {entry.name: f"map<string, {_format_type(entry.field[1])}>" for entry in message.nested_type}
        for field in message.field:
            label = (
                "repeated " if field.label == _Field.LABEL_REPEATED else "optional " * field.proto3_optional
            )
            type_name = _format_type(field)
            yield f"  {maps.get(type_name, label + type_name)} {field.name} = {field.number};"
        yield "}"


def _convert_value(value: Any, descriptor: Any) -> Any:
    """Return the constructor arguments of the message `descriptor`, or without one the scalar `value`."""
    if descriptor is None:
        return value
    if is_wrapper(descriptor):
        scalar = _VALUE_TYPES.get(type(value))
        value = {f"{scalar}_value" if scalar else "values": value}
    fields = descriptor.fields_by_name
    return {name: _convert_field(item, fields[name]) for name, item in value.items() if item is not None}


def _convert_field(value: Any, field: Any) -> Any:
    if field.message_type is None:
        return value
    if field.message_type.GetOptions().map_entry:
        item_type = field.message_type.fields_by_name["value"].message_type
        return {key: _convert_value(item, item_type) for key, item in value.items()}
    if field.is_repeated:
        return [_convert_value(item, field.message_type) for item in value]
    return _convert_value(value, field.message_type)


class ProtobufWriter:
    schema_type = "PROTOBUF"

    def __init__(self, message_type: Any) -> None:
        file, pool = (
            _DescriptorBuilder(inspect.type_info(message_type)).file,
            descriptor_pool.DescriptorPool(),
        )
        self.schema: Any = "\n".join(_format_file(file))
        self.registered_text = base64.b64encode(file.SerializeToString()).decode()
        pool.Add(file)
        self._class: Any = message_factory.GetMessageClass(
            pool.FindMessageTypeByName(f"{PACKAGE}.{message_type.__name__}")
        )

    def encode_message(self, message: msgspec.Struct) -> bytes:
        fields = _convert_value(msgspec.to_builtins(message, builtin_types=[bytes]), self._class.DESCRIPTOR)
        return _FIRST_MESSAGE_INDEXES + bytes(self._class(**fields).SerializeToString(deterministic=True))
