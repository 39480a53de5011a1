"""Keeps a job's served and shadow versions in sync with the model repository."""

import asyncio
from typing import NamedTuple

import structlog

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job
from cityahead.operators.metadata import PRETRAINED_VERSION, ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.pipeline import metrics
from cityahead.pipeline.inference.loading import get_device, load_trained_model
from cityahead.pipeline.inference.model import InferenceBackend, Model
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.settings import Settings, load_settings

log = structlog.get_logger(__name__)
POLL_INTERVAL_S = 2
FINGERPRINT_KEY = "timing"
"""In the store `unit`."""


class Models(NamedTuple):
    served: Model
    shadow: Model | None


def get_state_fingerprint(metadata: ModelMetadata) -> str:
    """Return what the state depends on. Every version that serves one state must agree on it."""
    return f"step {metadata.step_ms} ms, time zone {metadata.timezone}"


def get_stored_step(state: StateManager) -> int | None:
    """Return the step, in milliseconds, of the fingerprint in `state`, or None for a new state."""
    fingerprint = state.get_restored_entry("unit", FINGERPRINT_KEY)
    return int(fingerprint.split()[1]) if fingerprint else None


def require_state_fingerprint(metadata: ModelMetadata, expected: str) -> None:
    """Raise `CityaheadError` unless the state fingerprint of `metadata` is `expected`."""
    if (actual := get_state_fingerprint(metadata)) != expected:
        fix = (
            "pass --repo, set step and timezone to those, or stop the job"
            if metadata.version == PRETRAINED_VERSION
            else "stop the job, promote with --force,"
        )
        raise CityaheadError(
            f"{metadata.job} version {metadata.version} has {actual}, but the job's state has {expected}: "
            f"{fix} and run `cityahead reset {metadata.job}`"
        )


def require_same_windows(shadow: ModelMetadata, served: ModelMetadata) -> None:
    """Raise `CityaheadError` unless `shadow` can predict from the samples that are built for `served`."""

    def get_window_spec(metadata: ModelMetadata) -> object:
        return (
            get_state_fingerprint(metadata),
            metadata.channels,
            [metadata.settings.get(name) for name in ("window", "horizon", "targets")],
        )

    if get_window_spec(shadow) != get_window_spec(served):
        raise CityaheadError(
            f"version {shadow.version} cannot shadow version {served.version}: "
            "they need the same step, time zone, channels, targets, window and horizon"
        )


class ModelVersionWatcher:
    """Switches to a promoted version once its reference outputs are verified.

    Until then `models` is unchanged.
    """

    def __init__(
        self, job: Job, repository: Repository, backend: InferenceBackend, settings: Settings | None = None
    ) -> None:
        self._job, self._repository, self._backend = job, repository, backend
        self._settings = settings or load_settings()
        self.models: Models

    async def start(self) -> None:
        """Load the served version. The shadow version is loaded by the first poll."""
        serving = await asyncio.to_thread(self._repository.read_serving, self._job.name)
        served = await load_trained_model(
            self._job, serving.served, self._repository, self._backend, self._settings
        )
        self._set_models(Models(served, None))
        await self._update_device_metrics()

    async def poll_versions(self) -> None:
        """Poll the repository and apply promotions, until cancelled. A repeated error is logged once."""
        last_error_message = None
        while True:
            try:
                await self._update_models()
                last_error_message = None
            except (CityaheadError, OSError) as error:
                if str(error) != last_error_message:
                    log.error("keeping the current version", job=self._job.name, cause=str(error))
                last_error_message = str(error)
            await self._update_device_metrics()
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _load_model(self, version: int) -> Model:
        for model in self.models:
            if model and model.metadata.version == version:
                return model
        return await load_trained_model(self._job, version, self._repository, self._backend, self._settings)

    async def _update_models(self) -> None:
        serving = await asyncio.to_thread(self._repository.read_serving, self._job.name)
        metrics.VERSION.labels(self._job.name, "promoted").set(serving.served)
        served = await self._load_model(serving.served)
        if served is not self.models.served:
            require_state_fingerprint(served.metadata, get_state_fingerprint(self.models.served.metadata))
            self.models.served.pool.is_superseded = True
            self._set_models(Models(served, None))
        await self._drop_deleted_shadow()
        shadow = await self._load_model(serving.shadow) if serving.shadow else None
        if shadow is not self.models.shadow:
            if shadow:
                require_same_windows(shadow.metadata, served.metadata)
            self._set_models(Models(served, shadow))

    async def _drop_deleted_shadow(self) -> None:
        served, shadow = self.models
        if shadow is None:
            return
        if not await asyncio.to_thread(self._repository.has_version, self._job.name, shadow.metadata.version):
            self._set_models(Models(served, None))

    async def _update_device_metrics(self) -> None:
        for role, model in self.models._asdict().items():
            actual = await get_device(model, self._backend) if model else None
            for device in ("cpu", "cuda"):
                metrics.DEVICE.labels(self._job.name, role, device).set(device == actual)

    def _set_models(self, models: Models) -> None:
        self.models = models
        versions = {role: model.metadata.version if model else 0 for role, model in models._asdict().items()}
        for role, version in versions.items():
            metrics.VERSION.labels(self._job.name, role).set(version)
        log.info("serving", job=self._job.name, **versions)
