"""The bundled models, and models just trained on CUDA, run on CUDA and on the CPU."""

import asyncio

import numpy as np
import pytest

from cityahead.operators.messages import format_rfc3339
from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from tests.driver import cli, simulation, write_recording
from tests.gpu.latency import TOLERANCE, compare_devices
from tests.gpu.placement import format_placement, profile_placement
from tests.gpu.training import VARIANTS
from tests.gpu.workload import build_batch, get_events, load_model, record_requests


@pytest.fixture(params=[*(f"{job}-bundled" for job in JOB_NAMES), *VARIANTS])
def model_source(request, training_runs):
    """The name, job and repository of a model."""
    name = request.param
    if name in VARIANTS:
        return name, VARIANTS[name][0], training_runs[name].result().repo
    return name, name.removesuffix("-bundled"), BUNDLED_REPOSITORY


@pytest.mark.parametrize("name", VARIANTS)
def test_training_uses_cuda(name, training_runs, report_lines):
    training_run = training_runs[name].result()
    metadata = Repository(training_run.repo).read_metadata(VARIANTS[name][0], 1)
    metrics = ", ".join(
        f"{metric}={metadata.validation[metric]:.3f} (baseline {baseline:.3f})"
        for metric, baseline in metadata.baseline.items()
    )
    report_lines.append(f"training {name}: peak {training_run.peak_cuda_bytes / 2**20:.0f} MiB, {metrics}")
    assert training_run.peak_cuda_bytes > 0
    assert np.isfinite(list(metadata.validation.values())).all()


def test_cuda_outputs_match_cpu_outputs(model_source, report_lines):
    name, job, repo = model_source
    cpu_model, cuda_model = load_model(job, "cpu", repo), load_model(job, "cuda", repo)
    requests, max_error = record_requests(cuda_model, explain=0.005), 0.0
    for inputs in requests:
        expected, actual = asyncio.run(cpu_model.infer(inputs)), asyncio.run(cuda_model.infer(inputs))
        for output in expected:
            np.testing.assert_allclose(actual[output], expected[output], TOLERANCE, TOLERANCE, err_msg=output)
            max_error = max(max_error, np.abs(actual[output] - expected[output]).max())
    report_lines.append(f"outputs {name}: max_abs_error={max_error:.1e} over {len(requests)} requests")


def test_no_tensor_is_computed_on_cpu(model_source, report_lines, tmp_path):
    name, job, repo = model_source
    inputs = build_batch(load_model(job, "cuda", repo), batch_size=32)
    placement = profile_placement(Repository(repo).read(f"{job}/1/model.onnx"), inputs, tmp_path)
    report_lines.append(f"nodes {name}: {format_placement(placement)}")
    assert placement.cuda_node_count > 0
    assert placement.fallback_nodes == []


@pytest.mark.parametrize("job", JOB_NAMES)
def test_small_and_full_batches_match_cpu(job, report_lines):
    cpu_model, cuda_model = load_model(job, "cpu"), load_model(job, "cuda")
    for batch_size in (1, 16, cpu_model.job.max_batch):
        summary = compare_devices(cpu_model.infer, cuda_model.infer, build_batch(cpu_model, batch_size))
        report_lines.append(f"latency {job}: {summary}")


@pytest.mark.parametrize("job", JOB_NAMES)
def test_replay_on_cuda_matches_replay_on_cpu(job, tmp_path, monkeypatch):
    recording = write_recording(get_events(job), tmp_path / "events.parquet")
    [start_time] = format_rfc3339([simulation(job).live_from])
    for device in ("cpu", "cuda"):
        monkeypatch.setenv("CITYAHEAD_DEVICE", device)
        cli(
            "replay",
            job,
            recording,
            "--repo",
            BUNDLED_REPOSITORY,
            "--from",
            start_time,
            "--out",
            tmp_path / device,
        )
    # Published values are rounded to 0.01 at the coarsest.
    result = cli("diff", tmp_path / "cpu", tmp_path / "cuda", "--tolerance", 0.011, check=False)
    assert "No difference." in result.out, result.out
