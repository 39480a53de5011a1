"""Converts the flags of `train` to the initial metadata of a version."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from datetime import timezone as fixed_zone
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

import holidays
import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job
from cityahead.operators.metadata import ModelMetadata

Overrides = Mapping[str, object] | Sequence[str]
"""A job's settings by name, or as `KEY=VALUE` strings."""
HOLIDAY_YEARS = range(2000, datetime.now(UTC).year + 16)


def parse_settings(job: Job, overrides: Overrides, inherited: dict[str, Any]) -> dict[str, Any]:
    """Return the validated model settings of `job`: `inherited`, updated with `overrides`."""
    fields = {field.name: field for field in msgspec.structs.fields(job.settings)}
    values = {**inherited, **overrides} if isinstance(overrides, Mapping) else dict(inherited)
    for assignment in () if isinstance(overrides, Mapping) else overrides:
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator or name not in fields:
            raise CityaheadError(f"--set {assignment}: {job.name} takes KEY=VALUE for {', '.join(fields)}")
        is_list = "list[" in str(fields[name].type)
        values[name] = [item.strip() for item in text.split(",") if item.strip()] if is_list else text
    try:
        settings: dict[str, Any] = msgspec.to_builtins(msgspec.convert(values, job.settings, strict=False))
    except msgspec.ValidationError as error:
        raise CityaheadError(f"--set: {error}") from None
    return settings


def _read_holiday_file(path: Path) -> dict[str, Any]:
    """A line is a date, optionally followed by a comma and a name. The name `workday` makes it one."""
    dates: dict[str, list[str]] = {"holidays": [], "working_weekends": []}
    for line in path.read_text("utf-8-sig").splitlines():
        day, _, name = (part.strip() for part in line.partition(","))
        if day not in ("", "date"):
            try:
                day = date.fromisoformat(day).isoformat()
            except ValueError as error:
                raise CityaheadError(f"{path}: {error}: write one YYYY-MM-DD per line") from None
            dates["working_weekends" if name == "workday" else "holidays"].append(day)
    return {field: sorted(days) for field, days in dates.items()}


def _load_calendar(source: str) -> dict[str, Any]:
    """Return the calendar fields of `ModelMetadata` for `source`, a file or a country code."""
    if Path(source).is_file():
        return _read_holiday_file(Path(source))
    country, _, region = source.upper().partition("-")
    try:
        calendar = holidays.country_holidays(country, region or None, HOLIDAY_YEARS)
    except NotImplementedError:
        raise CityaheadError(
            f"--holidays takes a file of dates or a code such as MX or US-NY, not {source!r}"
        ) from None
    return {
        "holidays": sorted(day.isoformat() for day in calendar),
        "working_weekends": sorted(day.isoformat() for day in calendar.weekend_workdays),
        "weekend": sorted(calendar.weekend),
    }


def build_initial_metadata(
    job: Job,
    timezone: str | None,
    holiday_source: str | None,
    overrides: Overrides,
    base: ModelMetadata | None,
) -> ModelMetadata:
    """Return the metadata of `job` with the calendar and the model settings filled in.

    `timezone` is an IANA name, and `holiday_source` a file or a country code. What they and `overrides` do
    not set is inherited from `base`, the version that training starts from.
    """
    base = base or ModelMetadata(job=job.name)
    if timezone and timezone not in available_timezones():
        raise CityaheadError(f"--timezone takes an IANA name such as America/New_York, not {timezone!r}")
    inherited = {field: getattr(base, field) for field in ("holidays", "working_weekends", "weekend")}
    calendar = _load_calendar(holiday_source) if holiday_source else inherited
    settings = parse_settings(job, overrides, base.settings)
    return ModelMetadata(job=job.name, timezone=timezone or base.timezone, settings=settings, **calendar)


def require_utc_recording(path: Path, offsets: Mapping[int, int]) -> None:
    """Raise `CityaheadError` if the times of `path` have any of the UTC `offsets`, in ms, other than 0."""
    if offset_ms := next(filter(None, offsets), 0):
        raise CityaheadError(
            f"{path} has times in {fixed_zone(timedelta(milliseconds=offset_ms))}, but the model's days and "
            "weeks would follow UTC: pass the city's --timezone, or --timezone UTC if that is intended"
        )
