"""Parses JSON values into one struct per event, and converts those structs to columns."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.operators.events import ABSENT_TIME, Array, Field, Schema, normalize_field_name
from cityahead.pipeline.validation import JSON_ERRORS, Violation, build_json_type, find_violations

NO_CHANNEL_DETAIL = "the event has none of the channels"
MAX_OTHER_FIELDS = 256
"""Per batch. Further names outside the schema are ignored."""
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_TIMESTAMP = pa.timestamp("us", "UTC")
_ANY_VALUE = float | str | bool | list[Any] | dict[str, Any] | None
_parse_objects = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[dict[str, msgspec.Raw]]).decode


def _define_struct(attributes: Sequence[tuple[Any, ...]], is_strict: bool = False) -> type[msgspec.Struct]:
    """Each of `attributes` is a name, a type and optionally a default. They become `f0`, `f1`..."""
    fields: list[Any] = [(f"f{index}", *attribute[1:]) for index, attribute in enumerate(attributes)]
    return msgspec.defstruct(
        "Event",
        fields,
        rename={f"f{index}": attribute[0] for index, attribute in enumerate(attributes)},
        forbid_unknown_fields=is_strict,
        kw_only=True,
        gc=False,
    )


def _describe_field(field: Field, default: float | None = None) -> tuple[Any, ...]:
    json_type = build_json_type(field)
    return (field.name, json_type) if field.required else (field.name, json_type | None, default)


def build_event_type(schema: Schema) -> type[msgspec.Struct]:
    """Return the struct of one event. Its attributes are `f0`, `f1`..., since a channel may have any name."""
    return _define_struct(list(map(_describe_field, schema.fields)))


def find_field_names(values: Iterable[bytes | None]) -> list[str]:
    """Return the distinct field names of the events in `values`, in order. Invalid JSON has none."""
    names: dict[str, Any] = {}
    for value in filter(None, values):
        with suppress(*JSON_ERRORS):
            parsed = _parse_objects(value)
            names |= dict.fromkeys(chain.from_iterable(parsed) if isinstance(parsed, list) else parsed)
    # msgspec cannot name an attribute after a key that JSON escapes.
    return [name for name in names if msgspec.json.encode(name)[1:-1] == name.encode()]


def _build_column(field: Field, values: list[Any], violations: list[Violation]) -> Array:
    """Append to `violations` what `build_json_type` cannot enforce."""
    if field.kind == "number":
        return np.array(values, np.float64)
    types = {str} if field.choices and field.required else set(map(type, values))
    if types == {type(None)}:
        return np.full(len(values), "", object) if field.kind == "text" else np.full(len(values), ABSENT_TIME)
    if field.kind == "text":
        if types != {str}:
            values = ["" if value is None else str(value) for value in values]
        if int in types:
            violations += find_violations(field, pa.array(values), field.name)
        return np.fromiter(values, object, len(values))
    if types == {datetime}:
        times: Array = pa.array(values, _TIMESTAMP).to_numpy().view(np.int64) // 1000
    else:
        if types != {float}:
            values = [
                (v - _EPOCH) // _MILLISECOND if type(v) is datetime else ABSENT_TIME if v is None else v
                for v in values
            ]
        times = np.array(values, np.float64).astype(np.int64)
    present = times if field.required else np.where(times == ABSENT_TIME, np.nan, times)
    violations += find_violations(field, present, field.name)
    return times


def _keep_numbers(values: list[Any], is_flag: bool) -> Array:
    """Return `values` with NaN for each that is no number. With `is_flag`, a boolean is one."""
    values = [float(value) if type(value) is bool else value for value in values] if is_flag else values
    types = set(map(type, values))
    if not types <= {float, type(None)}:
        values = [value if type(value) is float else None for value in values] if float in types else []
    return np.array(values, np.float64)


class EventParser:
    """Reads the fields of `schema`, and those of `field_names` that are other spellings of optional ones.

    With `has_channels`, an event needs one of the schema's channels. If the schema has none, every numeric
    field of `field_names` is a channel.
    """

    def __init__(self, schema: Schema, has_channels: bool, field_names: Sequence[str] = ()) -> None:
        schema_names = {field.name for field in schema.fields}
        other_names = sorted([name for name in field_names if name not in schema_names][:MAX_OTHER_FIELDS])
        optional = {normalize_field_name(field.name): field for field in schema.fields if not field.required}
        spellings = {name: optional.get(normalize_field_name(name)) for name in other_names}
        self._fields = {field.name: field for field in schema.fields}
        """By spelling."""
        self._fields |= {name: field for name, field in spellings.items() if field}
        unknown_names = [name for name, field in spellings.items() if not field]
        # An absent number is NaN, and a null is None.
        attributes = [
            _describe_field(replace(field, name=name), math.nan if field.kind == "number" else None)
            for name, field in self._fields.items()
        ]
        channels = [name for name, field in self._fields.items() if field.kind == "number"]
        self._flags = schema.flags
        self._new_channels = unknown_names if has_channels and not channels else []
        self._channels = channels + self._new_channels if has_channels else None
        attributes += [
            (name, _ANY_VALUE if self._new_channels else msgspec.Raw, math.nan) for name in unknown_names
        ]
        self._getters = {attribute[0]: attrgetter(f"f{index}") for index, attribute in enumerate(attributes)}
        lenient_type: Any = _define_struct(attributes)
        strict_type: Any = _define_struct(attributes, is_strict=has_channels)
        self.parse_json = msgspec.json.Decoder(lenient_type | list[lenient_type]).decode
        self.parse_known_json = msgspec.json.Decoder(strict_type | list[strict_type]).decode
        """With `has_channels`, it raises for a field that is in neither `schema` nor `field_names`."""
        names = ", ".join(
            f"`{field.name}`" for field in schema.fields if field.kind == "number" and not field.is_flag
        )
        self._no_channel_detail = f"{NO_CHANNEL_DETAIL} {names}" if names else "no field is a number"

    def build_columns(self, events: list[Any]) -> tuple[dict[str, Array], list[Violation]]:
        """Return the columns of the parsed `events`, and the rules that parsing could not enforce."""
        columns: dict[str, Array] = {}
        violations: list[Violation] = []
        for name, field in self._fields.items():
            column = _build_column(field, list(map(self._getters[name], events)), violations)
            if (earlier := columns.get(field.name)) is not None:
                is_absent = (earlier != earlier) | (
                    earlier == {"text": "", "time": ABSENT_TIME}.get(field.kind)
                )
                column = np.where(is_absent, column, earlier)
            columns[field.name] = column
        for name in self._new_channels:
            if len(column := _keep_numbers(list(map(self._getters[name], events)), name in self._flags)):
                columns[name] = column
        if self._channels is not None:
            is_empty = np.ones(len(events), bool)
            for name in columns.keys() & self._channels:
                is_empty &= np.isnan(columns[name])
            for row in np.flatnonzero(is_empty).tolist():
                is_empty[row] = all(self._getters[name](events[row]) is not None for name in self._channels)
            violations.append(Violation(is_empty, self._no_channel_detail))
        return columns, violations
