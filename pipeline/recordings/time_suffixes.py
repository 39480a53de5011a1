"""Splits off what follows a time of day: a fraction, a UTC offset, a zone's abbreviation, a range's end."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.calendar import get_offset_transitions
from cityahead.operators.events import HOUR_MS, MINUTE_MS, SECOND_MS, Array
from cityahead.pipeline.recordings.numbers import to_floats
from cityahead.pipeline.validation import to_mask

_COMPONENTS = (
    r"(?i)^(?P<base>.*?\d:\d\d(?::\d\d)?)(?:[.,](?P<fraction>\d+))?(?P<meridiem> ?[AP]M)? ?"
    r"(?P<zone>(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)?)$"
)
_UNAMBIGUOUS_OFFSETS_H = {
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "EST": -5,
    "EDT": -4,
    "MST": -7,
    "MDT": -6,
    "PDT": -7,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
}
_CLOCK = r"(\d{1,2}(?::\d\d){0,2}|\d{4})"
_DASH = " ?[-\N{EN DASH}~] ?| to "
RANGE = re.compile(rf"^(.+[ T]){_CLOCK}({_DASH}){_CLOCK}$")
"""The date, the start, the dash and the end."""
MAX_WEST_OFFSET_MINUTES = 12 * 60


class Suffixes(NamedTuple):
    base: pa.Array
    """The text that strptime can parse."""
    fraction_ms: Array
    offset_ms: Array
    """NaN where there is none."""


@cache
def _get_abbreviations(timezone: str | None) -> dict[str, float]:
    """Return UTC offsets in milliseconds. CST, IST or BST have one only if `timezone` uses them."""
    offsets = {name: float(hours * HOUR_MS) for name, hours in _UNAMBIGUOUS_OFFSETS_H.items()}
    transitions, zone_offsets = get_offset_transitions(timezone or "UTC")
    for time_ms, offset_ms in zip([0, *transitions.tolist()], zone_offsets.tolist(), strict=True):
        name = datetime.fromtimestamp(time_ms // SECOND_MS, ZoneInfo(timezone or "UTC")).tzname()
        if name and name.isalpha():
            offsets[name] = offset_ms
    return offsets


def split_abbreviations(texts: pa.Array, timezone: str | None) -> tuple[pa.Array, Array]:
    """Return `texts` without zone abbreviations such as EST, and their offsets, with NaN for none."""
    offsets = _get_abbreviations(timezone)
    expression = rf"(?P<before>\d|[AP]M) ?(?P<name>{'|'.join(offsets)})(?P<after> |$)"
    if not pc.match_substring_regex(texts, expression).true_count:
        return texts, np.full(len(texts), np.nan)
    indices = pc.index_in(pc.struct_field(pc.extract_regex(texts, expression), "name"), pa.array(offsets))
    return pc.replace_substring_regex(texts, expression, r"\1\3"), to_floats(
        pa.array(offsets.values()).take(indices)
    )


def split_suffixes(texts: pa.Array) -> Suffixes:
    """Split off fractions of a second and UTC offsets."""
    if not pc.match_substring_regex(texts, r":\d\d[^:]").true_count:
        return Suffixes(texts, np.zeros(len(texts)), np.full(len(texts), np.nan))
    matches = pc.extract_regex(texts, _COMPONENTS)
    groups = dict(zip(matches.type.names, matches.flatten(), strict=True))

    def parse_group(name: str, prefix: str = "0") -> Array:
        return np.nan_to_num(to_floats(pc.binary_join_element_wise(prefix, groups[name], "")))

    offset_ms = parse_group("hours") * HOUR_MS + parse_group("minutes") * MINUTE_MS
    offset_ms[to_mask(pc.equal(groups["sign"], "-"))] *= -1
    return Suffixes(
        pc.coalesce(pc.binary_join_element_wise(groups["base"], groups["meridiem"], ""), texts),
        np.floor(parse_group("fraction", "0.") * 1000 + 1e-6),
        np.where(to_mask(pc.not_equal(groups["zone"], "")), offset_ms, np.nan),
    )


def _to_minutes(clock: str) -> int:
    hours, minutes = (
        [*clock.split(":"), "0"][:2] if ":" in clock or len(clock) < 3 else (clock[:2], clock[2:])
    )
    return int(hours) * 60 + int(minutes)


def has_time_ranges(cells: Sequence[str | None]) -> bool | None:
    """Return whether `cells` end in ranges such as 07:00-08:00, or None if the ends may be UTC offsets."""
    matches = [match.groups() for cell in cells if (match := RANGE.match(cell or ""))]
    spans = {(_to_minutes(start), _to_minutes(end)) for _, start, _, end in matches}
    starts, ends = {start for start, _ in spans}, {end for _, end in spans}
    is_contiguous = len(spans) > 1 and starts & ends and len({end - start for start, end in spans}) == 1
    if is_contiguous or any(dash not in ("-", " -") or end.count(":") == 2 for _, _, dash, end in matches):
        return True
    if any(end % 30 or end > MAX_WEST_OFFSET_MINUTES for end in ends):
        return True
    # ISO 8601, a dash that is attached to one side, or two precisions, are the forms of an offset.
    if any(
        date.endswith("T") or dash == " -" or start.count(":") != end.count(":")
        for date, start, dash, end in matches
    ):
        return False
    if 0 in ends:  # Midnight, since UTC is written +00:00.
        return True
    if any(end <= start for start, end in spans):
        return False
    return None if len(starts) == 1 else len(starts) == len(ends) > 1
