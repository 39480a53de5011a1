"""A model version behind a backend, and the isolation of the rows that it rejects."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job, Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.pipeline import metrics
from cityahead.pipeline.inference.batching import concatenate_tensors, count_rows, split_tensors
from cityahead.pipeline.inference.errors import InferenceError, ModelUnavailableError, NotFiniteError
from cityahead.pipeline.inference.pool import ReplicaPool
from cityahead.pipeline.inference.probe import Probe
from cityahead.pipeline.inference.replica import Replica, Run
from cityahead.pipeline.inference.repository import Repository

__all__ = ["InferenceBackend", "InferenceError", "InferenceResult", "Model", "Run"]

MAX_REQUEST_BYTES = 64 * 1024 * 1024
MAX_CONSECUTIVE_REJECTIONS = 5
IN_PROCESS_ERROR_TIMEOUT_S = 15.0


class InferenceBackend(Protocol):
    async def load(self, repository: Repository, job: str, version: int) -> Run:
        """Return a function that raises `InferenceError` on failure: a `ReplicaPool` for remote servers."""

    async def get_device(self, job: str, version: int) -> str:
        """Return "cpu" or "cuda" for a loaded version."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class InferenceResult:
    outputs: Tensors
    """The outputs of the rows that were not rejected, in input order. Empty if all were rejected."""
    rejected_rows: dict[int, InferenceError]
    """By input row index."""


@dataclass(eq=False)
class Model:
    """Safe for concurrent requests in one event loop."""

    job: Job
    metadata: ModelMetadata
    run: Run
    probe: tuple[Tensors, Tensors]
    fallback: "Model | None" = None
    """For a trained time series version: the pretrained model, for the entities with little history."""
    pool: ReplicaPool = field(init=False)
    _consecutive_rejections: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if isinstance(self.run, ReplicaPool):
            self.pool = self.run
            return
        job, version = self.job.name, self.metadata.version
        replica = Replica(f"{job}/{version}", "in process", self.run, Probe(*self.probe, self.job.max_batch))
        self.pool = ReplicaPool(job, version, lambda: [replica], IN_PROCESS_ERROR_TIMEOUT_S)

    @classmethod
    async def load(
        cls, job: Job, version: int, repository: Repository, backend: InferenceBackend, name: str = ""
    ) -> "Model":
        """Load the model `name`, by default that of `job`.

        Raise `CityaheadError` unless at least one replica passes the version's probe.
        """
        name = name or job.name
        metadata = await asyncio.to_thread(repository.read_metadata, name, version)
        probe = await asyncio.to_thread(repository.read_probe, name, version)
        model = cls(job, metadata, await backend.load(repository, name, version), probe)
        if not isinstance(model.run, ReplicaPool):  # A backend that returns a pool has probed it.
            [replica] = model.pool.get_replicas()
            await replica.update_health()
            if replica.error:
                raise CityaheadError(f"{name} version {version} does not run: {replica.error}")
        return model

    async def infer(self, tensors: Tensors) -> Tensors:
        """Return the outputs of any number of rows, or raise the first rejected row's `InferenceError`."""
        with metrics.measure_inference(self.job.name):
            return concatenate_tensors([await self._infer_all(part) for part in self._split_batch(tensors)])

    async def infer_rows(self, tensors: Tensors, *, best_effort: bool = False) -> InferenceResult:
        """Run any number of rows, and bisect failed requests down to the rows that cause the failure.

        Server errors are retried for as long as they last. `ModelUnavailableError` means that the version
        itself is unusable. With `best_effort`, for a shadow, nothing is retried, and that error is also
        raised when no replica is healthy.
        """
        run = self.pool.infer_without_waiting if best_effort else self.pool
        pending = list(self._split_batch(tensors))
        outputs: list[Tensors] = []
        rejected_rows: dict[int, InferenceError] = {}
        row_index = 0
        with metrics.measure_inference(self.job.name):
            while pending:
                part = pending.pop(0)
                try:
                    outputs.append(await run(part))
                    self._consecutive_rejections = 0
                except InferenceError as error:
                    if count_rows(part) > 1:
                        pending[:0] = _bisect_batch(part)
                        continue
                    self._count_rejection(error)
                    rejected_rows[row_index] = error
                row_index += count_rows(part)
        return InferenceResult(concatenate_tensors(outputs) if outputs else {}, rejected_rows)

    def _split_batch(self, tensors: Tensors) -> Iterable[Tensors]:
        return split_tensors(tensors, MAX_REQUEST_BYTES, self.job.max_batch)

    async def _infer_all(self, tensors: Tensors) -> Tensors:
        try:
            return await self.pool(tensors)
        except InferenceError:
            if count_rows(tensors) == 1:
                raise
        return concatenate_tensors([await self._infer_all(half) for half in _bisect_batch(tensors)])

    def _count_rejection(self, error: InferenceError) -> None:
        if isinstance(error, NotFiniteError):  # The graph ran, so the sample's values are the cause.
            return
        self._consecutive_rejections += 1
        if self._consecutive_rejections > MAX_CONSECUTIVE_REJECTIONS:
            raise ModelUnavailableError(
                f"{self.job.name} version {self.metadata.version} passes its probe but rejected "
                f"{self._consecutive_rejections} consecutive samples: {error}. "
                f"Roll back with `cityahead promote {self.job.name} VERSION`."
            )


def _bisect_batch(tensors: Tensors) -> list[Tensors]:
    middle = count_rows(tensors) // 2
    return [
        {name: tensor[rows] for name, tensor in tensors.items()}
        for rows in (slice(middle), slice(middle, None))
    ]
