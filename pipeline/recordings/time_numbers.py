"""Converts numbers to times. Without a declared unit they must look like epoch milliseconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import DAY_MS, SECOND_MS, Array
from cityahead.pipeline.recordings.options import TIME_UNITS_MS, ParseOptions
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.validation import is_time_out_of_range

MIN_EPOCH_MS = 1e11
"""March 1973. A smaller number is far more often seconds, frames or a date's digits."""
_COMPACT_PATTERNS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d|$)"
_EXCEL_EPOCH_MS = -25_569 * DAY_MS


def convert_numbers(values: Array, options: ParseOptions) -> Array:
    """Return `values` in milliseconds. With `time_format` excel, they are wall times."""
    if options.time_format == "excel":
        return np.asarray(np.round(values * 86_400) * SECOND_MS + _EXCEL_EPOCH_MS)
    if options.frame_rate:
        return np.asarray(np.round(values.clip(-1e30, 1e30) * SECOND_MS / options.frame_rate))
    return np.asarray(np.floor(values.clip(-1e30, 1e30) * TIME_UNITS_MS[options.time_format or "ms"] + 1e-3))


def require_epoch_ms(rows: Rows, values: Array, name: str, is_file: bool) -> None:
    """Reject the `values` that need a declared unit. A topic's records may have any time from 1970 on."""
    present = values[values >= 0]
    is_suspect = is_time_out_of_range(values) & (values > 0)
    if not len(present):
        return
    advice = "s, us, ns or a pattern like %Y%m%d%H%M%S"
    if is_file:
        is_suspect |= (values >= 0) & (values < MIN_EPOCH_MS)
        digits = pa.array(present[[0, len(present) // 2, -1]].clip(0, 1e15).astype(np.int64)).cast(
            pa.string()
        )
        pattern = _COMPACT_PATTERNS.get(len(str(digits[0])))
        if pattern and not pc.match_substring_regex(digits, _COMPACT_DATE).false_count:
            is_suspect, advice = values > 0, f"{pattern}, or ms"
        elif present.min() > 30_000 and present.max() < 60_000:
            advice = "excel for a spreadsheet's days, s or ms"
        elif np.median(present) < 1e9:
            advice = "s or ms, or set `frame_rate` in a mapping if it counts frames"
    rows.reject_ambiguous(
        is_suspect, f"`{name}` does not look like epoch milliseconds: pass --time-format {advice}"
    )
