"""The parse options: what a file does not declare itself."""

import codecs
import re
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from cityahead.errors import CityaheadError

TIME_UNITS_MS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6, "excel": 86_400_000.0}
_FRACTIONAL_ZONES = {
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
}
Repeats = Literal["sum", "mean", "last"]


def resolve_timezone(text: str | None) -> str | None:
    """Return the IANA zone that always has the UTC offset `text`, such as +01:00. Other text is unchanged."""
    if not (match := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?(\d\d))?", text or "")):
        return text
    sign, hours, minutes = match[1], int(match[2]), int(match[3] or 0)
    if minutes:
        return _FRACTIONAL_ZONES.get(f"{sign}{hours:02}:{minutes}", text)
    return f"Etc/GMT{'-' if sign == '+' else '+'}{hours}"  # These zones have the opposite sign.


class ParseOptions(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    timezone: str | None = None
    """The IANA zone, or the fixed offset, of times that have no UTC offset."""
    day_first: bool | None = None
    time_format: str | None = None
    """A strptime pattern, or a key of `TIME_UNITS_MS`."""
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    missing: tuple[str | float, ...] = ()
    """Further missing-value markers."""
    frame_rate: float | None = None
    """Frames per second, if times are frame numbers."""
    header: tuple[str, ...] = ()
    """The column names of a table that has no header."""
    records: str | None = None
    """The dotted path of the array of rows in a JSON document."""
    repeats: Repeats | None = None
    """How to combine the rows that share an entity and time."""
    allow_invalid: bool = False
    """Whether to read a file of which many rows are invalid."""

    @property
    def header_row_count(self) -> int:
        return 1

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "timezone", resolve_timezone(self.timezone))
        try:
            ZoneInfo(self.timezone or "UTC")
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise CityaheadError(
                f"there is no time zone {self.timezone!r}: name one like Asia/Shanghai or +01:00"
            ) from None
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise CityaheadError(f"there is no encoding {self.encoding!r}: name one like cp1252") from None
        if self.time_format and self.time_format not in TIME_UNITS_MS and "%" not in self.time_format:
            raise CityaheadError(
                f"--time-format takes a strptime pattern, or one of {', '.join(TIME_UNITS_MS)}"
            )
        if self.decimal not in (None, ".", ","):
            raise CityaheadError("--decimal takes . or ,")
        if self.repeats not in (None, *get_args(Repeats)):
            raise CityaheadError(f"--repeats takes sum, mean or last, not {self.repeats!r}")
        if self.frame_rate is not None and (not 0 < self.frame_rate <= 1000 or self.time_format):
            raise CityaheadError("frame_rate takes up to 1,000 frames per second, and replaces time_format")


DEFAULT_PARSE_OPTIONS = ParseOptions()
