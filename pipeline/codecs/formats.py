"""Loads the library of a binary format, which is an extra of the package."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import msgspec

from cityahead.errors import CityaheadError


class MessageWriter(Protocol):
    schema_type: str
    schema: Any
    """The schema as a JSON value. For Protobuf that is the text of a .proto file."""
    registered_text: str
    """The schema as it is sent to the registry."""

    def encode_message(self, message: msgspec.Struct) -> bytes:
        """Return what follows the schema id."""


@contextmanager
def _require_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise CityaheadError(f"{name.title()} needs an extra: pip install 'cityahead[{name}]'") from None


def create_reader(
    format_name: str, text: str, references: Iterable[tuple[str, str]]
) -> Callable[[bytes], Any]:
    """Return a decoder of payloads for `format_name`, which is avro or protobuf."""
    with _require_extra(format_name):
        if format_name == "avro":
            from cityahead.pipeline.codecs.avro import create_reader as create
        else:
            from cityahead.pipeline.codecs.protobuf_reader import create_reader as create
    return create(text, references)


def create_writer(format_name: str, message_type: Any) -> MessageWriter:
    """Return an encoder of the msgspec struct `message_type` for `format_name`, which is avro or protobuf."""
    with _require_extra(format_name):
        if format_name == "avro":
            from cityahead.pipeline.codecs.avro import AvroWriter

            return AvroWriter(message_type)
        from cityahead.pipeline.codecs.protobuf_writer import ProtobufWriter

        return ProtobufWriter(message_type)
