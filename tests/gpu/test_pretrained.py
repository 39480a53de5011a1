"""The pretrained forecaster runs and trains on CUDA."""

import asyncio

import torch

from cityahead.operators.timeseries.pretrained import MODEL_NAME
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.training.pretrained.export import MAX_BATCH_SIZE, build_synthetic_inputs
from cityahead.training.pretrained.network import NetworkConfig, PretrainedNetwork
from cityahead.training.pretrained.trainer import LOG_INTERVAL, TrainingConfig, train_network
from tests.gpu.latency import compare_devices
from tests.gpu.placement import format_placement, profile_placement
from tests.gpu.workload import repeat_rows

REPOSITORY = Repository(BUNDLED_REPOSITORY)
INPUTS = build_synthetic_inputs(row_count=16, prediction_length=24)


def test_small_and_full_batches_match_cpu(report_lines):
    run_on_cpu, run_on_cuda = (
        asyncio.run(OnnxRuntimeBackend(device=device).load(REPOSITORY, MODEL_NAME, 1))
        for device in ("cpu", "cuda")
    )
    for batch_size in (1, 16, MAX_BATCH_SIZE):
        summary = compare_devices(run_on_cpu, run_on_cuda, repeat_rows(INPUTS, batch_size))
        report_lines.append(f"latency {MODEL_NAME}: {summary}")


def test_no_tensor_is_computed_on_cpu(report_lines, tmp_path):
    placement = profile_placement(REPOSITORY.read(f"{MODEL_NAME}/1/model.onnx"), INPUTS, tmp_path)
    report_lines.append(f"nodes {MODEL_NAME}: {format_placement(placement)}")
    assert placement.cuda_node_count > 0
    assert placement.fallback_nodes == []


def test_captured_graph_lowers_training_loss():
    def train_for(update_count, learning_rate):
        torch.manual_seed(0)
        config = TrainingConfig(
            update_count,
            batch_size=64,
            learning_rate=learning_rate,
            real_fraction=0,
            worker_count=4,
            should_compile=False,
        )
        return train_network(PretrainedNetwork(NetworkConfig()), {}, config)["loss"]

    assert train_for(LOG_INTERVAL, learning_rate=3e-3) < 0.8 * train_for(LOG_INTERVAL, learning_rate=0)
