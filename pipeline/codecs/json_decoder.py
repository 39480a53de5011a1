"""Decodes JSON records into columns of valid events. No input bytes make it raise."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np

from cityahead.operators.events import ABSENT_TIME, Array, EventBatch, Schema
from cityahead.operators.interfaces import Job, RejectedRecord
from cityahead.pipeline.batch import Part, Record, Tombstone
from cityahead.pipeline.codecs.event_parser import EventParser, find_field_names
from cityahead.pipeline.codecs.wire_format import describe_binary_value
from cityahead.pipeline.validation import JSON_ERRORS, MAX_RECORD_BYTES, check_record_value


class _UnknownFieldError(Exception):
    """A record has a field that the parser was not built for."""


def _get_timestamps(records: Sequence[Record], indices: Array) -> Array:
    """Return the Kafka timestamp of the records at the increasing `indices`, or `ABSENT_TIME` without one."""
    selected = records[indices[0] : indices[-1] + 1]
    timestamps = map(getattr, selected, repeat("timestamp"), repeat(ABSENT_TIME))
    return np.asarray(np.fromiter(timestamps, np.int64, len(selected)).take(indices - indices[0]))


class JsonDecoder:
    """A record takes effect whole or not at all: one invalid event rejects its array."""

    def __init__(self, job: Job, schema: Schema, check_keys: bool = True) -> None:
        """With `check_keys`, a record's key must equal the `job.key` field of its events."""
        self._schema, self._has_channels = schema, job.schema.open and not schema.open
        self._parser = EventParser(schema, self._has_channels)
        self._supports_tombstones = job.supports_tombstones
        self._key_field = job.key if check_keys else None

    def decode(self, records: Sequence[Record]) -> list[Part]:
        """Return the events, tombstones and rejections of `records`, in the order of their effect."""
        values: list[Any] = [record.value for record in records]
        if max(map(len, filter(None, values)), default=0) > MAX_RECORD_BYTES:
            values = [value if len(value or b"") <= MAX_RECORD_BYTES else None for value in values]
        try:
            return self._decode_values(records, values, self._parser.parse_known_json)
        except _UnknownFieldError:
            self._parser = EventParser(self._schema, self._has_channels, find_field_names(values))
            return self._decode_values(records, values, self._parser.parse_json)

    def _decode_values(
        self, records: Sequence[Record], values: list[Any], parse_json: Callable[[bytes], Any]
    ) -> list[Part]:
        parts: list[Part] = []
        parsed: list[Any] = []  # An event or a list of events for each record from `start` on.
        start, remaining = 0, map(parse_json, values)
        while start + len(parsed) < len(records):
            try:
                parsed.extend(remaining)  # After an error, `parsed` keeps its items and `remaining` resumes.
            except (*JSON_ERRORS, TypeError) as error:  # TypeError is for None.
                if str(error).startswith("Object contains unknown field"):
                    raise _UnknownFieldError from error
                index = start + len(parsed)
                part = self._classify_failure(index, records[index], error)
                if isinstance(part, Tombstone):
                    parts += self._build_events(records, start, parsed)
                    start, parsed = index + 1, []
                else:
                    parsed.append([])
                parts.append(part)
        return parts + self._build_events(records, start, parsed)

    def _classify_failure(self, index: int, record: Record, error: Exception) -> Tombstone | RejectedRecord:
        if record.value is None and self._supports_tombstones and record.key:
            return Tombstone(record.key.decode(errors="surrogateescape"))
        if rejected := check_record_value(index, record.value):
            return rejected
        if detail := describe_binary_value(record.value or b"", getattr(record, "headers", ())):
            return RejectedRecord(index, "malformed", detail)
        if isinstance(error, RecursionError):
            return RejectedRecord(index, "limit", "the JSON is nested too deeply")
        is_json = isinstance(error, msgspec.ValidationError)
        return RejectedRecord(index, "invalid" if is_json else "malformed", str(error))

    def _build_events(self, records: Sequence[Record], start: int, parsed: list[Any]) -> list[Part]:
        """`parsed` has an item for each record from the index `start` on."""
        indices, is_array_end = np.arange(start, start + len(parsed)), np.zeros(len(parsed), bool)
        keys = [record.key for record in records[start : start + len(parsed)]] if self._key_field else []
        if list in map(type, parsed):
            is_array = np.array([type(item) is list for item in parsed])
            arrays = [item if type(item) is list else (item,) for item in parsed]
            lengths, parsed = np.array(list(map(len, arrays))), list(chain.from_iterable(arrays))
            indices, is_array_end = indices.repeat(lengths), np.zeros(len(parsed), bool)
            is_array_end[lengths.cumsum()[is_array & (lengths > 0)] - 1] = True
            keys = np.array(keys, object).repeat(lengths).tolist() if keys else []
        if not parsed:
            return []
        columns, violations = self._parser.build_columns(parsed)
        rejected: dict[int, RejectedRecord] = {}
        if self._key_field and keys != (expected := list(map(str.encode, columns[self._key_field].tolist()))):
            detail = f"the record's key must be its `{self._key_field}`: `cityahead bridge` sets the key"
            mismatches = indices[np.array(keys, object) != np.array(expected, object)]
            rejected = {index: RejectedRecord(index, "wrong_key", detail) for index in mismatches.tolist()}
        for mask, detail in violations:
            rejected |= {index: RejectedRecord(index, "invalid", detail) for index in indices[mask].tolist()}
        events = EventBatch(columns, indices, is_array_end, _get_timestamps(records, indices))
        if rejected:
            events = events.take(~np.isin(indices, list(rejected)))
        return [*rejected.values(), *([events] if len(events) else [])]
