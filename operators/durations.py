"""Durations and times as text, such as the `step` and `horizon` options."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from cityahead.errors import CityaheadError
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from cityahead.operators.timeseries.pretrained import MAX_PREDICTION_LENGTH, MAX_STEP_MS, MIN_STEP_MS

UNIT_MS = {"s": SECOND_MS, "m": MINUTE_MS, "min": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}


def parse_step(step: str) -> int:
    """Return the duration `step`, such as "15min", in milliseconds."""
    step_ms = parse_duration(step)
    if step_ms is None or not MIN_STEP_MS <= step_ms <= MAX_STEP_MS:
        raise CityaheadError(f"step must be a duration from 1min to 1d, such as 15min; got {step!r}")
    return step_ms


def parse_horizon(horizon: str | int, step_ms: int) -> int:
    """Return the number of steps of `step_ms` that cover `horizon`, a duration or a number of steps."""
    text = str(horizon).strip()
    step_count = int(text) if text.isdecimal() else -(-(parse_duration(text) or 0) // step_ms)
    if step_count < 1:
        raise CityaheadError(
            f"horizon must be a duration such as 24h or 7d, or a number of steps; got {horizon!r}"
        )
    if step_count > MAX_PREDICTION_LENGTH:
        raise CityaheadError(
            f"horizon={text} is {step_count:,} steps of {format_duration(step_ms)}, and the limit is "
            f"{MAX_PREDICTION_LENGTH:,}: shorten the horizon, or set a longer step"
        )
    return step_count


def parse_duration(text: str) -> int | None:
    """Return `text`, such as "24h", in milliseconds, or None if it is not a duration."""
    match = re.fullmatch(rf"(\d+) ?({'|'.join(UNIT_MS)})", str(text).strip())
    return int(match[1]) * UNIT_MS[match[2]] if match else None


def format_duration(duration_ms: int) -> str:
    """Return `duration_ms` in the largest unit that divides it, such as "15min"."""
    for unit, unit_ms in (("d", DAY_MS), ("h", HOUR_MS), ("min", MINUTE_MS)):
        if duration_ms % unit_ms == 0:
            return f"{duration_ms // unit_ms}{unit}"
    return f"{duration_ms / SECOND_MS:g}s"


def format_time(time_ms: int, timezone: str) -> str:
    """Return `time_ms` in ISO 8601, with the offset of `timezone`."""
    return datetime.fromtimestamp(time_ms / SECOND_MS, ZoneInfo(timezone)).isoformat()
