"""Writes a trained network as version 1 of the model `pretrained` in a model repository."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cityahead.operators.events import HOUR_MS
from cityahead.operators.interfaces import Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.registry import find_job
from cityahead.operators.timeseries.pretrained import MODEL_NAME, OUTPUT_NAME, QUANTILE_LEVELS, build_inputs
from cityahead.training.export import export
from cityahead.training.pretrained.examples import build_calendar, draw_synthetic_group
from cityahead.training.pretrained.network import PretrainedNetwork
from cityahead.training.pretrained.sources import REPOSITORIES
from cityahead.training.task import TrainingTask

MAX_BATCH_SIZE = 256
PATCH_TENSORS = ("target_seasonal_values", "target_seasonal_mask", "target_calendar", "lead_steps")


class ExportTask(TrainingTask):
    """The parts of a `TrainingTask` that `export` uses."""

    outputs = (OUTPUT_NAME,)

    def __init__(self, network: PretrainedNetwork) -> None:
        self.network = network
        self.dynamic_axes = {name: {1: "patch"} for name in PATCH_TENSORS}

    def samples(self) -> tuple[Tensors, Tensors]:
        """Return synthetic inputs of two sizes: one to trace with, and the probe."""
        return build_synthetic_inputs(3, 40), build_synthetic_inputs(2, 16)


def build_metadata(settings: dict[str, Any], summary: dict[str, float]) -> ModelMetadata:
    """Return the metadata of a network trained with `settings`, given the `summary` of `train_network`."""
    facts = {"quantile_levels": QUANTILE_LEVELS, "sources": REPOSITORIES, "training": summary}
    return ModelMetadata(
        job=MODEL_NAME, version=1, settings=settings, training_seconds=summary["seconds"], facts=facts
    )


def export_model(network: PretrainedNetwork, metadata: ModelMetadata, repository_directory: Path) -> None:
    """Write the graph, weights, probe, `metadata`, Triton config and NOTICE under `repository_directory`."""
    model_directory = repository_directory / MODEL_NAME
    version_directory = model_directory / str(metadata.version)
    version_directory.mkdir(parents=True, exist_ok=True)
    job = replace(find_job("flow"), name=MODEL_NAME, max_batch=MAX_BATCH_SIZE)
    (model_directory / "config.pbtxt").write_text(export(ExportTask(network), job, version_directory))
    (version_directory / "card.json").write_bytes(
        msgspec.json.format(msgspec.json.encode(metadata), indent=1)
    )
    shutil.copyfile(Path(__file__).with_name("NOTICE"), model_directory / "NOTICE")


def build_synthetic_inputs(row_count: int, prediction_length: int) -> Tensors:
    """Return the inputs for `row_count` seeded hourly series, from one synthetic group."""
    history_length = 400
    group = draw_synthetic_group(np.random.default_rng(0), history_length, HOUR_MS)
    time_ms = group.start_ms + np.arange(history_length + prediction_length) * HOUR_MS
    group.values[0, :-30] = np.nan  # The probe also covers steps without any seasonal value.
    history_ms, target_ms = np.split(time_ms, [history_length])
    return build_inputs(group.values[:row_count], history_ms, target_ms, HOUR_MS, build_calendar(group))[0]
