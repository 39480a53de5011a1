"""The result of a backtest, as `summary.json` holds it."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

import msgspec
import numpy as np

from cityahead.backtesting.errors import BASELINES, DIMENSIONS, Dimension, ErrorSink
from cityahead.errors import CityaheadError
from cityahead.operators.alerts.totals import AlertTotals
from cityahead.operators.events import Array


class Errors(msgspec.Struct, omit_defaults=True):
    """The errors in one channel, overall or at one `key`: a horizon, an entity or a local day."""

    channel: str
    count: int
    """Of the values that the pretrained model was scored on."""
    mae: dict[str, float]
    """By predictor, baselines included."""
    covered: dict[str, float]
    """By model: the fraction of values in the 80% interval."""
    key: str | None = None


class BacktestSummary(msgspec.Struct):
    job: str
    verdict: str
    best_model: str
    fold_bounds: list[str]
    """The start of each fold, and the end of the last."""
    step: int
    """Seconds."""
    horizon: int
    channels: list[Errors]
    breakdowns: dict[Dimension, list[Errors]]
    missing: dict[str, float]
    """By channel: the fraction of the recording's steps and entities that have no value."""
    quality_flags: dict[str, int]
    """How many predictions have each flag."""
    alert_scores: dict[str, dict[str, AlertTotals]]
    """By model and threshold rule."""


def build_summary(job: str, sink: ErrorSink, fold_bounds: list[str]) -> BacktestSummary:
    """Summarize the channels that every predictor of `sink` was scored on."""
    actuals = sink.actuals
    totals = {name: sums["horizon"].sum(-1, keepdims=True) for name, sums in sink.sums.items()}
    if not (channels := list(_build_rows(totals, actuals.channels, [None]))):
        raise CityaheadError(f"no forecast from {fold_bounds[0]} on has a later value to be scored against")
    breakdowns = {
        dimension: list(
            _build_rows(
                {name: sums[dimension] for name, sums in sink.sums.items()},
                actuals.channels,
                sink.keys[dimension],
            )
        )
        for dimension in DIMENSIONS
    }
    cell_count = (actuals.steps[-1] - actuals.steps[0] + 1) * len(actuals.entities)
    missing = 1 - np.count_nonzero(~np.isnan(actuals.values), (0, 1)) / cell_count
    best_model, verdict = _choose_best_model(channels)
    return BacktestSummary(
        job=job,
        verdict=verdict,
        best_model=best_model,
        fold_bounds=fold_bounds,
        step=actuals.timeline.step_ms // 1000,
        horizon=len(sink.keys["horizon"]),
        channels=channels,
        breakdowns=breakdowns,
        missing=dict(zip(actuals.channels, missing.tolist(), strict=True)),
        quality_flags=dict(sink.flag_counts),
        alert_scores=sink.alert_scores,
    )


def _build_rows(sums: dict[str, Array], channels: list[str], keys: Sequence[str | None]) -> Iterator[Errors]:
    """`sums` is by predictor, as in `ErrorSink.sums`."""
    for channel, key in np.argwhere(np.all([values[0] for values in sums.values()], 0)).tolist():
        means = {
            name: (values[:, channel, key] / values[0, channel, key]).tolist()
            for name, values in sums.items()
        }
        yield Errors(
            channels[channel],
            int(sums["pretrained"][0, channel, key]),
            {name: mae for name, (_, mae, _) in means.items()},
            {name: covered for name, (_, _, covered) in means.items() if name not in BASELINES},
            keys[key],
        )


def _choose_best_model(channels: list[Errors]) -> tuple[str, str]:
    """Return the best model and the verdict. Channels differ in their units, so their ratios are averaged."""
    tiny = np.finfo(float).tiny
    ratios = {
        model: geometric_mean(
            max(row.mae[model], tiny) / max(min(row.mae[name] for name in BASELINES), tiny)
            for row in channels
        )
        for model in channels[0].covered
    }
    best = min(ratios, key=ratios.__getitem__)
    covered = np.average([row.covered[best] for row in channels], weights=[row.count for row in channels])
    if ratios[best] >= 1:
        return best, f"No model beats the better baseline; the closest is {best}."
    return best, (
        f"The best model is {best}: its mean absolute error is {1 - ratios[best]:.0%} below the better "
        f"baseline's, and its 80% interval held {covered:.0%} of the values."
    )
