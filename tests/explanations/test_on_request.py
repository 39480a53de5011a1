"""An explanation on request equals the one that `--explain all` publishes."""

import asyncio
import json

import msgspec
import pytest

from cityahead.client import ApiError, Client
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.events import HOUR_MS
from cityahead.operators.interfaces import Options
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.motion.simulation import simulate_traffic
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.dashboard.explanations import MAX_PENDING_REQUESTS, ExplanationService
from cityahead.pipeline.dashboard.timeseries import TimeSeriesView
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.http.errors import RequestError
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.processor import InferenceProcessor
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.write import write_columns
from tests.dashboard.messages import encode_forecast, make_header
from tests.dashboard.process import DashboardProcess
from tests.driver import (
    assert_close,
    cli,
    load_bundled_model,
    read_jsonl,
    run_operator,
    simulation,
    write_recording,
)


def select_hours(job, first_hour, end_hour):
    """Return the simulation's events in a span of hours around its `live_from`."""
    events, origin_ms = simulation(job).events, simulation(job).live_from
    hours = (events.available_time - origin_ms) / HOUR_MS
    return events.take((first_hour <= hours) & (hours < end_hour))


def drop_levels(response):
    return {name: value for name, value in response.items() if name not in ("forecast", "usual")}


@pytest.mark.parametrize(
    ("job", "repo"),
    [
        ("flow", BUNDLED_REPOSITORY),
        ("sensor", BUNDLED_REPOSITORY),
        ("sensor", None),
        ("motion", BUNDLED_REPOSITORY),
    ],
)
def test_replay_is_explained_from_its_recording(tmp_path, job, repo):
    flags = ["--repo", repo] if repo else ["--timezone", "UTC"]
    if job == "motion":
        events, lanes = simulate_traffic(["Riverside", "Market"], agents=2, seconds=1)
        write_columns(tmp_path / "map.parquet", lanes)
        flags += ["--lanes", tmp_path / "map.parquet"]
    else:
        events = select_hours(job, -50, 2)
        flags += ["--from", format_rfc3339([simulation(job).live_from])[0]]
    recording = write_recording(events, tmp_path / "events.parquet")
    for rate in ("all", "none"):
        cli("replay", job, recording, "--out", tmp_path / rate, "--explain", rate, *flags)
    published = read_jsonl(tmp_path / "all/explanations.jsonl")
    expected = published[len(published) * 2 // 3]
    command = ["explain", job, expected["entity"], "--at", expected["time"], "--replay", tmp_path / "none"]
    command += ["--scene", expected["scene"]] if job == "motion" else []
    assert expected["factors"]
    assert_close(drop_levels(json.loads(cli(*command).out)), expected)

    column = {"flow": "pickups", "sensor": "pm25", "motion": "x"}[job]
    events.columns[column] = events[column] * 2
    write_recording(events, recording)
    assert "has changed" in cli(*command, check=False).err


def test_worker_explains_a_forecast_that_it_did_not_explain(city):
    events = select_hours("flow", -3, 0)
    city.publish("flow", events)
    city.start_worker("flow", explain="none")
    server = DashboardProcess(city.start("dashboard", "--port", 0))
    published = run_operator(
        load_bundled_model("flow"),
        [events],
        explain=1,
        prediction_start_ms=simulation("flow").live_from - HOUR_MS,
    ).explanations
    expected, client = published[3], Client(api_url=server.url)
    server.wait_until(
        lambda: (
            server.get_job("flow")["state"] == "ready"
            and (server.get_job("flow")["latest_time"] or "") >= expected.time
        ),
        "the forecast",
    )

    actual = client.explain("flow", expected.entity, at=expected.time)
    assert_close(drop_levels(msgspec.to_builtins(actual)), expected)
    assert city.read_messages("flow.explanations") == []
    by_channel = client.explain("flow", expected.entity, at=expected.time, channel="dropoffs")
    effects = sorted((factor.effects["dropoffs"] for factor in actual.factors), key=abs, reverse=True)
    assert [factor.effect for factor in by_channel.factors] == effects[:5]
    with pytest.raises(ApiError, match="no channel 'no2'"):
        client.explain("flow", expected.entity, channel="no2")


def test_retained_samples_are_bounded_and_state_their_span():
    samples, models = RetainedSamples(max_bytes=1), Models(load_bundled_model("flow"), None)
    processor = InferenceProcessor(lambda: models, StateManager(), Options(), ExplanationSampler(0), samples)

    async def run():
        predictions = []
        for hour in range(3):
            for batch in split_into_batches(select_hours("flow", hour, hour + 1), "test"):
                results = await processor.run_inference(processor.update_windows(SourceBatch(batch)))
                predictions += (
                    dict(processor.collect_outputs(results))["predictions"]
                    .select(["entity", "time"])
                    .to_pylist()
                )
        assert json.loads(await samples.explain_prediction(json.dumps(predictions[-1])))["factors"]
        with pytest.raises(RequestError, match=f"retained inputs start at {samples.find_oldest_time(None)}"):
            await samples.explain_prediction(json.dumps(predictions[0]))

    asyncio.run(run())


def test_requests_over_the_limit_are_refused_and_answers_show_the_usual_level():
    view, service = TimeSeriesView(max_bytes=None), ExplanationService()
    for hour in range(48):
        view.add_prediction(encode_forecast("Opera", hour, observed=hour % 24))

    class SlowExplainer:
        async def explain_prediction(self, prediction):
            await asyncio.sleep(0)
            return json.dumps(make_header("Opera", 47) | {"factors": []}).encode()

    async def run():
        requests = [
            service.explain_entity(view, "Opera", None, None, None) for _ in range(MAX_PENDING_REQUESTS + 1)
        ]
        return await asyncio.gather(*requests, return_exceptions=True)

    service.explainer = SlowExplainer()
    first, *_, refused = asyncio.run(run())
    assert refused.status == 429
    assert (first["forecast"], first["usual"]) == ({"n": 11.5}, {"n": 0.5})
