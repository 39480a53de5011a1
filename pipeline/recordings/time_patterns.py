"""Parses text with strptime patterns into milliseconds, as float64 with NaN for no match."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import DAY_MS, Array
from cityahead.pipeline.recordings.numbers import to_floats
from cityahead.pipeline.recordings.options import TIME_UNITS_MS
from cityahead.pipeline.validation import to_mask

_YEAR_1000_MS = -30_610_224_000_000
_DIGIT_RUN = re.compile(r"((?:%[YymdHIMSj]){2,})")
_DIRECTIVE_WIDTHS = {"Y": 4, "j": 3}


def to_milliseconds(timestamps: pa.Array) -> Array:
    unit_ms, ticks = TIME_UNITS_MS[timestamps.type.unit], timestamps.view(pa.int64())
    return to_floats(pc.divide(ticks, round(1 / unit_ms))) if unit_ms < 1 else to_floats(ticks) * unit_ms


def parse_patterns(texts: pa.Array, patterns: list[str]) -> Array:
    """Try each strptime pattern on the cells that are still unparsed. One that matches moves to the front."""
    times, indices = np.full(len(texts), np.nan), np.arange(len(texts))
    for pattern in patterns[:]:
        if texts.null_count == len(texts):
            break
        parsed = to_milliseconds(pc.strptime(texts, pattern, "ms", error_is_null=True))
        if (is_match := parsed > _YEAR_1000_MS).any():
            times[indices[is_match]] = parsed[is_match]
            texts, indices = texts.filter(~is_match), indices[~is_match]
            patterns.insert(0, patterns.pop(patterns.index(pattern)))
    return times


def replace_hour_24(
    texts: pa.Array, before: str = "[ T]", after: str = r"(?::\d\d){0,2}"
) -> tuple[pa.Array, Array]:
    """Return `texts` with hour 0 for hour 24, and the milliseconds to add.

    `before` and `after` are regular expressions for the text around the hour, up to the end of the cell.
    """
    expression = f"({before})24({after})$"
    is_hour_24 = to_mask(pc.match_substring_regex(texts, expression))
    if is_hour_24.any():
        texts = pc.replace_substring_regex(texts, expression, r"\100\2")
    return texts, is_hour_24 * float(DAY_MS)


def parse_declared_pattern(texts: pa.Array, pattern: str) -> Array:
    """Parse `texts` with the user's `pattern`. Hour 24 and lost leading zeros are accepted."""
    texts, added_ms = _pad_digit_runs(texts, pattern), np.zeros(len(texts))
    if ending := re.search(r"%H((?:[:.]?%[MS])*)$", pattern):
        texts, added_ms = replace_hour_24(texts, "", re.sub("%[MS]", r"\\d\\d", ending[1]))
    return np.asarray(parse_patterns(texts, [pattern]) + added_ms)


def _pad_digit_runs(texts: pa.Array, pattern: str) -> pa.Array:
    """Restore the leading zeros of runs such as %H%M, in which strptime would read 130 as 13:00."""
    parts = _DIGIT_RUN.split(pattern)  # The odd ones are runs.
    if len(parts) == 1:
        return texts
    widths = [sum(_DIRECTIVE_WIDTHS.get(name, 2) for name in run[1::2]) for run in parts[1::2]]
    expressions = [re.sub("%.", ".+?", re.escape(part).replace("\\ ", " +")) for part in parts]
    expressions[1::2] = [rf"\d{{1,{width}}}" for width in widths]
    groups = "".join(f"(?P<part{index}>{expression})" for index, expression in enumerate(expressions))
    cells = pc.extract_regex(texts, f"^{groups}$").flatten()
    cells[1::2] = [pc.ascii_lpad(run, width, "0") for run, width in zip(cells[1::2], widths, strict=True)]
    return pc.binary_join_element_wise(*cells, "")
