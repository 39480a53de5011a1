"""Runs each model over the folds of a recording, through the code that serves it."""

import tempfile
from collections.abc import Callable
from datetime import datetime
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cityahead.api import AnyPath, train
from cityahead.backtesting.actuals import Actuals, read_actuals
from cityahead.backtesting.errors import ErrorSink
from cityahead.backtesting.report import render_report
from cityahead.backtesting.summary import BacktestSummary, build_summary
from cityahead.errors import CityaheadError
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.calendar import Calendar
from cityahead.operators.durations import format_duration
from cityahead.operators.interfaces import Job
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.metadata import PRETRAINED_VERSION, ModelMetadata
from cityahead.operators.registry import find_job
from cityahead.pipeline.app import start_app
from cityahead.pipeline.event_loop import run_coroutine
from cityahead.pipeline.inference.loading import is_time_series_job, load_local_model
from cityahead.pipeline.options import parse_time
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.replay import FileSource, run_replay
from cityahead.pipeline.replay_source import ReplaySource, open_source
from cityahead.pipeline.settings import Settings, load_settings

TEST_FRACTION = 0.2


def backtest(
    job: str,
    recording: AnyPath,
    output_directory: AnyPath,
    *,
    folds: int = 3,
    repo: AnyPath | None = None,
    start: datetime | str | None = None,
    minutes: float = 2,
    timezone: str | None = None,
    holidays: AnyPath | None = None,
    step: str | None = None,
    horizon: str | int | None = None,
    on_progress: Callable[[str], None] = lambda description: None,
    **parse_options: Any,
) -> BacktestSummary:
    """Compare the pretrained model, trained models and two baselines on the end of a recording.

    Args:
        job: `flow` or `sensor`.
        recording: A Parquet, CSV or JSON Lines file.
        output_directory: Gets `summary.json` and `report.html`.
        folds: The number of equal parts of the test period. A model is trained on the events before each.
        repo: A model repository, whose newest version is compared too.
        start: The start of the test period, with a UTC offset. By default it is the last 20% of the steps.
        minutes: The maximum time to fit each fold's model. With 0, or without torch, none is trained.
        timezone: The city's IANA zone, in which times without an offset are also read.
        holidays: A code such as `PT` or `US-NY`, or a file of dates.
        step: A duration such as `"15min"`. By default it is inferred.
        horizon: A duration or a number of steps. By default 12 steps, or those of the version in `repo`.
        on_progress: Called with a description of each run as it starts.
        **parse_options: As for `replay`.
    """
    spec = find_job(job)
    if not is_time_series_job(spec):
        raise CityaheadError(f"backtest takes flow or sensor: for {job}, use train --until and replay --from")
    if folds < 1:
        raise CityaheadError(f"folds must be at least 1; got {folds}")
    settings = load_settings(
        timezone=timezone, holidays=holidays and str(holidays), step=step, horizon=horizon
    )
    settings.repo = str(repo) if repo else None
    version = _adopt_version(spec, settings) if repo else None
    dialect = ParseOptions(timezone=settings.timezone, **parse_options)
    source = ReplaySource(recording=str(recording), version=PRETRAINED_VERSION, parse_options=dialect)
    model, batches, _ = run_coroutine(open_source(spec, source, settings))
    metadata, actuals = model.metadata, read_actuals(model, batches)
    settings.step, settings.horizon = format_duration(metadata.step_ms), metadata.settings["horizon"]
    bounds_ms = _split_folds(actuals, parse_time(start, "--from"), folds)
    bounds = format_rfc3339(bounds_ms)
    if version and version.trained_until and parse_epoch_ms(version.trained_until) >= bounds_ms[0]:
        raise CityaheadError(
            f"{job} version {version.version} was trained until {version.trained_until}, and the test period "
            f"starts at {bounds[0]}: pass a later --from"
        )
    sink = ErrorSink(actuals, Calendar(metadata), metadata.settings["horizon"])

    def score_model(name: str, version: int, start_ms: int, end_ms: int) -> None:
        on_progress(f"Replaying {name}")
        sink.predictor = name
        run_source = msgspec.structs.replace(source, version=version, start_ms=start_ms, end_ms=end_ms)
        run_coroutine(_replay_source(spec, run_source, settings, sink))

    score_model("pretrained", PRETRAINED_VERSION, bounds_ms[0], bounds_ms[-1])
    if version:
        score_model(f"version {version.version}", version.version, bounds_ms[0], bounds_ms[-1])
    if minutes > 0 and find_spec("torch"):
        with tempfile.TemporaryDirectory() as settings.repo:
            for fold, (start_ms, end_ms) in enumerate(pairwise(bounds_ms)):
                on_progress(f"Training for fold {fold + 1} of {folds}")
                result = train(
                    job,
                    recording,
                    repo=settings.repo,
                    timezone=settings.timezone,
                    holidays=settings.holidays,
                    until=bounds[fold],
                    minutes=minutes,
                    model_settings={"step": metadata.step_ms // 1000, "horizon": settings.horizon},
                    **parse_options,
                )
                score_model("trained", result.version, start_ms, end_ms)
    summary, directory = build_summary(job, sink, bounds), Path(output_directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "report.html").write_text(render_report(summary, sink, metadata.timezone), "utf-8")
    (directory / "summary.json").write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    return summary


def _adopt_version(job: Job, settings: Settings) -> ModelMetadata:
    """Return the newest version of `repo`, and give `settings` its step, time zone and default horizon."""
    version = run_coroutine(load_local_model(job, None, settings)).metadata
    if settings.timezone not in (None, version.timezone):
        raise CityaheadError(
            f"timezone={settings.timezone}, but {job.name} version {version.version} has {version.timezone}"
        )
    settings.timezone, settings.step = version.timezone, format_duration(version.step_ms)
    settings.horizon = settings.horizon or version.settings["horizon"]
    return version


def _split_folds(actuals: Actuals, start_ms: int | None, fold_count: int) -> list[int]:
    """Return the start of each fold and the end of the last, in epoch milliseconds."""
    if start_ms is None:
        steps = actuals.steps[int(len(actuals.steps) * (1 - TEST_FRACTION)) :]
    else:
        steps = actuals.steps[actuals.timeline.get_start_times(actuals.steps) >= start_ms]
    if len(steps) <= fold_count:
        raise CityaheadError(
            f"the test period has {len(steps)} steps, which is too few for folds={fold_count}"
        )
    first_steps = [fold[0] for fold in np.array_split(steps, fold_count)]
    bounds_ms: list[int] = actuals.timeline.get_start_times(np.array([*first_steps, steps[-1] + 1])).tolist()
    return bounds_ms


async def _replay_source(job: Job, source: ReplaySource, settings: Settings, sink: ErrorSink) -> None:
    model, batches, options = await open_source(job, source, settings)
    async with start_app() as app:
        await run_replay(app, model, FileSource(batches), sink, options, ExplanationSampler(0))
