from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cityahead.cli.options import JobName, Lanes, Prefix, Repo
from cityahead.cli.reading import (
    AllowInvalid,
    DayFirst,
    DecimalMark,
    Encoding,
    Repeats,
    TimeFormat,
    parse_timezone,
)
from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job

if TYPE_CHECKING:
    from cityahead.operators.metadata import ModelMetadata


def train(
    job_name: JobName,
    recordings: Annotated[list[Path] | None, Argument(exists=True, metavar="RECORDING...")] = None,
    repo: Repo = None,
    prefix: Prefix = None,
    timezone: Annotated[
        str | None, Option(callback=parse_timezone, help="The city's IANA time zone; by default UTC.")
    ] = None,
    holidays: Annotated[
        str | None, Option(metavar="COUNTRY|FILE", help="A country code such as MX, or a file of dates.")
    ] = None,
    validate_from: Annotated[
        str | None, Option(metavar="TIME", help="The start of the validation period.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Ignore events at or after this time.")] = None,
    sites: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The sensors' coordinates.")
    ] = None,
    lanes: Lanes = None,
    init: Annotated[
        Path | None, Option(exists=True, help="A model version's directory, or a checkpoint.")
    ] = None,
    minutes: Annotated[float | None, Option(min=0, help="The time limit of training.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
    simulated: Annotated[bool, Option("--simulated", help="Train on the simulated city.")] = False,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Train the job's next model version."""
    from cityahead import api
    from cityahead.cli.display import (
        create_progress_bar,
        make_printable,
        print_table,
        stderr_console,
        stdout_console,
    )

    with create_progress_bar() as bar:
        task = bar.add_task(f"Training {job_name}", total=1)

        def report_progress(fraction: float, metrics: dict[str, float]) -> None:
            bar.update(task, completed=fraction)
            if metrics:
                line = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
                stderr_console.print(make_printable(f"{fraction:4.0%}  {line}"), soft_wrap=True)

        result = api.train(
            job_name,
            *(recordings or []),
            repo=repo,
            prefix=prefix,
            timezone=timezone,
            holidays=holidays,
            validate_from=validate_from,
            until=until,
            sites=sites,
            lanes=lanes,
            init=init,
            minutes=minutes,
            model_settings=assignments or [],
            simulated=simulated,
            on_progress=report_progress,
            day_first=day_first,
            time_format=time_format,
            decimal=decimal,
            encoding=encoding or "utf-8",
            repeats=repeats,
            allow_invalid=allow_invalid,
        )
    metadata, version = result.metadata, result.version
    if metadata.channels:
        stdout_console.print(make_printable(f"Channels: {', '.join(metadata.channels)}"), soft_wrap=True)
    rows = [(name, value, metadata.baseline.get(name, "")) for name, value in metadata.validation.items()]
    print_table("Validation", ("metric", "model", "baseline"), rows)
    status = (
        "the served one"
        if result.is_served
        else f"a candidate until `cityahead promote {job_name} {version}`"
    )
    duration_s = metadata.training_seconds
    print(f"Wrote {job_name} version {version} to {result.repository} in {duration_s:.0f} s: {status}.")


def promote(
    job_name: JobName,
    version: Annotated[int, Argument(min=1)],
    repo: Repo = None,
    shadow: Annotated[
        bool, Option("--shadow", help="Score it on live traffic without publishing its predictions.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Allow fewer outputs, or another step or time zone (then reset).")
    ] = False,
) -> None:
    """Set the version that the workers serve. Promote an older version to roll back."""
    from cityahead.cli.options import run_async
    from cityahead.pipeline.inference.model import Model
    from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
    from cityahead.pipeline.inference.repository import Repository, ServingConfig
    from cityahead.pipeline.inference.versions import (
        get_state_fingerprint,
        require_same_windows,
        require_state_fingerprint,
    )
    from cityahead.pipeline.settings import load_settings

    job, repository = find_job(job_name), Repository(load_settings(repo=repo).get_repo_uri())
    metadata = run_async(Model.load(job, version, repository, OnnxRuntimeBackend(device="cpu"))).metadata
    served = repository.read_serving(job.name).served
    if shadow and version == served:
        raise CityaheadError(f"version {version} is the served one, so it cannot be its shadow")
    if shadow:
        require_same_windows(metadata, repository.read_metadata(job.name, served))
    elif not force and repository.has_valid_metadata(job.name, served):
        served_metadata = repository.read_metadata(job.name, served)
        require_state_fingerprint(metadata, get_state_fingerprint(served_metadata))
        _require_same_outputs(metadata, served_metadata)
    repository.set_serving(job.name, ServingConfig(served, version) if shadow else ServingConfig(version))
    print(f"{job.name} version {version} is now {'the shadow' if shadow else 'served'}.")


def _require_same_outputs(candidate: "ModelMetadata", served: "ModelMetadata") -> None:
    """Raise `CityaheadError` if `candidate` lacks a target or a step that `served` forecasts."""
    old, new = served.settings, candidate.settings
    removed = [f"channel {name}" for name in old.get("targets", ()) if name not in new["targets"]]
    if new.get("horizon", 0) < old.get("horizon", 0):
        removed.append(f"the steps after {new['horizon']} of {old['horizon']}")
    if removed:
        raise CityaheadError(
            f"{candidate.job} version {candidate.version} removes outputs of the served version "
            f"{served.version}: {', '.join(removed)}. Pass --force if no subscriber needs them."
        )
