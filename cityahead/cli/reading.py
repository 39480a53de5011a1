"""The flags for the parse options of a file."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from cityahead.pipeline.recordings.options import ParseOptions


def parse_timezone(text: str | None) -> str | None:
    """Return the zone of the flag `--timezone`, which may be an offset."""
    from cityahead.pipeline.recordings.options import resolve_timezone

    return resolve_timezone(text)


LocalZone = Annotated[
    str | None,
    Option(
        "--timezone",
        callback=parse_timezone,
        help="The IANA zone, or the offset, of times that have none.",
    ),
]
DayFirst = Annotated[bool | None, Option("--day-first/--month-first", help="How to read 04/01/2027.")]
TimeFormat = Annotated[
    str | None,
    Option(metavar="PATTERN|s|ms|us|ns|excel", help="The format of times that are not recognized."),
]
DecimalMark = Annotated[str | None, Option("--decimal", metavar=".|,", help="How to read 1.234 and 1,234.")]
Encoding = Annotated[str | None, Option(help="The encoding of CSV and JSON files; by default UTF-8.")]
Repeats = Annotated[
    str | None,
    Option(
        metavar="sum|mean|last", help="How to combine the rows that share a station or sensor and a time."
    ),
]
AllowInvalid = Annotated[
    bool, Option("--allow-invalid", help="Read a file even if over 5% of its rows are invalid.")
]


def dialect(
    timezone: str | None,
    day_first: bool | None,
    time_format: str | None,
    decimal: Any,
    encoding: str | None,
    repeats: Any = None,
    allow_invalid: bool = False,
) -> "ParseOptions":
    """Return the parse options that the flags of these names select."""
    from cityahead.pipeline.recordings.options import ParseOptions

    return ParseOptions(
        timezone=timezone,
        day_first=day_first,
        time_format=time_format,
        decimal=decimal,
        encoding=encoding or "utf-8",
        repeats=repeats,
        allow_invalid=allow_invalid,
    )
