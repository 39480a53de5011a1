"""The factors of an erasure explanation, for any time series model."""

from collections.abc import Sequence

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.timeseries.forecasts import round_values
from cityahead.operators.timeseries.messages import ForecastFactor
from cityahead.operators.timeseries.settings import Timeline

CHANNEL_LABELS = {"pm25": "PM2.5", "pm10": "PM10", "so2": "SO2", "no2": "NO2", "co": "CO", "o3": "O3"}


def format_channel(channel: str) -> str:
    """Return the name of `channel` for the start of a label."""
    return CHANNEL_LABELS.get(channel) or channel[:1].upper() + channel[1:].replace("_", " ")


def build_covariate_factor(channel: str) -> ForecastFactor:
    """Return the factor of the future covariate `channel`."""
    label = f"{format_channel(channel)}, as forecast"
    return ForecastFactor(kind="weather", label=label, effect=0, reading=channel)


def build_span_factor(timeline: Timeline, step: int, name: str, span: range, kind: str) -> ForecastFactor:
    """`span` has the negative indices of steps of `name`, in a history that ends with `step`."""
    offsets = np.array([span.start, span.stop])
    start, end = format_rfc3339(timeline.get_start_times(step + 1 + offsets))
    oldest, newest = (_format_age(-offset * timeline.step_ms // 1000) for offset in offsets.tolist())
    period = f"{newest} to {oldest} ago" if span.stop else f"in the last {oldest}"
    return ForecastFactor(kind=kind, label=f"{name} itself, {period}", effect=0, start=start, end=end)


def rank_factors(
    factors: Sequence[ForecastFactor], channels: list[str], medians: Array, max_count: int
) -> list[ForecastFactor]:
    """Set the effects of `factors`, and return those among the `max_count` strongest for any channel.

    `medians` is [1 + factors, channels, horizon]: the unchanged forecast, then one without each factor.
    The result is ordered by the effect on the first channel.
    """
    shifts = medians[0] - medians[1:]
    effects = np.copysign(np.abs(shifts).mean(-1), shifts.mean(-1))
    for factor, row, rounded in zip(factors, effects, round_values(effects, effects).tolist(), strict=True):
        factor.channel, factor.effect = channels[0], float(f"{row[0]:.4g}")
        factor.effects = dict(zip(channels, rounded, strict=True)) if len(channels) > 1 else None
    order = np.argsort(-np.abs(effects), axis=0, kind="stable")
    selected = set(order[:max_count].ravel().tolist())
    return [factors[index] for index in order[:, 0].tolist() if index in selected]


def _format_age(seconds: int) -> str:
    for unit, unit_seconds, min_count in (("days", 86_400, 2), ("h", 3600, 1), ("min", 60, 1)):
        if seconds >= min_count * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds} s"
