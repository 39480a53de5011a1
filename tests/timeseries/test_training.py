import asyncio
from functools import cache

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_model

from cityahead.errors import CityaheadError
from cityahead.operators.city import DEMO_START
from cityahead.operators.events import ABSENT_TIME, DAY_MS, HOUR_MS, MINUTE_MS, EventBatch
from cityahead.operators.flow.simulation import flows
from cityahead.operators.interfaces import Options
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.registry import find_job
from cityahead.operators.sensor.simulation import readings, sites
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.model_settings import build_initial_metadata
from cityahead.training.fit import fit
from cityahead.training.flow.augmentation import LeaveOutProfileAugmentation
from cityahead.training.sensor.sites import SiteTables
from cityahead.training.task import TrainingConfig
from cityahead.training.timeseries.metadata import infer_step
from cityahead.training.train import build_task
from tests.driver import cli, load_model, read_jsonl, write_recording
from tests.timeseries.support import ENTITY_FIELDS, replace_values

for_both_jobs = pytest.mark.parametrize("job", ["flow", "sensor"])
SPLIT = DEMO_START + 6 * DAY_MS


@cache
def make_recording(job, entities=5):
    return (flows if job == "flow" else readings)(DEMO_START, 8, entities)


def make_task(job, *settings, events=None, **request):
    events = make_recording(job) if events is None else events
    metadata = build_initial_metadata(
        find_job(job), "Europe/Lisbon", None, settings, request.get("init_metadata")
    )
    metadata.trained_until = format_rfc3339([events.available_time[-1]])[0]
    return build_task(find_job(job), TrainingConfig(events, metadata, **{"validate_from": SPLIT} | request))


def test_the_step_is_inferred_through_jitter_and_gaps():
    rng = np.random.default_rng(0)
    times = (np.arange(600) * 15 * MINUTE_MS + rng.integers(MINUTE_MS, size=600))[rng.random(600) < 0.7]
    assert infer_step(np.zeros(len(times), int), times) == 900


@for_both_jobs
def test_training_and_serving_build_the_same_tensors(job):
    task, events = make_task(job), make_recording(job)
    sample = task.dataset.take(task.validation_rows[5:6])
    windows = find_job(job).create_windows(task.metadata, StateManager(), Options(int(sample.times[0])))
    batches = (events.take(slice(start, start + 97)) for start in range(0, len(events), 97))
    served = next(
        output.samples for batch in batches for output in windows.process_batch(batch) if output.samples
    )
    trained, adapter = task.build_batch(sample), find_job(job).create_adapter(task.metadata, Options())
    for name, tensor in adapter.build_inputs(served.take(np.array([0]))).items():
        np.testing.assert_array_equal(tensor, trained[name], name)


@for_both_jobs
def test_the_validation_period_reaches_no_scale_and_no_training_batch(job):
    events = make_recording(job)
    channel = make_task(job).metadata.channels[-1]
    later = (events.available_time >= SPLIT) & ~np.isnan(events[channel])
    tasks = [make_task(job, events=e) for e in (events, replace_values(events, later, **{channel: 777}))]
    torch.testing.assert_close(*(task.network.state_dict() for task in tasks))
    np.testing.assert_equal(
        *(task.build_batch(task.dataset.take(task.training_rows[-20:])) for task in tasks)
    )


def test_zeros_count_unless_masked():
    events = replace_values(make_recording("flow"), slice(None, None, 2), pickups=0)
    for masked in (False, True):
        task = make_task("flow", f"mask_zeros={masked}", events=events)
        batch = task.build_batch(task.dataset.take(task.training_rows[:9]))
        assert (batch["weight"][batch["label"] == 0] > 0).any() != masked


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("flow", ["channels=pickups", "window=1", "horizon=3", "step=3600"]),
        ("flow", ["targets=dropoffs", "without=temporal,spatial,profiles,attention"]),
        ("sensor", ["preset=paper", "targets=pm25,no2"]),
        ("sensor", ["without=local,global,temporal,external", "window=7", "horizon=1", "channels=no2"]),
    ],
)
def test_other_settings_learn(job, settings):
    task = make_task(job, "updates=25", *settings)
    task.network.eval()
    before = task.validate()["loss"]
    assert fit(task, None, lambda *_: None)["loss"] < before


@pytest.mark.parametrize("part", ["global", "external"])
def test_a_part_that_is_switched_off_has_no_effect(part):
    for without in ("", part):
        task = make_task("sensor", f"without={without}")
        for parameter in task.network.eval().parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        tensors = task.adapter.build_inputs(task.dataset.take(task.validation_rows[:1]))
        expected = task.infer(tensors)["forecast"][:, 0]
        if part == "global":
            tensors["values"][:, :, 1:] *= 2
        else:
            tensors["calendar"] *= -1
            tensors["outlook"] *= 2
        assert np.allclose(task.infer(tensors)["forecast"][:, 0], expected) == bool(without)


@for_both_jobs
def test_init_transfers_weights_to_other_entities(job, tmp_path):
    first = make_task(job)
    torch.nn.init.normal_(table := first.network.get_parameter(first.network.entity_weight_names[0]))
    for parameter in first.network.parameters():
        parameter.data += 1
    save_model(first.network, str(tmp_path / "weights.safetensors"))
    second = make_task(job, events=make_recording(job, 9), init=tmp_path, init_metadata=first.metadata)
    for name, parameter in second.network.named_parameters():
        if name not in first.network.entity_weight_names:
            torch.testing.assert_close(parameter, first.network.get_parameter(name))
    rows = second.network.get_parameter(first.network.entity_weight_names[0])
    for index, name in enumerate(second.metadata.stations, start=1):
        old = first.metadata.stations.index(name) + 1 if name in first.metadata.stations else 0
        torch.testing.assert_close(rows[index], table[old])


def test_neighbours_are_the_nearest_or_else_the_most_alike():
    listed = {name: column[:4] for name, column in sites(5).items()}
    series = np.random.default_rng(0).normal(size=(200, 6))
    series[:, 5] = 1000 * series[:, 2] + 3
    tables = SiteTables.from_sites(listed, sites(5)["sensor"].tolist(), series, max_neighbours=2)
    neighbours, pairs = tables.neighbours, tables.pairs
    assert neighbours[1].tolist() == [2, 3] and neighbours[5, 0] == 2
    assert pairs[1, :, 0] == pytest.approx([1, 0.5], abs=0.01) and not pairs[5].any()


@pytest.mark.parametrize(
    ("settings", "request_", "message"),
    [
        (["targets=pm2.5"], {}, "no numeric values for 'pm2.5'; choose from pm25"),
        ([], {"validate_from": DEMO_START + HOUR_MS}, "--validate-from must have over 6 steps before"),
        ([], {"events": make_recording("sensor").take(slice(60))}, "training needs 32"),
        ([], {"sites": sites(5) | {"latitude": np.full(5, 116.0)}}, "are they swapped"),
        ([], {"sites": sites(5) | {"sensor": np.array(list("vwxyz"), object)}}, "names none of"),
    ],
)
def test_invalid_request_names_its_cause(settings, request_, message):
    with pytest.raises(CityaheadError, match=message):
        make_task("sensor", *settings, **request_)


@for_both_jobs
def test_train_then_replay_a_single_entity_with_a_wrong_row(job, tmp_path):
    events = make_recording(job, 1)
    events = EventBatch.concatenate([replace_values(events.take([-1]), [0], time=0), events])
    path = write_recording(events, tmp_path / "events.parquet")
    cli(
        "train",
        job,
        path,
        "--repo",
        tmp_path,
        "--set",
        "updates=5",
        "--set",
        "window=2",
        "--set",
        "horizon=2",
    )
    cli("replay", job, path, "--repo", tmp_path, "--out", tmp_path / "out", "--explain", "0.1")
    predictions = read_jsonl(tmp_path / "out" / "predictions.jsonl")
    assert {prediction["entity"] for prediction in predictions} == {events[ENTITY_FIELDS[job]][0]}
    assert len(predictions) > 180 and read_jsonl(tmp_path / "out" / "explanations.jsonl")
    assert msgspec.to_builtins(load_model(job, tmp_path).metadata)["settings"]["window"] == 2


def test_augmentation_uses_later_days_but_not_the_sample_or_the_validation_period():
    def build_profiles(doubled_from, doubled_until):
        events = make_recording("flow")
        doubled = (events["time"] >= doubled_from) & (events["time"] < doubled_until)
        counts = {n: c * (1 + doubled) for n, c in events.columns.items() if c.dtype.kind == "f"}
        task = make_task("flow", events=EventBatch.from_columns(**events.columns | counts))
        sample = task.dataset.take(np.flatnonzero(task.dataset.times == now))
        batch, steps = task.build_batch(sample), task.steps[: len(task.training_history)]
        augmentation = LeaveOutProfileAugmentation(task.metadata, steps, task.training_history)
        augmentation.augment_profiles(batch["usual"][0], sample.steps[0], batch["number"][0])
        return batch["usual"]

    now, step = DEMO_START + DAY_MS + 9 * HOUR_MS, make_task("flow").metadata.step_ms
    plain = build_profiles(0, 0)
    np.testing.assert_array_equal(build_profiles(now - 11 * step, now + 13 * step), plain)
    np.testing.assert_array_equal(build_profiles(SPLIT, SPLIT + 9 * DAY_MS), plain)
    assert build_profiles(now + 13 * step, SPLIT).sum() > 1.1 * plain.sum()


def test_init_without_sites_keeps_the_sites_of_the_version(tmp_path):
    first = make_task("sensor", "neighbours=3", sites=sites(5))
    save_model(first.network, str(tmp_path / "weights.safetensors"))
    second = make_task(
        "sensor", events=make_recording("sensor", 9), init=tmp_path, init_metadata=first.metadata
    )

    def describe_site(task, name):
        names, row = ["", *task.metadata.stations], task.metadata.stations.index(name) + 1
        neighbours = [names[index] for index in task.metadata.arrays["neighbours"].unpack()[row]]
        return neighbours, task.network.pairs[row].tolist(), task.network.static[row].tolist()

    for name in first.metadata.stations:
        assert describe_site(second, name) == describe_site(first, name)
    assert all(describe_site(second, "Observatory")[0])


@for_both_jobs
def test_a_horizon_of_1024_steps_trains_and_infers(job):
    events = (flows if job == "flow" else readings)(DEMO_START, 90 if job == "flow" else 175, 1)
    task = make_task(job, "horizon=1024", "window=4", events=events, validate_from=None)
    batch = task.build_batch(task.dataset.take(task.training_rows[-2:]))
    loss = task.loss(task.to_torch(batch))
    loss.backward()
    assert loss.isfinite() and task.infer(task.samples()[1])["forecast"].shape[-2:] == (3, 1024)


def test_the_flow_model_learns_from_known_rain_and_names_it():
    rng, times = np.random.default_rng(0), DEMO_START + np.arange(24 * 30) * HOUR_MS
    rain, absent = (rng.random(len(times)) < 0.3).astype(float), np.full(len(times), np.nan)
    counts = rng.poisson((100 + 50 * np.sin(times / HOUR_MS * np.pi / 12)) * (1 - 0.7 * rain))
    events = EventBatch.from_columns(
        station=np.array(["Weather", "Bridge"], object).repeat(len(times)),
        time=np.tile(times, 2),
        issued=np.append(times - 6 * HOUR_MS, np.full(len(times), ABSENT_TIME)),
        bikes=np.append(absent, counts),
        rain=np.append(rain, absent),
    )
    task = make_task(
        "flow", "updates=40", "window=2", "horizon=2", events=events.sort_by_time(), validate_from=None
    )
    # Without the rain, the best forecast has an error of over 24.
    assert fit(task, None, lambda *_: None)["mae"] < 15
    task.network.eval()
    rainy_row = next(row for row in task.validation_rows if rain[row + 1 : row + 3].all())
    sample = task.dataset.take(np.array([rainy_row]))
    inputs = task.adapter.build_inputs(sample)
    predictions = task.adapter.build_predictions(sample, inputs, outputs := task.infer(inputs))

    async def infer(tensors):
        return task.infer(tensors)

    [explanation] = asyncio.run(
        task.adapter.explain_samples(sample, inputs, outputs, predictions, np.arange(1), infer)
    )
    assert predictions["coverage"].to_pylist() == [1]
    assert next(factor for factor in explanation.factors if factor.reading == "rain").effect < -10
