"""What a task derives from its live scores: calibrated intervals, and the better model for a new entity."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from cityahead.operators.events import DAY_MS, HOUR_MS
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.registry import find_job
from cityahead.pipeline.inference.loading import load_local_model
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.settings import Settings
from tests.driver import CRASH, assert_close, get_entries, get_score_totals, run_operator, simulation
from tests.pretrained.series import START_MS, load_pretrained, make_series


def distort_outputs(model, distort):
    """Return `model` with `distort` applied to each output tensor."""

    async def run(inputs):
        return {name: distort(tensor) for name, tensor in (await model.run(inputs)).items()}

    probe_inputs, probe_outputs = model.probe
    return replace(model, run=run, probe=(probe_inputs, {n: distort(t) for n, t in probe_outputs.items()}))


def split_with_crashes(events, part_count=5):
    parts = np.array_split(np.arange(len(events)), part_count)
    return [step for rows in parts for step in (events.take(rows), CRASH)]


def get_coverage(output, start_ms):
    scores = [score for score in output.scores if parse_epoch_ms(score.start) >= start_ms]
    return np.average([s.model["covered"] for s in scores], weights=[s.count for s in scores])


def test_calibration_widens_narrow_intervals_to_80_percent_whatever_the_batches_and_restarts():
    def narrow(quantiles):
        return (quantiles + quantiles[..., quantiles.shape[-1] // 2, None]) / 2

    model, events = distort_outputs(load_pretrained(), narrow), make_series(hours=11 * 24, names=list("ABC"))
    options = {"keeps_history": True, "prediction_start_ms": START_MS + 7 * DAY_MS, "quantile_levels": (0.9,)}
    raw = run_operator(model, [events], **options)
    calibrated = run_operator(model, [events], should_calibrate=True, **options)
    assert get_coverage(raw, START_MS + 9 * DAY_MS) < 0.65
    assert 0.74 < get_coverage(calibrated, START_MS + 9 * DAY_MS) < 0.86
    assert [p.forecast for p in calibrated.predictions] == [p.forecast for p in raw.predictions]
    assert all(p.quantiles["boardings"]["0.9"] == p.high["boardings"] for p in calibrated.predictions)
    assert min(min(p.low["Ausstiege"]) for p in calibrated.predictions) == 0

    steps = [events.take(slice(600)), *split_with_crashes(events.take(slice(600, None)))]
    restarted = run_operator(model, steps, should_calibrate=True, **options)
    assert restarted.predictions == calibrated.predictions
    assert_close(get_score_totals(restarted.scores), get_score_totals(calibrated.scores))


def test_pending_state_grows_linearly_with_the_horizon():
    def count_pending_bytes(horizon):
        changelog, events = {}, make_series(hours=horizon + 4, names=["North"])
        steps = [events.take(slice(row, row + 1)) for row in range(len(events))]
        run_operator(load_pretrained(horizon=horizon), steps, changelog=changelog, should_calibrate=True)
        entries = [
            *get_entries(changelog, "pending").values(),
            *get_entries(changelog, "uncalibrated").values(),
        ]
        return sum(map(len, entries))

    assert count_pending_bytes(60) == pytest.approx(2 * count_pending_bytes(30), rel=0.05)


def test_a_stride_thins_the_forecasts_and_each_is_scored():
    output = run_operator(load_pretrained(horizon=2), [make_series(hours=24)], forecast_stride=6)
    hours = [(parse_epoch_ms(p.time) - START_MS) // HOUR_MS for p in output.predictions]
    assert hours == [6, 6, 12, 12, 18, 18]
    assert {count for _, _, _, count, _, _ in get_score_totals(output.scores)} == {6}


@pytest.mark.parametrize("better", ["trained", "pretrained"])
def test_a_new_station_gets_the_model_with_the_lower_error(better):
    model = asyncio.run(load_local_model(find_job("flow"), 1, Settings(repo=str(BUNDLED_REPOSITORY))))
    if better == "trained":
        model = replace(model, fallback=distort_outputs(model.fallback, lambda tensor: tensor + 50))
    else:
        model = distort_outputs(model, lambda tensor: tensor + 5000)
    known, renamed = model.metadata.stations[:2]
    events = simulation("flow").events
    start_ms = int(events["time"][0]) // DAY_MS * DAY_MS + DAY_MS + 20 * HOUR_MS
    is_selected = np.isin(events["station"], [known, renamed]) & (events["time"] < start_ms + 8 * HOUR_MS)
    events = events.take(is_selected)
    events["station"][events["station"] == renamed] = "New"
    options = {"keeps_history": True, "prediction_start_ms": start_ms, "explain": 1}
    output = run_operator(model, [events], **options)

    assert {p.model for p in output.predictions if p.entity == known} == {"trained"}
    models = [p.model for p in output.predictions if p.entity == "New"]
    assert (models[0], models[-1]) == ("pretrained", better)
    for prediction, explanation in zip(output.predictions, output.explanations, strict=True):
        has_station_factor = any(factor.kind == "station" for factor in explanation.factors)
        assert (explanation.prediction, has_station_factor) == (prediction.id, prediction.model == "trained")
    assert_close(
        run_operator(model, split_with_crashes(events), **options).predictions, output.predictions, 0.011
    )
