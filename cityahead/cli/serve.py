from typing import Annotated

from typer import Argument

from cityahead.cli.options import (
    Brokers,
    CityZone,
    Explain,
    From,
    Holidays,
    Horizon,
    Lanes,
    OptionalRepo,
    Prefix,
    Quantiles,
    Step,
    TritonAddress,
    parse_quantiles,
    run_async,
)
from cityahead.operators.registry import DERIVED_NAMES


def run(
    job_names: Annotated[
        list[str] | None,
        Argument(metavar="[JOB]...", help="By default, every job that has a model. Also: counts, arrivals."),
    ] = None,
    brokers: Brokers = None,
    triton: TritonAddress = None,
    repo: OptionalRepo = None,
    prefix: Prefix = None,
    since: From = None,
    lanes: Lanes = None,
    explain: Explain = None,
    timezone: CityZone = None,
    holidays: Holidays = None,
    step: Step = None,
    horizon: Horizon = None,
    quantiles: Quantiles = None,
) -> None:
    """Run a worker: read events from Kafka, and publish predictions to Kafka."""
    from cityahead.pipeline.logs import configure_logs
    from cityahead.pipeline.options import build_options
    from cityahead.pipeline.settings import load_settings
    from cityahead.pipeline.worker import run_jobs, select_jobs

    settings = load_settings(
        brokers=brokers,
        triton=triton,
        repo=repo,
        prefix=prefix,
        explain=explain,
        timezone=timezone,
        holidays=holidays,
        step=step,
        horizon=horizon,
        quantiles=parse_quantiles(quantiles),
    )
    jobs = select_jobs(job_names or [], settings)
    for job in jobs:
        settings.create_sampler(job)
    configure_logs(settings.log_level)
    derived_names = [name for name in DERIVED_NAMES if name in (job_names or ())]
    run_async(run_jobs(jobs, settings, build_options(settings, since, lanes), derived_names))
