"""What a replay ran on. Its `source.json` lets the dashboard find the lanes, and explain any prediction."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job, Options
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.counts import count_recording
from cityahead.pipeline.inference.loading import apply_step, load_local_model, needs_step
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.options import build_options
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.read import read_batches
from cityahead.pipeline.replay import drop_later_events
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.step_sampler import infer_recording_step

SOURCE_FILE = "source.json"
STORED_SETTINGS = {"repo", "timezone", "holidays", "step", "horizon", "motion_every"}


class ReplaySource(msgspec.Struct, kw_only=True):
    recording: str | None
    """None for the demo's simulation."""
    lanes: str | None = None
    version: int | None = None
    count: str | None = None
    """The step at which the swipes of `recording` are counted into flows."""
    start_ms: int | None = None
    end_ms: int | None = None
    parse_options: ParseOptions = ParseOptions()
    settings: dict[str, Any] = {}
    """The values of `STORED_SETTINGS`."""


def _resolve_path(text: str | None) -> str | None:
    return str(Path(text).resolve()) if text and Path(text).exists() else text


def write_source(directory: Path, source: ReplaySource, model: Model, settings: Settings) -> None:
    """Store `source` with absolute paths, the version of `model` and `settings`."""
    values = settings.model_dump(include=STORED_SETTINGS)
    values |= {name: _resolve_path(values[name]) for name in ("repo", "holidays")}
    if "@" in (settings.repo or "") and "://" in (settings.repo or ""):
        del values["repo"]  # It may hold a password, so it is taken from the settings when it is needed.
    source = msgspec.structs.replace(
        source,
        recording=_resolve_path(source.recording),
        lanes=_resolve_path(source.lanes),
        version=model.metadata.version,
        settings=values,
    )
    (directory / SOURCE_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(source)) + b"\n")


def read_source(directory: Path) -> ReplaySource:
    path = directory / SOURCE_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=ReplaySource)
    except FileNotFoundError:
        raise CityaheadError(f"it has no {SOURCE_FILE}: run the replay again") from None
    except msgspec.DecodeError as error:
        raise CityaheadError(f"{path} is damaged: {error}") from None


async def open_source(
    job: Job, source: ReplaySource, settings: Settings
) -> tuple[Model, Iterable[InputBatch], Options]:
    """Return the model, the batches and the options of a replay of `source`."""
    options = build_options(settings, None, Path(source.lanes) if source.lanes else None)
    options = replace(options, prediction_start_ms=source.start_ms or 0)
    model = await load_local_model(job, source.version, settings)
    if source.recording is None:
        return model, split_into_batches(job.simulate("demo").events, "simulation"), options
    schema = job.schema.with_channels(model.metadata.channels) if model.metadata.channels else job.schema
    if source.count:
        batches = count_recording(Path(source.recording), source.parse_options, source.count, model.metadata)
    else:
        batches = read_batches(Path(source.recording), job, schema, source.parse_options)
    if source.end_ms is not None:
        batches = drop_later_events(batches, source.end_ms)
    if needs_step(model):
        step_ms, batches = infer_recording_step(job, batches, model.metadata.timezone)
        model = apply_step(model, step_ms, settings)
    return model, batches, options
