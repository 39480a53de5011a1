"""The simulated city, through the bundled models."""

import asyncio
import signal
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import HOUR_MS, EventBatch
from cityahead.operators.interfaces import Simulation
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline import demo
from cityahead.pipeline.dashboard.state import DashboardState, JobState
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.pipeline.replay import Summary
from tests.dashboard.process import start_dashboard
from tests.driver import cli, get_cli_error, simulation


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    assert "simulated" in cli("demo", "--headless", "--out", directory).out
    return directory


@pytest.mark.parametrize("job", JOB_NAMES)
def test_the_bundled_model_beats_its_baseline(demo_directory, job):
    summary = msgspec.json.decode((demo_directory / job / "summary.json").read_bytes(), type=Summary)
    totals, get_error = combine_scores(summary.scores, by_horizon=False), find_job(job).get_error
    assert totals and summary.messages["explanations"] > 50 and not summary.dead_letters
    for total in totals:
        assert total.count > 500 and get_error(total.model) < get_error(total.baseline), total


def test_the_bundled_models_total_under_25_mb():
    assert {path.parts[-3] for path in BUNDLED_REPOSITORY.glob("*/*/model.onnx")} == {
        *JOB_NAMES,
        "pretrained",
    }
    assert sum(path.stat().st_size for path in BUNDLED_REPOSITORY.rglob("*") if path.is_file()) < 25_000_000


def test_the_live_demo_forecasts_and_explains_every_job_until_ctrl_c(tmp_path):
    with start_dashboard(tmp_path, "demo") as server:
        for job in JOB_NAMES:
            server.wait_until(
                lambda job=job: server.get_job(job)["message_counts"].get("explanations"), f"{job} to show"
            )
        path = ("motion", "scenes", server.get_json("motion", "scenes")["scenes"][0]["scene"])
        first_time = server.get_json(*path, "frame")["time"]
        server.wait_until(lambda: server.get_json(*path, "frame")["time"] != first_time, "the agents to move")
        assert server.get_json("status")["simulated"] and server.get_json(*path, "lanes")
        server.process.signal(signal.SIGINT)
        assert server.process.child.wait(30) == 0
        assert server.process.output().splitlines()[:-1] == [demo.NOTICE]


def test_job_state_is_reset_when_its_simulation_restarts():
    city = simulation("flow")
    short_simulation = replace(
        city, events=city.events.take(city.events["time"] <= city.live_from + HOUR_MS // 2)
    )
    job_state = JobState(replace(find_job("flow"), simulate=lambda _: short_simulation), max_bytes=None)

    async def run():
        task = asyncio.create_task(
            demo.run_live_demo(
                DashboardState("demo", "", {"flow": job_state}), Repository(BUNDLED_REPOSITORY)
            )
        )
        prediction_counts = {}
        while len(prediction_counts) < 2 and not task.done():
            await asyncio.sleep(0.02)
            if prediction_count := job_state.get_status().message_counts.get("predictions"):
                prediction_counts[job_state.view] = prediction_count
        task.cancel()
        await asyncio.wait([task])
        return list(prediction_counts.values())

    first, second = asyncio.run(run())
    assert second <= first


def test_paced_source_emits_each_event_once_and_never_early():
    times = np.array([-5000, -1, 0, 0, 50, 100, 340, 600])
    source = demo.PacedSource(Simulation(EventBatch.from_columns(time=times), live_from=0), speed=1)

    async def run():
        start_time, deliveries = time.monotonic(), []
        while batch := (await source.read_batch(None)).records:
            deliveries += [
                (event_time_ms, (time.monotonic() - start_time) * 1000)
                for event_time_ms in batch.parts[0]["time"]
            ]
        return deliveries

    deliveries = asyncio.run(run())
    assert [event_time_ms for event_time_ms, _ in deliveries] == times.tolist()
    assert all(
        elapsed_ms >= event_time_ms - demo.INTERVAL_S * 1000 for event_time_ms, elapsed_ms in deliveries
    )


def test_out_flag_requires_headless(tmp_path):
    assert "--headless" in get_cli_error("demo", "--out", tmp_path)
