"""The `forecast` command."""

import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cityahead.cli.options import (
    CityZone,
    Count,
    Holidays,
    Horizon,
    OptionalRepo,
    Quantiles,
    Step,
    parse_quantiles,
)
from cityahead.cli.reading import AllowInvalid, DayFirst, DecimalMark, Encoding, Repeats, TimeFormat
from cityahead.errors import CityaheadError


def forecast(
    file: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="The history: CSV, JSON Lines or Parquet.")
    ],
    horizon: Horizon = None,
    timezone: CityZone = None,
    output_path: Annotated[
        Path | None,
        Option("--out", dir_okay=False, help="A .csv or .parquet file; by default standard output."),
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", dir_okay=False, help="A .png, .svg or .pdf chart.")
    ] = None,
    step: Step = None,
    count: Count = None,
    holidays: Holidays = None,
    quantiles: Quantiles = None,
    repo: OptionalRepo = None,
    mapping: Annotated[Path | None, Option(exists=True, dir_okay=False, help="A mapping file.")] = None,
    columns: Annotated[
        list[str] | None, Option("--column", metavar="FIELD=COLUMN", help="Such as station=Stop.")
    ] = None,
    missing: Annotated[list[str] | None, Option(metavar="MARKER", help="A value that means missing.")] = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Forecast a file of station counts or sensor readings, without training."""
    from cityahead.cli.display import make_printable
    from cityahead.forecasting.api import compute_forecast
    from cityahead.forecasting.diagnostics import ForecastWarning
    from cityahead.forecasting.writing import write_csv, write_forecast
    from cityahead.operators.durations import format_duration, format_time
    from cityahead.pipeline.importers.mapping import load_mapping

    _validate_output_path("--out", output_path, (".csv", ".parquet"), file)
    _validate_output_path("--plot", plot_path, (".png", ".svg", ".pdf"), file)
    if plot_path and not find_spec("matplotlib"):
        raise CityaheadError("--plot needs matplotlib: pip install 'cityahead[plot]'")
    loaded_mapping = load_mapping(
        mapping,
        [f"columns.{column}" for column in columns or ()],
        timezone=timezone,
        missing=missing,
        day_first=day_first,
        time_format=time_format,
        decimal=decimal,
        encoding=encoding,
        repeats=repeats,
        allow_invalid=allow_invalid or None,
    )
    with warnings.catch_warnings(action="always", category=ForecastWarning):
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {make_printable(message)}", file=sys.stderr
        )
        result = compute_forecast(
            file, loaded_mapping, horizon, step, holidays, parse_quantiles(quantiles) or (), repo, count
        )
    if output_path:
        write_forecast(result.build_table(), output_path)
        first_time = format_time(result.target_ms[0], result.grid.timezone)
        print(
            f"Wrote {len(result.history.entities):,} series to {output_path}: "
            f"{len(result.target_ms):,} steps of {format_duration(result.grid.step_ms)} from {first_time}"
        )
    else:
        write_csv(result.build_table(), sys.stdout.buffer)
    if plot_path:
        from cityahead.forecasting.plotting import plot_forecast

        plot_forecast(result, plot_path)


def _validate_output_path(flag: str, path: Path | None, suffixes: tuple[str, ...], input_path: Path) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise CityaheadError(f"{flag} must end in one of {', '.join(suffixes)}; got {path}")
    if path and path.exists() and path.samefile(input_path):
        raise CityaheadError(f"{flag} {path} would overwrite the input file")
