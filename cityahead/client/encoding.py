"""Encodes and validates the events that a program publishes."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job, RejectedRecord
from cityahead.pipeline.batch import get_kafka_metadata
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.recordings.capture import CapturedBatch, CapturedRecord

Event = Mapping[str, Any]
Events = Iterable[Event | Sequence[Event]]
"""A sequence is sent as one record, such as a complete frame of a scene."""


def _convert_value(value: object) -> object:
    if isinstance(value, datetime):  # A subclass, such as pandas.Timestamp.
        return value.isoformat()
    if isinstance(value, np.number):
        return value.item()
    if isinstance(value, str | Mapping):
        return str(value) if isinstance(value, str) else dict(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def encode_events(job: Job, events: Events) -> CapturedBatch:
    """Return keyed records. Raise `CityaheadError` if the worker's decoder would reject one."""
    records, encoder = [], msgspec.json.Encoder(enc_hook=_convert_value)
    for index, item in enumerate(events):
        first_event = item[0] if isinstance(item, list | tuple) and item else item
        if not isinstance(first_event, Mapping):
            raise CityaheadError(f"events[{index}] must be a mapping, or a list of mappings")
        try:
            key = str(first_event.get(job.key)).encode() if job.key else None
            records.append(CapturedRecord(key, encoder.encode(item)))
        except (TypeError, UnicodeError) as error:
            raise CityaheadError(f"events[{index}] is invalid: {error}") from None
    parts = JsonDecoder(job, job.schema).decode(records)
    if rejected := [part for part in parts if isinstance(part, RejectedRecord)]:
        raise CityaheadError(f"events[{min(rejected).record}] is invalid: {min(rejected).detail}")
    return CapturedBatch(parts, partial(get_kafka_metadata, records), records)
