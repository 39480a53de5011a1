"""A mapping file: how external rows become a job's events. `import table` and `bridge` share it."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.durations import parse_duration
from cityahead.operators.events import LATEST_TIME, Schema
from cityahead.pipeline.recordings.options import ParseOptions

Value = str | int | float | bool
_SERIES_SETTINGS = ("wide", "long", "wind", "periods", "cumulative", "repeats")


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Trip(_Section, frozen=True):
    """One row holds a tap-in and its tap-out."""

    start: str | list[str]
    end: str | list[str]
    origin: str
    destination: str


class Wide(_Section, frozen=True):
    """Every unmapped column is a station or sensor, and holds `channel`, or the one in its other header."""

    channel: str | None = None
    ignore: list[str] = []
    header_rows: list[Literal["station", "sensor", "channel"]] = []


class Periods(_Section, frozen=True):
    """One row per day, and a column per time of day. The channel is in the column `channel`, or is `name`."""

    channel: str | None = None
    name: str | None = None


class Cumulative(_Section, frozen=True):
    """The values are running totals, of each `device` if an entity has several."""

    device: str | list[str] = []


class Long(_Section, frozen=True):
    """One column names the channel, and another holds its value."""

    channel: str
    value: str


class Wind(_Section, frozen=True):
    direction: str
    speed: str


class Position(_Section, frozen=True):
    latitude: str
    longitude: str
    origin: tuple[float, float]


class Mapping(ParseOptions, kw_only=True, frozen=True):
    job: str | None = None
    topic: str | None = None
    columns: dict[str, str | list[str]] = msgspec.field(default_factory=dict)
    constants: dict[str, Value] = msgspec.field(default_factory=dict)
    values: dict[str, dict[str, str | int]] = msgspec.field(default_factory=dict)
    keep: dict[str, list[Value] | Value] = msgspec.field(default_factory=dict)
    drop: dict[str, list[Value] | Value] = msgspec.field(default_factory=dict)
    trip: Trip | None = None
    wide: Wide | None = None
    long: Long | None = None
    wind: Wind | None = None
    position: Position | None = None
    periods: Periods | None = None
    cumulative: Cumulative | bool | None = None
    """False declares that rising values are no running totals."""
    scale: dict[str, float] = msgspec.field(default_factory=dict)
    time_shift: str = "0s"
    """A signed duration that is added to each event's time, such as -1h for hour-ending labels."""

    @property
    def time_shift_ms(self) -> int:
        if (duration_ms := parse_duration(self.time_shift.lstrip("+-"))) is None or duration_ms > LATEST_TIME:
            raise CityaheadError(f"time_shift takes a duration such as -1h or 15min, not {self.time_shift!r}")
        return -duration_ms if self.time_shift.startswith("-") else duration_ms

    @property
    def header_row_count(self) -> int:
        return 2 if self.wide and self.wide.header_rows else 1


def to_list(source: Any) -> list[Any]:
    return source if isinstance(source, list) else [source]


def _validate_layout(mapping: Mapping) -> None:
    wide, periods = mapping.wide, mapping.periods
    if sum(map(bool, (wide, periods, mapping.long or mapping.wind))) > 1:
        raise CityaheadError("[wide] and [periods] go with neither each other, [long] nor [wind]")
    if wide and (bool(wide.channel) == bool(wide.header_rows)):
        raise CityaheadError("[wide] takes either `channel` or `header_rows`")
    if wide and wide.header_rows and (len(wide.header_rows), wide.header_rows.count("channel")) != (2, 1):
        raise CityaheadError(
            'wide.header_rows takes "channel" and "station" or "sensor", in the file\'s order'
        )
    if periods and (bool(periods.channel) == bool(periods.name) or not mapping.timezone):
        raise CityaheadError("[periods] takes either `channel` or `name`, and needs `timezone`")


def validate_mapping(mapping: Mapping, schema: Schema) -> None:
    """Raise unless the sections and field names of `mapping` fit the job's `schema`."""
    field_names, mapped_names = (
        [field.name for field in schema.fields],
        [*mapping.columns, *mapping.constants],
    )
    for section, is_supported in (("trip", "action" in field_names), ("position", "x" in field_names)):
        if getattr(mapping, section) and not is_supported:
            raise CityaheadError(f"the {mapping.job} job takes no [{section}]")
    if not schema.open and (names := [name for name in _SERIES_SETTINGS if getattr(mapping, name)]):
        raise CityaheadError(f"`{names[0]}` is for the flow and sensor jobs")
    _validate_layout(mapping)
    number_names = [field.name for field in schema.fields if field.kind == "number"]
    for name in mapping.scale:
        if name not in number_names and (name in field_names or not schema.open):
            raise CityaheadError(f"scale.{name} must name a number field or a channel")
    if mapping.position and not (
        abs(mapping.position.origin[0]) < 90 and abs(mapping.position.origin[1]) <= 180
    ):
        raise CityaheadError("position.origin is [latitude, longitude]")
    allowed_names = {*field_names, *(mapped_names if schema.open else ()), *["channel"] * schema.open}
    if unknown := [name for name in [*mapped_names, *mapping.values] if name not in allowed_names]:
        raise CityaheadError(
            f"the mapping names `{unknown[0]}`, but the job's fields are {', '.join(field_names)}"
        )
    if invalid := [name for name, source in mapping.columns.items() if not 0 < len(to_list(source)) < 7]:
        raise CityaheadError(f"columns.{invalid[0]} takes from one to six columns")
    channels = [
        mapping.wide.channel if mapping.wide else None,
        mapping.periods.name if mapping.periods else None,
    ]
    if reserved := [channel for channel in channels if channel in field_names]:
        raise CityaheadError(f"a channel cannot be named `{reserved[0]}`, which is a field of the job")


def _apply_assignment(settings: dict[str, Any], assignment: str) -> None:
    """Apply KEY=VALUE to `settings`. The value is TOML, or else unquoted text."""
    key, equals, text = assignment.partition("=")
    *sections, name = key.strip().split(".", 2 if key.startswith("values.") else 1)
    for section in sections:
        if not isinstance(settings := settings.setdefault(section, {}), dict):
            raise CityaheadError(f"--set {key}: `{section}` is not a section")
    if not equals:
        raise CityaheadError(f"{assignment!r} must look like KEY=VALUE")
    try:
        settings[name] = tomllib.loads(f"value = {text}")["value"] if text[:1] in "[\"'" else text
    except tomllib.TOMLDecodeError as error:
        raise CityaheadError(f"--set {key}: {error}") from None


def load_mapping(path: Path | None, assignments: Sequence[str] = (), **flags: object) -> Mapping:
    """Load the file `path`, override it with `assignments` (KEY=VALUE), then with non-empty `flags`."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig")) if path else {}
        for assignment in assignments:
            _apply_assignment(settings, assignment)
        settings |= {name: value for name, value in flags.items() if value is not None and value != []}
        if isinstance(settings.get("missing"), str | int | float):
            settings["missing"] = [settings["missing"]]
        return msgspec.convert(settings, Mapping, strict=False)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
        raise CityaheadError(f"{path or 'the mapping'}: {error}") from None
