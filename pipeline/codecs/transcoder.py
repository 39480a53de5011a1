"""Converts records in a schema registry's wire format to JSON, so that every reader needs only JSON."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from cityahead.errors import CityaheadError
from cityahead.pipeline.codecs.formats import create_reader
from cityahead.pipeline.codecs.schema_registry import SchemaNotFoundError, SchemaRegistry
from cityahead.pipeline.codecs.wire_format import (
    KEY_HEADER,
    VALUE_HEADER,
    UndecodableValue,
    format_schema_id,
    split_frame,
)
from cityahead.pipeline.validation import MAX_RECORD_BYTES

UNKNOWN_ID_TTL_S = 10
_encode = msgspec.json.Encoder(decimal_format="number").encode
Reader = Callable[[bytes], Any]


class _UnusableSchemaError(Exception):
    pass


def _fail(cause: str, payload: bytes) -> None:
    raise _UnusableSchemaError(cause)


class Transcoder:
    """Each record is decoded with the schema that wrote it, so fields may be added and removed."""

    def __init__(self, registry: SchemaRegistry) -> None:
        self._registry = registry
        self._readers: dict[bytes, Reader] = {}
        self._unknown_id_times: dict[bytes, float] = {}

    def expire_unknown_ids(self) -> None:
        """Ask again for the ids that the registry did not have, since one of its replicas may have lagged."""
        for schema_id, lookup_time in list(self._unknown_id_times.items()):
            if time.monotonic() - lookup_time > UNKNOWN_ID_TTL_S:
                del self._unknown_id_times[schema_id], self._readers[schema_id]

    def convert_records(self, records: Iterable[Any]) -> list[Any]:
        """Replace each record's framed `key` and `value` in place, if their schemas are cached.

        Return the other records, unchanged, for `load_schemas`.
        """
        pending, readers = [], self._readers
        for record in records:
            key_frame, value_frame = _split_frames(record)
            if (key_frame and key_frame[0] not in readers) or (value_frame and value_frame[0] not in readers):
                pending.append(record)
                continue
            if key_frame:
                record.key = self._convert_key(record.key, *key_frame)
            if value_frame:
                try:
                    record.value = _encode(readers[value_frame[0]](value_frame[1]))
                except Exception as error:  # The libraries raise many types for corrupt bytes.
                    record.value = _mark_undecodable(record.value, value_frame[0], error)
        return pending

    def load_schemas(self, records: Sequence[Any]) -> None:
        """Fetch the schemas of `records`. This blocks, and may raise `RegistryUnavailableError`."""
        for schema_id in {frame[0] for record in records for frame in _split_frames(record) if frame}:
            if schema_id not in self._readers:
                self._readers[schema_id] = self._create_reader(schema_id)

    def _create_reader(self, schema_id: bytes) -> Reader:
        try:
            schema = self._registry.fetch_schema(schema_id)
            if schema.schema_type == "JSON":
                return msgspec.json.decode
            references = list(self._registry.fetch_references(schema, set()))
            return create_reader((schema.schema_type or "AVRO").lower(), schema.schema, references)
        except SchemaNotFoundError as error:
            self._unknown_id_times[schema_id] = time.monotonic()
            return partial(_fail, str(error))
        except CityaheadError:
            raise
        except Exception as error:
            return partial(_fail, f"the schema is not usable: {error}")

    def _convert_key(self, key: bytes, schema_id: bytes, payload: bytes) -> bytes:
        """A key that cannot be decoded, such as a binary integer, stays as it is."""
        try:
            value = self._readers[schema_id](payload)
        except Exception:
            return key
        return value.encode() if isinstance(value, str) else _encode(value)


def _split_frames(record: Any) -> tuple[tuple[bytes, bytes] | None, tuple[bytes, bytes] | None]:
    key, value, headers = record.key, record.value, record.headers
    return (
        None if key is None else split_frame(key, headers, KEY_HEADER),
        None if value is None or len(value) > MAX_RECORD_BYTES else split_frame(value, headers, VALUE_HEADER),
    )


def _mark_undecodable(value: bytes, schema_id: bytes, error: Exception) -> UndecodableValue:
    """A library's message may quote the payload, which may hold a card id."""
    cause = (
        error
        if isinstance(error, _UnusableSchemaError)
        else f"the payload does not fit it ({type(error).__name__})"
    )
    marked = UndecodableValue(value)
    marked.detail = f"the record has the schema id {format_schema_id(schema_id)}, but {cause}"
    return marked
