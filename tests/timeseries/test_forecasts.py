"""Both time series jobs, with their bundled models."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pytest

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import DAY_MS, EventBatch
from cityahead.operators.interfaces import Options
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.pipeline.inference.triton import Triton
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.settings import Settings
from tests.driver import CRASH, assert_close, get_entries, load_bundled_model, run_operator, simulation
from tests.timeseries.support import (
    ENTITY_FIELDS,
    check_ablation,
    get_first_sample,
    get_quantiles,
    replace_values,
)

pytestmark = pytest.mark.parametrize("job", ["flow", "sensor"])


@cache
def get_events_until(job, days):
    """Return the demo's events until `days` after its live period starts, and that start."""
    city = simulation(job)
    return city.events.take(city.events.available_time <= city.live_from + days * DAY_MS), city.live_from


@cache
def replay_two_days(job):
    events, start_ms = get_events_until(job, 2)
    return run_operator(load_bundled_model(job), [events], prediction_start_ms=start_ms)


def test_the_bundled_model_beats_its_baseline_and_its_intervals_hold(job):
    for score in combine_scores(replay_two_days(job).scores, by_horizon=False):
        assert score.model["mae"] < 0.6 * score.baseline["mae"]
        assert 0.68 < score.model["covered"] < 0.92
    quantiles = np.array([get_quantiles(prediction) for prediction in replay_two_days(job).predictions])
    assert (np.diff(quantiles, axis=1) >= 0).all()
    assert job != "flow" or quantiles.min() >= 0


def test_scores_equal_those_computed_from_the_messages(job):
    events, _ = get_events_until(job, 2)
    labels = {
        (row[ENTITY_FIELDS[job]], row["time"]): row for row in to_event_dicts(events) if "issued" not in row
    }
    actual = defaultdict(list)
    for p in replay_two_days(job).predictions:
        for channel, newest in p.observed.items():
            assert newest == labels.get((p.entity, parse_epoch_ms(p.time)), {}).get(channel)
            for horizon, predicted in enumerate(
                zip(p.low[channel], p.forecast[channel], p.high[channel], strict=True), 1
            ):
                value = labels.get((p.entity, parse_epoch_ms(p.time) + horizon * p.step * 1000), {}).get(
                    channel
                )
                if newest is not None and value is not None:
                    actual[channel, horizon].append(
                        (predicted[1] - value, predicted[0] <= value <= predicted[2])
                    )
    scores = combine_scores(replay_two_days(job).scores)
    assert len(scores) == len(actual)
    for score in scores:
        error, covered = np.array(actual[score.channel, score.horizon]).T
        expected = {
            "mae": np.abs(error).mean(),
            "rmse": np.sqrt((error**2).mean()),
            "covered": covered.mean(),
        }
        assert score.count == len(error)
        assert score.model == pytest.approx(expected, rel=1e-4)


def test_pending_forecasts_are_bounded(job):
    events, start_ms = get_events_until(job, 1)
    changelog, steps = {}, np.flatnonzero(np.diff(events.available_time) > 0) + 1
    parts = [events.take(rows) for rows in np.split(np.arange(len(events)), steps[-20:])]
    run_operator(load_bundled_model(job), parts, changelog=changelog, prediction_start_ms=start_ms)
    assert len(get_entries(changelog, "pending")) == load_bundled_model(job).metadata.settings["horizon"]


def test_changing_later_events_changes_no_earlier_forecast(job):
    events, start_ms = get_events_until(job, 1)
    cut, channel = start_ms + DAY_MS // 2, load_bundled_model(job).metadata.channels[-1]
    actual = run_operator(
        load_bundled_model(job),
        [replace_values(events, events.available_time > cut, **{channel: 500})],
        prediction_start_ms=start_ms,
    )
    pairs = list(zip(actual.predictions, replay_two_days(job).predictions, strict=False))
    assert all(
        np.allclose(get_quantiles(a), get_quantiles(b), atol=0.011) == (parse_epoch_ms(a.time) <= cut)
        for a, b in pairs[::29]
    )


def test_the_order_of_entities_changes_nothing(job):
    events, start_ms = get_events_until(job, 0)
    shuffled = events.take(np.random.default_rng(0).permutation(len(events))).sort_by_time()
    actual, expected = (
        run_operator(load_bundled_model(job), [batch], prediction_start_ms=start_ms).predictions
        for batch in (shuffled, events)
    )
    assert_close(actual, expected, tolerance=0.011)


@pytest.mark.parametrize("count", [1, 2])
def test_unknown_entities_get_forecasts_even_alone(job, count):
    events, start_ms = get_events_until(job, 1)
    is_selected = np.isin(events[ENTITY_FIELDS[job]], load_bundled_model(job).metadata.stations[:count])
    events = EventBatch.from_columns(
        **events.take(is_selected).columns
        | {ENTITY_FIELDS[job]: "new " + events[ENTITY_FIELDS[job]][is_selected]}
    )
    output = run_operator(load_bundled_model(job), [events, CRASH], prediction_start_ms=start_ms, explain=0.3)
    assert len({prediction.entity for prediction in output.predictions}) == count
    assert output.explanations and not output.dead_letters
    score = combine_scores(output.scores, by_horizon=False)[0]
    assert score.model["mae"] < score.baseline["mae"]


def test_target_without_context_has_no_forecast(job):
    events, start_ms = get_events_until(job, 0)
    metadata = load_bundled_model(job).metadata
    silent, partial = (events[ENTITY_FIELDS[job]] == name for name in metadata.stations[:2])
    recent = events["time"] > start_ms - metadata.settings["window"] * metadata.step_ms
    events = replace_values(events, partial & recent, **{metadata.channels[0]: np.nan}).take(
        ~(silent & recent)
    )
    predictions = {
        p.entity: p
        for p in run_operator(load_bundled_model(job), [events], prediction_start_ms=start_ms).predictions
    }
    assert list(predictions) == metadata.stations[1:]
    prediction = predictions[metadata.stations[1]]
    assert list(prediction.forecast) == list(prediction.low) == metadata.channels[1:]
    assert prediction.observed[metadata.channels[0]] is None and prediction.coverage < 0.76


@pytest.mark.parametrize("outlier", [-9999, 99_999, 1e11, 1e30])
def test_outlier_does_not_affect_other_entities(job, outlier):
    events, start_ms = get_events_until(job, 0)
    metadata = load_bundled_model(job).metadata
    row = (events[ENTITY_FIELDS[job]] == metadata.stations[0]) & (events["time"] == start_ms)
    actual, expected = (
        run_operator(load_bundled_model(job), [batch], prediction_start_ms=start_ms)
        for batch in (replace_values(events, row, **{metadata.channels[0]: outlier}), events)
    )
    assert not actual.dead_letters and len(actual.predictions) == len(expected.predictions)
    for perturbed, reference in zip(actual.predictions[1:], expected.predictions[1:], strict=True):
        low, median, high = get_quantiles(reference)
        assert (np.abs(get_quantiles(perturbed)[1] - median) / (high - low + 1e-9)).mean() < 0.2


def test_batched_ablation_equals_removing_one_group_at_a_time(job):
    events, start_ms = get_events_until(job, 0)
    model = load_bundled_model(job)
    if job == "flow":
        assert "profile" not in check_ablation(model, events, start_ms)
        model = replace(model, metadata=msgspec.structs.replace(model.metadata, arrays={}))
    kinds = check_ablation(model, events, start_ms)
    expected = {"flow": "recent earlier profile station network", "sensor": "channel sensor span weather"}
    assert kinds == set(expected[job].split())


def test_ablation_through_triton_above_its_batch_size(job, triton):
    events, start_ms = get_events_until(job, 0)
    local = load_bundled_model(job)
    sample = get_first_sample(local, events, start_ms)
    adapter = local.job.create_adapter(local.metadata, Options(max_attributions=99))

    async def explain_last(model, sample_count):
        samples = sample.take(np.zeros(sample_count, int))
        inputs = adapter.build_inputs(samples)
        outputs = await model.infer(inputs)
        predictions = adapter.build_predictions(samples, inputs, outputs)
        rows = np.array([len(predictions) - 1])
        [explanation] = await adapter.explain_samples(
            samples, inputs, outputs, predictions, rows, model.infer
        )
        return {factor.label: factor.effect for factor in explanation.factors}

    async def explain_with_both_backends():
        backend = Triton(triton, Settings())
        remote = await Model.load(local.job, 1, Repository(BUNDLED_REPOSITORY), backend)
        actual = await explain_last(remote, local.job.max_batch + 1)
        await backend.close()
        return actual, await explain_last(local, 1)

    assert_close(*asyncio.run(explain_with_both_backends()), tolerance=0.011)


def test_a_backlog_over_six_partitions_gives_the_replays_forecasts(job, city):
    events, start_ms = get_events_until(job, 2)
    topic = load_bundled_model(job).job.topic
    city.create_topic(topic, 6)
    records = [(None, msgspec.json.encode(event)) for event in to_event_dicts(events)]
    partitions = np.random.default_rng(0).choice(6, len(records), p=[0.5, 0.3, 0.1, 0.06, 0.03, 0.01])
    for partition in range(6):
        city.produce(topic, [records[row] for row in np.flatnonzero(partitions == partition)], partition)
    city.start_worker(job, "--from", format_rfc3339([start_ms])[0], grace_ms=0, calibrate=False)
    expected = sorted(replay_two_days(job).predictions, key=lambda p: p.id)
    actual = sorted(city.read_messages(f"{job}.predictions", at_least=len(expected)), key=lambda p: p["id"])
    assert_close(msgspec.convert(actual, list[Forecast]), expected, tolerance=0.011)


def test_pending_forecasts_that_are_stored_in_several_entries_are_scored_and_deleted(job):
    events, start_ms = get_events_until(job, 1)
    is_history = events.available_time <= start_ms
    history, live = (
        events.take((events.available_time > start_ms - DAY_MS) & is_history),
        events.take(~is_history),
    )
    changelog = {}
    run_operator(load_bundled_model(job), [history], changelog=changelog, prediction_start_ms=start_ms)
    [(key, value)] = get_entries(changelog, "pending").items()
    prefix = f"pending:{key.removesuffix('0')}".encode()
    split_changelog = changelog | {prefix + b"0": value[:100], prefix + b"1": value[100:]}
    actual, expected = (
        run_operator(load_bundled_model(job), [live], changelog=log) for log in (split_changelog, changelog)
    )
    assert actual.scores == expected.scores and actual.scores
    assert split_changelog == changelog


def test_requested_quantiles_are_ordered_and_cut_to_the_prediction_length(job):
    events, start_ms = get_events_until(job, 0)
    actual, expected = (
        run_operator(load_bundled_model(job), [events], prediction_start_ms=start_ms, **options).predictions
        for options in ({"quantile_levels": (0.1, 0.25, 0.5, 0.975), "prediction_length": 3}, {})
    )
    for prediction, reference in zip(actual, expected, strict=True):
        assert reference.quantiles is None
        assert get_quantiles(prediction) == pytest.approx(get_quantiles(reference)[..., :3], abs=0.011)
        for channel, quantiles in prediction.quantiles.items():
            assert list(quantiles) == ["0.1", "0.25", "0.5", "0.975"]
            assert quantiles["0.1"] == prediction.low[channel]
            assert quantiles["0.5"] == prediction.forecast[channel]
            assert (np.diff(list(quantiles.values()), axis=0) >= 0).all()
            assert np.greater_equal(quantiles["0.975"], prediction.high[channel]).all()


def test_an_explanation_has_the_strongest_factors_of_every_channel(job):
    events, start_ms = get_events_until(job, 0)
    actual, complete = (
        run_operator(
            load_bundled_model(job), [events], prediction_start_ms=start_ms, explain=1, max_attributions=count
        ).explanations
        for count in (2, 99)
    )
    for explanation, reference in zip(actual, complete, strict=True):
        assert explanation.factors[:2] == reference.factors[:2]
        assert len(explanation.factors) < len(reference.factors)
        for channel in reference.factors[0].effects:
            strongest, expected = (
                sorted(abs(factor.effects[channel]) for factor in message.factors)[-2:]
                for message in (explanation, reference)
            )
            assert strongest == expected
