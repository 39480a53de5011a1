"""Changes to the repository under a running Triton, and the device that a version runs on."""

import asyncio
import shutil

import numpy as np
import onnx
import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job
from cityahead.pipeline.doctor.models import check_models
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository, ServingConfig
from cityahead.pipeline.inference.versions import ModelVersionWatcher
from cityahead.pipeline.settings import Settings
from tests.driver import cli, run_steps
from tests.inference.support import (
    BATCHES,
    JOB,
    add_version,
    assert_nothing_lost,
    create_repository,
    open_backend,
    open_model,
    wait_until,
)
from tests.services.triton import Triton


@pytest.fixture
def own_server(tmp_path):
    """A server with versions 1 and 2 in a repository that the test may change."""
    repo = create_repository(tmp_path / "repo")
    add_version(repo, 2)
    with Triton(tmp_path / "triton", repo) as server:
        yield server


def count_log_lines(server, text):
    return server.process.output().count(text)


def perturb_weights(graph_path):
    graph = onnx.load(graph_path)
    for initializer in graph.graph.initializer:
        weights = onnx.numpy_helper.to_array(initializer)
        if weights.dtype == np.float32 and weights.ndim > 1:
            initializer.CopyFrom(onnx.numpy_helper.from_array(weights * np.float32(0.5), initializer.name))
    onnx.save(graph, graph_path)


def test_deleting_the_shadow_version_does_not_stop_serving(own_server):
    async def run():
        async with open_backend(own_server.address, connect_timeout_ms=1000) as backend:
            rollout = ModelVersionWatcher(find_job(JOB), repository, backend)
            await rollout.start()
            follower = asyncio.create_task(rollout.poll_versions())
            await wait_until(lambda: rollout.models.shadow)
            served, shadow = rollout.models
            shutil.rmtree(own_server.repo / JOB / "2")
            await wait_until(lambda: count_log_lines(own_server, f"unloaded '{JOB}' version 2"))
            assert_nothing_lost(await run_steps(served, BATCHES, shadow=shadow))
            await wait_until(lambda: rollout.models.shadow is None)
            follower.cancel()

    repository = Repository(own_server.repo)
    repository.set_serving(JOB, ServingConfig(1, shadow=2))
    asyncio.run(run())


def test_graph_replaced_in_place_is_served_only_if_it_passes_the_probe(own_server):
    async def replace_graph(write_graph):
        load_count = count_log_lines(own_server, f"successfully loaded '{JOB}'")
        write_graph(graph_path)
        await wait_until(lambda: count_log_lines(own_server, f"successfully loaded '{JOB}'") > load_count)
        await asyncio.sleep(0.2)

    async def run():
        async with open_model(own_server.address, own_server.repo, connect_timeout_ms=1000) as model:
            await replace_graph(perturb_weights)
            with pytest.raises(CityaheadError, match=r"version 1 does not run: .* differs from probe\.npz"):
                await run_steps(model, BATCHES)
        await replace_graph(lambda path: shutil.copy(BUNDLED_REPOSITORY / JOB / "1" / "model.onnx", path))
        async with open_model(own_server.address, own_server.repo) as model:
            await replace_graph(lambda path: path.touch())
            assert_nothing_lost(await run_steps(model, BATCHES))

    graph_path = own_server.repo / JOB / "1" / "model.onnx"
    asyncio.run(run())


def test_promote_reloads_no_version(own_server):
    load_count = count_log_lines(own_server, f"loading: {JOB}:")
    cli("promote", JOB, 2, "--repo", own_server.repo)
    asyncio.run(asyncio.sleep(2.5))  # Two polls of the repository.
    assert count_log_lines(own_server, f"loading: {JOB}:") == load_count == 2
    assert "Poll failed" not in own_server.process.output()


def test_outage_logs_one_warning_for_all_concurrent_requests(own_server):
    async def run():
        async with open_model(own_server.address, own_server.repo) as model:
            own_server.stop()
            requests = asyncio.gather(*(model.infer(model.probe[0]) for _ in range(16)))
            await asyncio.sleep(1)
            await asyncio.to_thread(own_server.start)
            assert len(await requests) == 16

    with capture_logs() as logs:
        asyncio.run(run())
    assert sum(entry["log_level"] == "warning" for entry in logs) == 1


def test_cuda_is_an_error_if_triton_runs_the_model_on_the_cpu(addresses, repo):
    async def run():
        async with open_backend(addresses, device="cuda", connect_timeout_ms=1000) as backend:
            await Model.load(find_job(JOB), 1, Repository(repo), backend)

    with pytest.raises(CityaheadError, match="device=cuda, but Triton runs the model on the CPU"):
        asyncio.run(run())


def test_metric_reports_the_device(addresses, repo):
    async def run():
        async with open_backend(addresses) as backend:
            await ModelVersionWatcher(find_job(JOB), Repository(repo), backend).start()

    asyncio.run(run())
    labels = {"city_job": JOB, "role": "served"}
    assert REGISTRY.get_sample_value("cityahead_model_device", labels | {"device": "cpu"}) == 1
    assert REGISTRY.get_sample_value("cityahead_model_device", labels | {"device": "cuda"}) == 0


def test_doctor_reports_the_device_and_the_failing_server(servers, addresses, repo):
    servers[1].inject_fault(error="unspecified")
    _, finding = asyncio.run(check_models([find_job(JOB)], Settings(repo=str(repo), triton=addresses)))
    assert finding.status == "warning"
    assert "on device cpu" in finding.text
    assert servers[1].address in finding.text and servers[0].address not in finding.text
