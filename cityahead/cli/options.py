"""Arguments and flags that several commands share."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from cityahead.cli.reading import parse_timezone
from cityahead.errors import CityaheadError
from cityahead.operators.registry import JOB_NAMES

Result = TypeVar("Result")

JobName = Annotated[str, Argument(metavar="JOB", help=" | ".join(JOB_NAMES))]
Recording = Annotated[Path, Argument(exists=True, help="Parquet, CSV, JSON Lines, or a sink's archive.")]
Repo = Annotated[str | None, Option(help="The model repository: a directory or a URI.")]
Brokers = Annotated[str | None, Option(help="Kafka's bootstrap servers, as comma-separated HOST:PORT.")]
TritonAddress = Annotated[
    str | None, Option(help="Triton's gRPC HOST:PORT. Without it, models run in process.")
]
Prefix = Annotated[str | None, Option(help="The prefix of the topic names.")]
From = Annotated[str | None, Option("--from", metavar="TIME", help="Earlier events only fill the windows.")]
Lanes = Annotated[Path | None, Option(exists=True, dir_okay=False, help="Lane centre lines, for motion.")]
Explain = Annotated[
    str | None, Option(metavar="all|none|FRACTION", help="Which predictions get explanations.")
]
Count = Annotated[
    str | None, Option(metavar="STEP", help="Count swipes into station flows, such as per 15min.")
]
Version = Annotated[int | None, Option(help="The model version; by default the newest.")]
CityZone = Annotated[
    str | None,
    Option("--timezone", callback=parse_timezone, help="The city's IANA zone, such as Europe/Lisbon."),
]
Holidays = Annotated[str | None, Option(help="A code such as PT or US-NY, or a file of dates.")]
Step = Annotated[str | None, Option(help="Aggregate events to this step, such as 1h; by default inferred.")]
Horizon = Annotated[str | None, Option(help="A duration such as 24h or 7d, or a number of steps.")]
Quantiles = Annotated[str | None, Option(metavar="LEVEL,...", help="Further quantiles, such as 0.05,0.95.")]
OptionalRepo = Annotated[
    str | None, Option(help="The model repository: a directory or a URI. Without it, the pretrained models.")
]


def parse_quantiles(text: str | None) -> list[float] | None:
    """Return the levels of the flag `--quantiles`, or None if it is absent."""
    try:
        return [float(level) for level in text.split(",")] if text else None
    except ValueError:
        raise CityaheadError(
            f"--quantiles must be levels separated by commas, such as 0.05,0.95; got {text!r}"
        ) from None


def run_async(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` on a new event loop. The import is deferred to keep `--help` fast."""
    from cityahead.pipeline.event_loop import run_coroutine

    return run_coroutine(coroutine)
