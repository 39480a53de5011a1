"""The `backtest` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cityahead.cli.options import CityZone, Holidays, Horizon, Recording, Step
from cityahead.cli.reading import AllowInvalid, DayFirst, DecimalMark, Encoding, Repeats, TimeFormat


def backtest(
    job_name: Annotated[str, Argument(metavar="JOB", help="flow | sensor")],
    recording: Recording,
    out: Annotated[Path, Option(file_okay=False, help="The directory for report.html and summary.json.")],
    folds: Annotated[int, Option(help="How many parts the test period has. Each gets a new model.")] = 3,
    repo: Annotated[str | None, Option(help="A repository whose newest version is compared too.")] = None,
    since: Annotated[
        str | None, Option("--from", metavar="TIME", help="The test period's start; by default the last 20%.")
    ] = None,
    minutes: Annotated[float, Option(min=0, help="The time to fit each fold's model; 0 trains none.")] = 2,
    timezone: CityZone = None,
    holidays: Holidays = None,
    step: Step = None,
    horizon: Horizon = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Compare the pretrained model, trained models and baselines on a recording, and write a report."""
    from cityahead.backtesting import api
    from cityahead.cli.display import create_progress_bar, print_alert_scores

    with create_progress_bar() as bar:
        task = bar.add_task("Reading", total=None)
        summary = api.backtest(
            job_name,
            recording,
            out,
            folds=folds,
            repo=repo,
            start=since,
            minutes=minutes,
            timezone=timezone,
            holidays=holidays,
            step=step,
            horizon=horizon,
            on_progress=lambda description: bar.update(task, description=description),
            day_first=day_first,
            time_format=time_format,
            decimal=decimal,
            encoding=encoding or "utf-8",
            repeats=repeats,
            allow_invalid=allow_invalid,
        )
    for model, totals in summary.alert_scores.items():
        print_alert_scores(f"Alerts, {model}", totals)
    print(f"{summary.verdict}\nWrote {out / 'report.html'}")
