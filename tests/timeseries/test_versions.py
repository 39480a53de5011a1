"""Promotions and rollbacks between versions that read different channels, contexts and horizons."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import DAY_MS
from tests.driver import CRASH, assert_close, load_bundled_model, run_operator, simulation

pytestmark = pytest.mark.parametrize("job", ["flow", "sensor"])
QUANTILE_LEVELS = [0.05, 0.1, 0.5, 0.9]


def make_small_model(job):
    """Version 2 reads 3 steps of the last channel, and forecasts its newest value plus each level."""
    model = load_bundled_model(job)
    channels = model.metadata.channels[-1:]
    metadata = msgspec.structs.replace(
        model.metadata,
        version=2,
        channels=channels,
        stations=model.metadata.stations[::-1],
        settings=model.metadata.settings | {"window": 3, "horizon": 2, "targets": channels},
        facts={"outlook": [], "quantile_levels": QUANTILE_LEVELS},
        arrays={name: array for name, array in model.metadata.arrays.items() if name != "profiles"},
    )

    async def forecast_newest(inputs):
        assert inputs["values"].shape[1::2] == (3, 1)
        offsets = np.array(QUANTILE_LEVELS, np.float32)[:, None].repeat(2, 1)
        return {"forecast": inputs["values"][:, -1, :, :, None, None] + offsets}

    return replace(model, metadata=metadata, run=forecast_newest)


def split_events(job):
    """Return the events before the live period, those of its first two half days, and its start."""
    city = simulation(job)
    parts = np.searchsorted(city.live_from + np.array([-2, 0, 0.5, 1]) * DAY_MS, city.events.available_time)
    return *(city.events.take(parts == part) for part in (1, 2, 3)), city.live_from


@pytest.mark.parametrize("restart", [[], [CRASH]])
def test_rollback_is_lossless(job, restart):
    *parts, start_ms = split_events(job)
    steps = [parts[0], make_small_model(job), *restart, parts[1], *restart, load_bundled_model(job), parts[2]]
    actual = run_operator(load_bundled_model(job), steps, prediction_start_ms=start_ms)
    expected = {
        p.id: p
        for p in run_operator(load_bundled_model(job), parts, prediction_start_ms=start_ms).predictions
    }
    after_rollback = [p for p in actual.predictions if p.version == 1]
    assert len(after_rollback) > 100 and {score.version for score in actual.scores} == {1, 2}
    assert_close(after_rollback, [expected[p.id] for p in after_rollback], tolerance=0.011)


def test_promotion_uses_the_channels_horizon_and_quantile_levels_of_the_version(job):
    history, live, _, start_ms = split_events(job)
    model = make_small_model(job)
    output = run_operator(load_bundled_model(job), [history, model, live], prediction_start_ms=start_ms)
    [channel] = model.metadata.channels
    predictions = [p for p in output.predictions if p.observed[channel] is not None]
    assert len(predictions) > 100
    for p in predictions:
        for quantiles, level in ((p.low, 0.1), (p.forecast, 0.5), (p.high, 0.9)):
            assert quantiles == {channel: pytest.approx([p.observed[channel] + level] * 2, abs=0.011)}
    scores = combine_scores(output.scores)
    assert [(score.version, score.channel, score.horizon) for score in scores] == [
        (2, channel, 1),
        (2, channel, 2),
    ]


def test_promotion_to_a_larger_window_equals_a_restart_with_it(job):
    *parts, start_ms = split_events(job)
    promoted, restarted = (
        run_operator(
            make_small_model(job),
            [parts[0], load_bundled_model(job), *restart, *parts[1:]],
            prediction_start_ms=start_ms,
        )
        for restart in ([], [CRASH])
    )
    assert promoted.predictions == restarted.predictions
    assert promoted.predictions[0].coverage <= 0.5 < promoted.predictions[-1].coverage
    assert list(promoted.predictions[-1].forecast) == load_bundled_model(job).metadata.settings["targets"]
