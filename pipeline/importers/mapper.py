"""Applies a mapping to rows. An invalid row makes no event."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.errors import CityaheadError
from cityahead.operators.events import ABSENT_TIME, Array, Field, Schema
from cityahead.pipeline.importers.cells import join_time_parts, match_values, to_text
from cityahead.pipeline.importers.geometry import COMPASS, compute_wind_components, project
from cityahead.pipeline.importers.mapping import (
    Cumulative,
    Mapping,
    Trip,
    Wide,
    to_list,
    validate_mapping,
)
from cityahead.pipeline.importers.unpivot import Columns, split_wide_names, unpivot_entities, unpivot_periods
from cityahead.pipeline.recordings.channels import (
    check_channel_count,
    require_named_columns,
    require_no_period_columns,
)
from cityahead.pipeline.recordings.fields import (
    FieldParser,
    build_event_table,
    normalize_text,
    replace_values,
)
from cityahead.pipeline.recordings.numbers import is_number, is_text
from cityahead.pipeline.recordings.periods import find_periods
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.recordings.running_totals import DEVICE
from cityahead.pipeline.validation import to_mask


def _spread_values(values: Array, masks: dict[str, Array]) -> Columns:
    return {channel: np.where(mask, values, np.nan) for channel, mask in masks.items()}


def has_named_channels(mapping: Mapping, schema: Schema) -> bool:
    """Return False if every numeric column that `mapping` does not mention is a channel."""
    names = {*mapping.columns, *mapping.constants} - {field.name for field in schema.fields}
    return bool(names or mapping.wide or mapping.long or mapping.periods)


class RowMapper:
    """Without `infer_format`, no row's result depends on another row, which a live topic requires."""

    def __init__(self, mapping: Mapping, schema: Schema, infer_format: bool = True) -> None:
        self._mapping, self._schema, self._infer_format = mapping, schema, infer_format
        validate_mapping(mapping, schema)
        if not infer_format and (mapping.repeats or mapping.cumulative or mapping.records):
            raise CityaheadError(
                "`repeats`, `cumulative` and `records` are for files: bridge maps each record alone"
            )
        self.parser = FieldParser(mapping, infer_format)
        field_names = {field.name for field in schema.fields}
        mapped_names = [*mapping.columns, *mapping.constants]
        self._entity_field = next(field.name for field in schema.fields if field.kind == "text")
        derived_names = ["time", "station", "action"] * bool(mapping.trip) + ["x", "y"] * bool(
            mapping.position
        )
        derived_names += [self._entity_field] * bool(mapping.wide)
        channels = [Field(name, "number", False) for name in mapped_names if name not in field_names]
        self._fields = [field for field in (*schema.fields, *channels) if field.name not in derived_names]
        self._should_find_channels = schema.open and not has_named_channels(mapping, schema)
        self._device_columns = (
            to_list(mapping.cumulative.device) if isinstance(mapping.cumulative, Cumulative) else []
        )
        self._label_column = next(
            (section.channel for section in (mapping.long, mapping.periods) if section), None
        )
        self._unscaled_names, self._time_shift_ms = set(mapping.scale), mapping.time_shift_ms
        self._long_channels: set[str] = set()
        sources: list[Any] = [
            mapping.columns.get(f.name, f.name) for f in self._fields if f.required or f in channels
        ]
        sources = [source for source in sources if source not in list(mapping.constants)]
        sources += [
            *mapping.columns.values(),
            *mapping.keep,
            *mapping.drop,
            *self._device_columns,
            self._label_column,
        ]
        for section in (mapping.trip, mapping.long, mapping.wind, mapping.position):
            sources += [getattr(section, name) for name in getattr(section, "__struct_fields__", ())]
        self.required_columns: list[str] = list(
            dict.fromkeys(name for source in sources for name in to_list(source) if isinstance(name, str))
        )

    def map_rows(self, rows: Rows) -> pa.Table:
        """Return the event table of `rows`, and reject those that are filtered or invalid."""
        self._filter_rows(rows)
        table = self._reshape_rows(rows)
        for index, name in enumerate(table.column_names):
            if name in self._mapping.scale:
                table = table.set_column(index, name, pc.multiply(table[name], self._mapping.scale[name]))
                self._unscaled_names.discard(name)
        return table

    def require_scaled_columns(self) -> None:
        """Call it after the last batch, since a channel may first appear late."""
        if self._unscaled_names:
            raise CityaheadError(f"scale.{min(self._unscaled_names)} names no field or channel of the events")

    def _filter_rows(self, rows: Rows) -> None:
        for name, values in self._mapping.keep.items():
            rows.reject(
                ~match_values(rows.get_column(name), values), f"`{name}` is not among `keep`", "filtered"
            )
        for name, values in self._mapping.drop.items():
            rows.reject(match_values(rows.get_column(name), values), f"`{name}` is among `drop`", "filtered")

    def _find_value_columns(self, rows: Rows) -> list[str]:
        """Return the columns that hold channels, and that the mapping does not name one by one."""
        mapping = self._mapping
        used_names = [*self.required_columns, *(field.name for field in self._schema.fields)]
        if mapping.wide:
            require_named_columns(rows, [*used_names, *mapping.wide.ignore])
            names = rows.get_other_names([*used_names, *mapping.wide.ignore])
            require_no_period_columns(names, allow_numbered=True)
            return names
        if mapping.periods:
            return list(find_periods(rows.get_other_names(used_names)))
        if self._should_find_channels and self._infer_format:
            return self.parser.channels.find_channels(rows, used_names, parse_all_text=True)
        return rows.get_other_names(used_names) if self._should_find_channels else []

    def _reshape_rows(self, rows: Rows) -> pa.Table:
        mapping, value_names = self._mapping, self._find_value_columns(rows)
        self.parser.numbers.infer_decimal_mark(
            map(rows.peek_column, [*self._get_numeric_sources(), *value_names])
        )
        mapped_names = {*mapping.columns, *mapping.constants}
        fields = [f for f in self._fields if f.required or f.name in mapped_names or rows.has_column(f.name)]
        event = {f.name: self._parse_field(rows, f, mapping.columns.get(f.name, f.name)) for f in fields}
        if self._device_columns:
            event[DEVICE] = pc.binary_join_element_wise(
                *(to_text(rows.get_column(name)).fill_null("") for name in self._device_columns), "\0"
            )
        if mapping.wide:
            return self._unpivot_wide(rows, event, mapping.wide, value_names)
        if mapping.periods:
            return self._unpivot_periods(rows, event, mapping.periods.name, value_names)
        for name in value_names:
            if self._infer_format:
                event[name] = self._parse_number(rows, name)
            else:  # On a live topic, a non-numeric value is ignored as an unknown field.
                event[name] = self.parser.numbers.parse_column(None, rows.get_column(name), name)
                rows.reject(np.isinf(event[name]), f"`{name}` must be finite")
        event |= self._parse_position(rows) | self._parse_wind(rows)
        if mapping.long:
            values = self._parse_number(rows, mapping.long.value)
            event |= _spread_values(values, self._find_channel_rows(rows, mapping.long.channel))
        return (
            self._split_trip(rows, event, mapping.trip) if mapping.trip else build_event_table(rows, [event])
        )

    def _get_numeric_sources(self) -> Iterator[str]:
        mapping = self._mapping
        for field in self._fields:
            if field.kind == "number":
                yield from to_list(mapping.columns.get(field.name, field.name))
        yield from [mapping.long.value] if mapping.long else []
        yield from [mapping.wind.speed] if mapping.wind else []
        yield from [mapping.position.latitude, mapping.position.longitude] if mapping.position else []

    def _parse_field(self, rows: Rows, field: Field, source: str | list[str]) -> Any:
        names = to_list(source)
        if field.name in self._mapping.constants:
            column = pa.repeat(self._mapping.constants[field.name], len(rows))
        elif len(names) == 1:
            column = rows.get_column(names[0])
        else:
            parts = [to_text(rows.get_column(name)) for name in names]
            column = (
                join_time_parts(parts) if field.kind == "time" else pc.binary_join_element_wise(*parts, " ")
            )
        shift_ms = self._time_shift_ms if field.name == "time" and not self._mapping.periods else 0
        return self.parser.parse_column(
            rows, field, self._replace_values(field.name, column), ", ".join(names), shift_ms
        )

    def _replace_values(self, name: str, column: pa.Array) -> pa.Array:
        table = self._mapping.values.get(name)
        if table and (is_text(column.type) or is_number(column.type) or column.type == pa.bool_()):
            return replace_values(to_text(column), {key: str(value) for key, value in table.items()})
        return column

    def _parse_number(self, rows: Rows, name: str, largest: float = 1e308, required: bool = False) -> Any:
        return self.parser.parse_column(
            rows, Field(name, "number", required, largest=largest), rows.get_column(name)
        )

    def _split_trip(self, rows: Rows, event: Columns, trip: Trip) -> pa.Table:
        """An end of the trip that lacks its time or station makes no swipe."""
        fields = {field.name: replace(field, required=False) for field in self._schema.fields}
        tap_in, tap_out = swipes = [
            event
            | {
                "time": self._parse_field(rows, fields["time"], time),
                "station": self._parse_field(rows, fields["station"], station),
                "action": pa.repeat(action, len(rows)),
            }
            for time, station, action in (
                (trip.start, trip.origin, "enter"),
                (trip.end, trip.destination, "exit"),
            )
        ]
        is_known = np.array([(s["time"] != ABSENT_TIME) & to_mask(s["station"].is_valid()) for s in swipes])
        if (is_second_pass := rows.has_repeated_hour & (tap_out["time"] < tap_in["time"])).any():
            clock = self.parser.times.clock
            second_times = clock.to_utc(clock.to_wall_time(tap_out["time"]))[1]
            tap_out["time"] = np.where(is_second_pass, second_times, tap_out["time"])
        rows.reject(
            np.asarray(~is_known.any(0)), "the trip has neither an origin nor a destination with a time"
        )
        rows.reject(is_known.all(0) & (tap_out["time"] < tap_in["time"]), "the trip ends before it starts")
        rows.findings.counts["trips have only one known end, which was kept"] += int(
            (rows.kept & ~is_known.all(0)).sum()
        )
        return build_event_table(rows, swipes, is_known)

    def _unpivot_wide(self, rows: Rows, event: Columns, wide: Wide, names: list[str]) -> pa.Table:
        pairs = split_wide_names(wide, names)
        entities, channels = (
            self._replace_values(
                field, normalize_text(pa.array([pair[side] for pair in pairs.values()], pa.string()))
            )
            for side, field in enumerate((self._entity_field, "channel"))
        )
        values = [self._parse_number(rows, name) for name in pairs]
        cells = list(zip(entities.to_pylist(), channels.to_pylist(), values, strict=True))
        return unpivot_entities(rows, event, self._entity_field, cells)

    def _unpivot_periods(self, rows: Rows, event: Columns, channel: str | None, names: list[str]) -> pa.Table:
        masks = (
            self._find_channel_rows(rows, self._label_column)
            if self._label_column
            else {str(channel): np.ones(len(rows), bool)}
        )
        values = {name: _spread_values(self._parse_number(rows, name), masks) for name in names}
        return unpivot_periods(rows, event, values, self.parser.times.clock, self._time_shift_ms)

    def _find_channel_rows(self, rows: Rows, column_name: str) -> dict[str, Array]:
        """Return, for each channel that the column `column_name` names, a mask of its rows."""
        names, rows.label_names = (
            self._parse_field(rows, Field("channel", "text"), column_name),
            [column_name],
        )
        reserved = [field.name for field in self._fields]
        rows.reject(
            to_mask(pc.is_in(names, pa.array(reserved))), f"`{column_name}` names a field, not a channel"
        )
        channels = names.filter(rows.kept).unique().to_pylist()
        self._long_channels.update(channels if self._infer_format else ())
        check_channel_count(self._long_channels)
        return {name: to_mask(pc.equal(names, name)) for name in channels}

    def _parse_wind(self, rows: Rows) -> Columns:
        if not (wind := self._mapping.wind):
            return {}
        direction = rows.get_column(wind.direction)
        if is_text(direction.type):  # An integer with an exponent is independent of the decimal mark.
            degrees = {point: f"{225 * index}e-1" for index, point in enumerate(COMPASS)}
            direction = replace_values(pc.ascii_upper(to_text(direction)), degrees | {"CALM": "", "VRB": ""})
        angle = self.parser.parse_column(rows, Field(wind.direction, "number", False, largest=360), direction)
        east, north = compute_wind_components(angle, self._parse_number(rows, wind.speed, 1e6))
        return {"wind_east": east, "wind_north": north}

    def _parse_position(self, rows: Rows) -> Columns:
        if not (position := self._mapping.position):
            return {}
        latitude = self._parse_number(rows, position.latitude, 90, required=True)
        longitude = self._parse_number(rows, position.longitude, 360, required=True)
        x, y = project(latitude, longitude, position.origin)
        rows.reject(~(np.hypot(x, y) < 1e6), "the position is over 1,000 km from position.origin")
        return {"x": x.round(3), "y": y.round(3)}
