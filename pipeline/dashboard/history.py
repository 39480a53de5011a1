"""Joins one entity's retained forecasts with what it observed later."""

from collections.abc import Iterator

import msgspec

from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import Score, parse_epoch_ms
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.dashboard.message_log import MIN_TIME_MS, MessageLog
from cityahead.pipeline.dashboard.timeseries import decode_forecast


class HistoryPoint(msgspec.Struct):
    """`forecast`, `low` and `high` are empty if no forecast of `horizon` steps earlier is retained."""

    time: str
    observed: dict[str, float | None]
    forecast: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]


class History(msgspec.Struct):
    entity: str
    horizon: int
    points: list[HistoryPoint]
    """Oldest first."""


def _read_forecasts(log: MessageLog, entity: str, end_ms: int, limit: int) -> dict[int, Forecast]:
    """Return the last `limit` forecasts up to `end_ms` by time, oldest first."""
    forecasts = [decode_forecast(value) for _, value in log.read_messages(entity, MIN_TIME_MS, end_ms, limit)]
    return {parse_epoch_ms(forecast.time): forecast for forecast in reversed(forecasts)}


def build_history(
    log: MessageLog, entity: str, end_ms: int, step_ms: int, horizon: int, limit: int
) -> History:
    """Return the last `limit` observations up to `end_ms`, each with its forecast at `horizon`."""
    earlier_forecasts, points = _read_forecasts(log, entity, end_ms - horizon * step_ms, limit + 1), []
    for time_ms, message in _read_forecasts(log, entity, end_ms, limit).items():
        earlier = earlier_forecasts.get(time_ms - horizon * step_ms)
        forecast, low, high = (
            {channel: values[horizon - 1] for channel, values in series.items() if horizon <= len(values)}
            for series in ((earlier.forecast, earlier.low, earlier.high) if earlier else ({}, {}, {}))
        )
        points.append(HistoryPoint(message.time, message.observed, forecast, low, high))
    return History(entity, horizon, points)


def _score_forecast(forecast: Forecast, later: Forecast, horizon: int) -> Iterator[MetricSums]:
    for channel, values in forecast.forecast.items():
        actual, baseline = later.observed.get(channel), forecast.observed.get(channel)
        if actual is None or baseline is None or horizon > len(values):
            continue
        error, baseline_error = abs(values[horizon - 1] - actual), abs(baseline - actual)
        is_covered = forecast.low[channel][horizon - 1] <= actual <= forecast.high[channel][horizon - 1]
        model_sums = {"mae": error, "rmse": error**2, "covered": float(is_covered)}
        baseline_sums = {"mae": baseline_error, "rmse": baseline_error**2}
        yield MetricSums(forecast.version, 0, 1, model_sums, baseline_sums, channel, horizon)


def compute_scores(log: MessageLog, entity: str, end_ms: int, limit: int) -> list[Score]:
    """Score the last `limit` forecasts up to `end_ms`, by version, channel and horizon."""
    forecasts = list(_read_forecasts(log, entity, end_ms, limit).items())
    totals: dict[tuple[int, str | None, int | None], MetricSums] = {}
    for index, (time_ms, forecast) in enumerate(forecasts):
        step_count = max(map(len, forecast.forecast.values()), default=0)
        for later_time_ms, later in forecasts[index + 1 : index + 1 + step_count]:
            horizon = round((later_time_ms - time_ms) / (forecast.step * SECOND_MS))
            for sums in _score_forecast(forecast, later, horizon):
                if (total := totals.setdefault((sums.version, sums.channel, horizon), sums)) is not sums:
                    total.add_sums(sums)
    return [
        totals[key].build_score(forecasts[0][1].job, forecasts[0][1].time, forecasts[-1][1].time)
        for key in sorted(totals)
    ]
