"""Builds the operators' `Options` from settings and arguments."""

from datetime import datetime
from pathlib import Path

from cityahead.errors import CityaheadError
from cityahead.operators.durations import parse_horizon
from cityahead.operators.interfaces import Options
from cityahead.operators.timeseries.pretrained import MAX_STEP_MS
from cityahead.operators.timeseries.quantiles import validate_quantile_levels
from cityahead.pipeline.alerts.rules import load_rules
from cityahead.pipeline.recordings.read import LANES, read_columns
from cityahead.pipeline.settings import Settings


def parse_time(value: datetime | str | None, flag: str) -> int | None:
    """Return epoch milliseconds for a time with an offset, for their digits, or for `now`."""
    if value is None:
        return None
    text = str(value)
    if text.isdecimal() and len(text) > 10:
        return int(text)
    try:
        time = datetime.now().astimezone() if text == "now" else datetime.fromisoformat(text)
    except ValueError:
        time = None
    if time is None or time.tzinfo is None:
        raise CityaheadError(
            f"{flag} takes a time with an offset, such as 2027-01-04T08:00:00Z, not {text!r}"
        )
    return round(time.timestamp() * 1000)


def build_options(settings: Settings, start: datetime | str | None, lanes: Path | None) -> Options:
    """Raise `CityaheadError` for an invalid `start`, `lanes`, `horizon` or `quantiles`."""
    validate_quantile_levels(settings.quantiles)
    if settings.horizon is not None:
        parse_horizon(settings.horizon, MAX_STEP_MS)
    return Options(
        prediction_start_ms=parse_time(start, "--from") or 0,
        lanes=read_columns(lanes, LANES) if lanes else None,
        prediction_stride=settings.motion_every,
        is_start_persistent=start == "now",
        alert_rules=load_rules(settings.alerts),
        keeps_history=True,
        horizon=None if settings.horizon is None else str(settings.horizon),
        quantile_levels=tuple(sorted(set(settings.quantiles))),
        forecast_stride=settings.forecast_every,
        should_calibrate=settings.calibrate,
    )
