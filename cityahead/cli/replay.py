import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from cityahead.cli.options import (
    CityZone,
    Count,
    Explain,
    From,
    Holidays,
    Horizon,
    JobName,
    Lanes,
    OptionalRepo,
    Quantiles,
    Recording,
    Step,
    Version,
    parse_quantiles,
)
from cityahead.cli.reading import AllowInvalid, DayFirst, DecimalMark, Encoding, Repeats, TimeFormat


def replay(
    job_name: JobName,
    recording: Recording,
    out: Annotated[Path, Option(file_okay=False, help="The directory for the output files.")],
    repo: OptionalRepo = None,
    version: Version = None,
    since: From = None,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Events from this time on are not used.")
    ] = None,
    lanes: Lanes = None,
    explain: Explain = None,
    parquet: Annotated[bool, Option("--parquet", help="Write Parquet instead of JSON Lines.")] = False,
    timezone: CityZone = None,
    holidays: Holidays = None,
    step: Step = None,
    count: Count = None,
    horizon: Horizon = None,
    quantiles: Quantiles = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Run a recording through a model, with no broker."""
    from cityahead import api
    from cityahead.cli.display import create_progress_bar, print_summary
    from cityahead.operators.metadata import PRETRAINED_VERSION
    from cityahead.pipeline.settings import load_settings

    with create_progress_bar() as bar:
        task = bar.add_task("Replaying", total=None)
        summary = api.replay(
            job_name,
            recording,
            out,
            repo=repo,
            version=version,
            start=since,
            until=until,
            lanes=lanes,
            explain=explain,
            parquet=parquet,
            on_progress=lambda count: bar.update(task, description=f"Replaying: {count:,} events"),
            timezone=timezone,
            holidays=holidays,
            step=step,
            count=count,
            horizon=horizon,
            quantiles=parse_quantiles(quantiles),
            day_first=day_first,
            time_format=time_format,
            decimal=decimal,
            encoding=encoding or "utf-8",
            repeats=repeats,
            allow_invalid=allow_invalid,
        )
    print_summary(summary)
    is_utc_by_default = (
        summary.version == PRETRAINED_VERSION and not load_settings(timezone=timezone).timezone
    )
    if is_utc_by_default and job_name != "motion":
        print("warning: timezone is not set, so days and weekends are those of UTC", file=sys.stderr)
