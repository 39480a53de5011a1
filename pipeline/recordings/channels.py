"""Selects the columns of a table that hold measurements, when no mapping names them."""

import re
from collections.abc import Sequence

from cityahead.errors import CityaheadError
from cityahead.pipeline.recordings.findings import format_names
from cityahead.pipeline.recordings.numbers import NumberParser, has_numbers, is_number, is_text
from cityahead.pipeline.recordings.periods import parse_time_of_day
from cityahead.pipeline.recordings.rows import UNNAMED_PREFIX, Rows

MAX_CHANNELS = 1024
COUNT_ADVICE = "`cityahead import table --job destination --count 15min` turns swipes into flows"
MIN_CLOCK_COLUMNS, MIN_NUMBERED_HOUR_COLUMNS = 2, 12


def check_channel_count(channels: set[str]) -> None:
    if len(channels) > MAX_CHANNELS:
        raise CityaheadError(f"there are over {MAX_CHANNELS} channels: select some in a mapping")


def require_named_columns(rows: Rows, used_names: Sequence[str]) -> None:
    """Refuse numbers under an empty name. The first column may be an index that pandas wrote."""
    numbers = [
        str(index + 1)
        for index, name in enumerate(rows.table.column_names)
        if index
        and name.startswith(UNNAMED_PREFIX)
        and name not in used_names
        and has_numbers(rows.peek_column(name))
    ]
    if numbers:
        listed = f"{', '.join(numbers[:-1][:20])} and {numbers[-1]}".removeprefix(" and ")
        raise CityaheadError(
            f"columns {listed} hold numbers but have no name: for two header rows, "
            "set wide.header_rows in a mapping, or else name the channels in it"
        )


def require_no_period_columns(names: Sequence[str], allow_numbered: bool = False) -> None:
    """Refuse columns that are named like times of day. With `allow_numbered`, 7 or H07 is no time."""
    periods = [name for name in names if parse_time_of_day(name) is not None]
    clock_count = sum(bool(re.search(r"\d[:-]\d|[AP]M", name, re.I)) for name in periods)
    if clock_count >= MIN_CLOCK_COLUMNS or (len(periods) >= MIN_NUMBERED_HOUR_COLUMNS and not allow_numbered):
        raise CityaheadError(
            f"the columns {format_names(periods[:3])} are named like times of day: "
            "add [periods] to the mapping of `cityahead import table`, or name the channels in it"
        )


class ChannelFinder:
    """A column that one batch shows to be numeric stays a channel."""

    def __init__(self, numbers: NumberParser) -> None:
        self._numbers = numbers
        self._channels: set[str] = set()

    def find_channels(self, rows: Rows, used_names: Sequence[str], parse_all_text: bool = False) -> list[str]:
        """Return the numeric columns other than `used_names`.

        Text counts as numeric only in `rows.untyped_columns`, unless `parse_all_text`.
        """
        names = rows.get_other_names(used_names)
        for name in (name for name in names if name not in self._channels):
            column = rows.peek_column(name)
            should_parse = is_text(column.type) and (parse_all_text or name in rows.untyped_columns)
            if is_number(column.type) or (should_parse and self._numbers.is_measurement(column)):
                self._channels.add(name)
        check_channel_count(self._channels)
        channels = [name for name in names if name in self._channels]
        if not rows.is_own_recording:
            if "station" in used_names and rows.has_column("card") and rows.has_column("action"):
                raise CityaheadError(f"the rows are swipes: {COUNT_ADVICE}")
            require_named_columns(rows, used_names)
            require_no_period_columns(channels)
        return channels
