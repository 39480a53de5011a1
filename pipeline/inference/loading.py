"""Loads the model that a job serves under the settings: a trained version, or the pretrained model."""

from dataclasses import replace

import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.durations import format_duration, parse_horizon, parse_step
from cityahead.operators.interfaces import Job
from cityahead.operators.metadata import PRETRAINED_VERSION, ModelMetadata
from cityahead.operators.timeseries.messages import Forecast
from cityahead.operators.timeseries.pretrained import MIN_STEP_MS, MODEL_NAME
from cityahead.pipeline.inference.model import InferenceBackend, Model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.pipeline.model_settings import build_initial_metadata
from cityahead.pipeline.settings import Settings

BUNDLED_VERSION = 1
CONTEXT_LENGTH = 24
"""An entity gets a forecast while it has a value in this many recent steps."""
DEFAULT_PREDICTION_LENGTH = 12


def is_time_series_job(job: Job) -> bool:
    """Return whether `job` is `flow` or `sensor`."""
    return job.prediction is Forecast


def _get_bundled_model_name(job: Job) -> str:
    """Return the directory of the pretrained model of `job` in the bundled repository."""
    return MODEL_NAME if is_time_series_job(job) else job.name


async def _load_bundled_model(job: Job, backend: InferenceBackend) -> Model:
    return await Model.load(
        job, BUNDLED_VERSION, Repository(BUNDLED_REPOSITORY), backend, _get_bundled_model_name(job)
    )


async def load_trained_model(
    job: Job, version: int, repository: Repository, backend: InferenceBackend, settings: Settings
) -> Model:
    """Raise `CityaheadError` if the version does not run, or cannot honour `step` and `horizon`."""
    model = await Model.load(job, version, repository, backend)
    if is_time_series_job(job):
        _validate_forecast_settings(model.metadata, settings)
        if model.metadata.step_ms >= MIN_STEP_MS:
            # It runs in process, because the Triton that serves `repository` does not have it.
            backend = OnnxRuntimeBackend(settings.threads)
            model.fallback = await _load_bundled_model(job, backend)
            model.fallback.metadata = msgspec.structs.replace(model.metadata, version=PRETRAINED_VERSION)
    return model


def _validate_forecast_settings(metadata: ModelMetadata, settings: Settings) -> None:
    name, step = f"{metadata.job} version {metadata.version}", format_duration(metadata.step_ms)
    if settings.step and parse_step(settings.step) != metadata.step_ms:
        raise CityaheadError(f"step={settings.step}, but {name} was trained at a step of {step}")
    max_length = metadata.settings["horizon"]
    if settings.horizon and (length := parse_horizon(settings.horizon, metadata.step_ms)) > max_length:
        raise CityaheadError(
            f"horizon={settings.horizon} is {length:,} steps of {step}, but {name} predicts {max_length:,}: "
            f"shorten it, or train with --set horizon={length}"
        )


async def load_pretrained_model(job: Job, settings: Settings, backend: InferenceBackend) -> Model:
    """Return the model as `PRETRAINED_VERSION` of `job`, with the calendar of `settings`.

    Without the setting `step`, a time series model has `step_ms` 0 until `apply_step`.
    """
    initial = build_initial_metadata(job, settings.timezone, settings.holidays, (), None)
    model = await _load_bundled_model(job, backend)
    model.metadata = msgspec.structs.replace(
        ModelMetadata(job=job.name) if is_time_series_job(job) else model.metadata,
        version=PRETRAINED_VERSION,
        timezone=initial.timezone,
        weekend=initial.weekend,
        holidays=initial.holidays,
        working_weekends=initial.working_weekends,
    )
    if is_time_series_job(job) and settings.step:
        return apply_step(model, parse_step(settings.step), settings)
    return model


async def load_local_model(job: Job, version: int | None, settings: Settings) -> Model:
    """Load in process `version` of `repo`, by default the newest, or else the pretrained model."""
    backend = OnnxRuntimeBackend(settings.threads, settings.device)
    if version == PRETRAINED_VERSION or (version is None and not settings.repo):
        return await load_pretrained_model(job, settings, backend)
    repository = Repository(settings.get_repo_uri())
    version = repository.list_versions(job.name)[-1] if version is None else version
    return await load_trained_model(job, version, repository, backend, settings)


async def get_device(model: Model, backend: InferenceBackend) -> str:
    """Return "cpu" or "cuda" for a `model` that `backend` has loaded."""
    if model.metadata.version == PRETRAINED_VERSION:
        return await backend.get_device(_get_bundled_model_name(model.job), BUNDLED_VERSION)
    return await backend.get_device(model.job.name, model.metadata.version)


def needs_step(model: Model) -> bool:
    """Return whether `model` is a pretrained time series model whose step must be inferred."""
    return is_time_series_job(model.job) and not model.metadata.step_ms


def apply_step(model: Model, step_ms: int, settings: Settings) -> Model:
    """Return the pretrained time series `model` at `step_ms`. It forecasts every channel."""
    horizon = DEFAULT_PREDICTION_LENGTH if settings.horizon is None else settings.horizon
    window = {"window": CONTEXT_LENGTH, "horizon": parse_horizon(horizon, step_ms), "targets": []}
    return replace(model, metadata=msgspec.structs.replace(model.metadata, step_ms=step_ms, settings=window))
