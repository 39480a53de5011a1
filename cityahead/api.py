"""`replay` and `train`, as Python programs and the command line call them.

Settings that have no parameter here come from `cityahead.toml` and `CITYAHEAD_*` variables.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from cityahead.errors import CityaheadError
from cityahead.operators.city import TIMEZONE
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.metadata import ModelMetadata, parse_metadata
from cityahead.operators.registry import find_job
from cityahead.pipeline.app import start_app
from cityahead.pipeline.arrivals import convert_model
from cityahead.pipeline.batch import report_event_counts
from cityahead.pipeline.event_loop import run_coroutine
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.model_settings import build_initial_metadata, require_utc_recording
from cityahead.pipeline.options import parse_time
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.read import LANES, SITES, read_columns, read_events
from cityahead.pipeline.replay import (
    FileSource,
    Summary,
    open_file_sink,
    require_forecasts,
    run_replay,
)
from cityahead.pipeline.replay_source import ReplaySource, open_source, write_source
from cityahead.pipeline.settings import load_settings
from cityahead.pipeline.unmatched_names import UnmatchedNames

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class TrainingResult:
    version: int
    repository: str
    is_served: bool
    """True for a job's first version. A later one waits for `cityahead promote`."""
    metadata: ModelMetadata
    """Has the channels, and the `validation` and `baseline` metrics."""


def replay(
    job: str,
    recording: AnyPath,
    output_directory: AnyPath,
    *,
    repo: AnyPath | None = None,
    version: int | None = None,
    start: datetime | str | None = None,
    until: datetime | str | None = None,
    lanes: AnyPath | None = None,
    explain: float | str | None = None,
    parquet: bool = False,
    timezone: str | None = None,
    holidays: AnyPath | None = None,
    step: str | None = None,
    count: str | None = None,
    horizon: str | int | None = None,
    quantiles: Sequence[float] | None = None,
    on_progress: Callable[[int], None] = lambda event_count: None,
    **parse_options: Any,
) -> Summary:
    """Run a recording through a model version, with no broker, and write the outputs to files.

    Args:
        job: `destination`, `flow`, `sensor` or `motion`, or `arrivals` for the expected exits of swipes.
        recording: A Parquet, CSV or JSON Lines file.
        output_directory: Gets one file per output, and `summary.json`.
        repo: The model repository, as a directory or a URI. Without one, the pretrained model runs.
        version: The version in `repo`; by default the newest.
        start: Earlier events only fill the windows. It must have a UTC offset.
        until: Events from this time on are not used.
        lanes: A file of lane centre lines, for `motion`.
        explain: `"all"`, `"none"`, or the fraction of predictions to explain.
        parquet: Write Parquet instead of JSON Lines.
        timezone: The IANA zone of times that have no offset, and of the pretrained model's calendar.
        holidays: For the pretrained model: a code such as `PT` or `US-NY`, or a file of dates.
        step: For `flow` and `sensor`: a duration such as `"15min"`. By default it is inferred.
        count: For `flow`: `recording` holds swipes, which are counted per this step, such as `"15min"`.
        horizon: For `flow` and `sensor`: a duration such as `"24h"`, or a number of steps.
        quantiles: For `flow` and `sensor`: the levels of each forecast's `quantiles`.
        on_progress: Called with the number of events read so far.
        **parse_options: `day_first`, `time_format`, `decimal`, `encoding`, `repeats` and `allow_invalid`
            of the file.

    Returns:
        The counts of messages and dead letters, and the combined scores.
    """
    spec = find_job("destination" if job == "arrivals" else job)
    if count and (job != "flow" or step):
        raise CityaheadError("--count takes the job flow, and replaces --step")
    settings = load_settings(
        repo=repo and str(repo),
        explain=explain,
        timezone=timezone,
        holidays=holidays and str(holidays),
        step=count or step,
        horizon=horizon,
        quantiles=quantiles,
    )
    sampler = settings.create_sampler(spec)
    source = ReplaySource(
        recording=str(recording),
        lanes=str(lanes) if lanes else None,
        version=version,
        count=count,
        start_ms=parse_time(start, "--from"),
        end_ms=parse_time(until, "--until"),
        parse_options=ParseOptions(timezone=settings.timezone, **parse_options),
    )

    async def run_task() -> Summary:
        model, batches, options = await open_source(spec, source, settings)
        if job == "arrivals":
            model = convert_model(model, settings)
        batches = UnmatchedNames(spec, options, settings.watch).check_recording(batches)
        async with start_app() as app:
            with open_file_sink(Path(output_directory), model, parquet) as sink:
                await run_replay(
                    app, model, FileSource(report_event_counts(batches, on_progress)), sink, options, sampler
                )
                if start is None:
                    require_forecasts(model, sink.summary)
        write_source(Path(output_directory), source, model, settings)
        return sink.summary

    return run_coroutine(run_task())


def train(
    job: str,
    *recordings: AnyPath,
    repo: AnyPath | None = None,
    prefix: str | None = None,
    timezone: str | None = None,
    holidays: AnyPath | None = None,
    validate_from: datetime | str | None = None,
    until: datetime | str | None = None,
    sites: AnyPath | None = None,
    lanes: AnyPath | None = None,
    init: AnyPath | None = None,
    minutes: float | None = None,
    model_settings: Mapping[str, object] | Sequence[str] = (),
    simulated: bool = False,
    on_progress: Callable[[float, dict[str, float]], None] = lambda fraction, metrics: None,
    **parse_options: Any,
) -> TrainingResult:
    """Train the job's next model version, and add it to the repository. Needs the extra `train`.

    Args:
        job: `destination`, `flow`, `sensor` or `motion`.
        *recordings: Parquet, CSV or JSON Lines files.
        repo: The model repository, as a directory or a URI.
        prefix: The city's topic prefix, which names a new model's directory.
        timezone: The IANA zone of the model's calendar, and of times that have no offset.
        holidays: A code such as `MX` or `US-NY`, or a file of dates.
        validate_from: Later events select the checkpoint.
        until: Events from this time on are not used.
        sites: A file of sensor coordinates.
        lanes: A file of lane centre lines.
        init: The directory of a version, or a checkpoint, to start from.
        minutes: The maximum time to spend fitting.
        model_settings: The job's own settings, as a mapping or as `KEY=VALUE` strings.
        simulated: Train on the simulated city instead of on recordings.
        on_progress: Called with the fraction done, and with the metrics of a validation that just ended.
        **parse_options: `day_first`, `time_format`, `decimal`, `encoding`, `repeats` and `allow_invalid`
            of the files.
    """
    spec = find_job(job)
    settings = load_settings(
        repo=repo and str(repo), prefix=prefix, timezone=timezone, holidays=holidays and str(holidays)
    )
    repository, init_path = Repository(settings.get_repo_uri()), Path(init) if init else None
    require_training_extra()
    base = (
        parse_metadata((init_path / "card.json").read_bytes()) if init_path and init_path.is_dir() else None
    )
    if base and base.job != job:
        raise CityaheadError(f"--init holds a {base.job} model")
    metadata = build_initial_metadata(
        spec, TIMEZONE if simulated else settings.timezone, settings.holidays, model_settings, base
    )
    validation_start_ms, end_ms = parse_time(validate_from, "--validate-from"), parse_time(until, "--until")
    dialect = ParseOptions(timezone=settings.timezone, **parse_options)
    # The motion model has no calendar.
    is_utc_by_default = not settings.timezone and metadata.timezone == "UTC" and job != "motion"
    on_offsets = require_utc_recording if is_utc_by_default else lambda *_: None
    paths = [Path(path) for path in recordings]
    events = read_events(paths, spec, spec.schema, dialect, on_offsets) if paths else None
    site_columns = read_columns(Path(sites), SITES, dialect) if sites else None
    lane_columns = read_columns(Path(lanes), LANES, dialect) if lanes else None
    if simulated:
        city = spec.simulate("training")
        events, site_columns, lane_columns = city.events, city.sites, city.lanes
    if events is not None:
        events = events if end_ms is None else events.take(events.available_time < end_ms)
        if not len(events):
            raise CityaheadError("the recording has no valid events" + (" before --until" if until else ""))
        metadata.trained_from, metadata.trained_until = format_rfc3339(events.available_time[[0, -1]])
    elif not (init and minutes == 0):
        raise CityaheadError("name a recording to train on")
    repository.check_writable(job, settings.prefix)

    from cityahead.training import train as trainer
    from cityahead.training.task import TrainingConfig

    request = TrainingConfig(
        events, metadata, validation_start_ms, site_columns, lane_columns, init_path, base, simulated
    )
    with tempfile.TemporaryDirectory() as directory:
        metadata, config = trainer.train(spec, request, minutes, Path(directory), on_progress)
        version = repository.add(metadata, config, Path(directory), settings.prefix)
    return TrainingResult(version, repository.name, repository.read_serving(job).served == version, metadata)


def require_training_extra() -> None:
    if not find_spec("torch") or not find_spec("onnxscript"):
        raise CityaheadError("this needs the training extra: in a checkout, run pip install '.[train]'")
