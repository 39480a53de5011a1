"""The interface between a job and the training loop. Each `training/JOB/task.py` defines a `TASK` class."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Tensors
from cityahead.operators.metadata import ModelMetadata

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingConfig:
    events: EventBatch | None
    """In time order, and all before `--until`. None only with `--init` and no recording."""
    metadata: ModelMetadata
    """The calendar and the model settings. The task fills in the other fields."""
    validate_from: int | None = None
    sites: dict[str, Array] | None = None
    lanes: dict[str, Array] | None = None
    init: Path | None = None
    init_metadata: ModelMetadata | None = None
    """Set when `init` is the directory of a model version."""
    is_simulated: bool = False
    """Whether `events` are the simulated city's, so that the model must also serve real cities."""


@dataclass(frozen=True)
class TrainingSchedule:
    """Training ends after `steps` or `minutes`, whichever is first. The learning rate decays to 0 by then."""

    steps: int
    minutes: float
    learning_rate: float
    weight_decay: float = 0.01
    validations: int = 8
    muon: bool = False
    """Whether Muon trains the hidden matrices. AdamW trains the other parameters."""


class TrainingTask:
    metadata: ModelMetadata
    network: nn.Module
    """`forward` takes the operator's tensors by name, and returns a tuple in the order of `outputs`."""
    outputs: tuple[str, ...]
    schedule: TrainingSchedule
    dynamic_axes: dict[str, dict[int, str]] = {}  # noqa: RUF012
    """Per input, the dynamic axes other than the batch axis. Axes with the same name have the same length."""

    def __init__(self, request: TrainingConfig) -> None:
        raise NotImplementedError

    def batches(self, rng: np.random.Generator) -> Iterator[Tensors]:
        """Yield training batches indefinitely, sampled with `rng`."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar training loss of `batch`."""
        raise NotImplementedError

    def validate(self) -> dict[str, float]:
        """Return the metrics on the validation period. The checkpoint with the lowest `loss` is kept."""
        raise NotImplementedError

    def finish(self) -> None:
        """Fill in `metadata.baseline`, and optionally calibrate. Called with the best checkpoint loaded."""
        raise NotImplementedError

    def samples(self) -> tuple[Tensors, Tensors]:
        """Return two small inputs of different sizes: one to trace the export, and one to verify it.

        Each dynamic axis must have a length of at least 2. The second input is stored in `probe.npz`, so it
        must contain no personal data.
        """
        raise NotImplementedError

    def to_torch(self, tensors: Tensors) -> Batch:
        """Convert `tensors` to PyTorch tensors on the network's device."""
        device = next(self.network.parameters()).device
        return {name: torch.as_tensor(array, device=device) for name, array in tensors.items()}

    def infer(self, tensors: Tensors) -> Tensors:
        """Run the network on `tensors` without gradients, and return its outputs by name."""
        with torch.no_grad():
            results = self.network(**self.to_torch(tensors))
        return {name: result.cpu().numpy() for name, result in zip(self.outputs, results, strict=True)}
