"""Counts the swipes of an import into station flows."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.counting import SwipeCounter
from cityahead.operators.durations import parse_duration
from cityahead.operators.events import DAY_MS
from cityahead.pipeline.recordings.sorting import align_tables


def parse_step(text: str) -> int:
    """Return a duration such as `15min` in milliseconds."""
    step_ms = parse_duration(text)
    if not step_ms or DAY_MS % step_ms:
        raise CityaheadError(f"--count takes a step that divides a day, such as 15min or 1h, not {text!r}")
    return step_ms


def count_swipes(counter: SwipeCounter, swipes: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the flows of time-ordered `swipes`."""
    for table in align_tables(swipes, lambda table: counter.steps.get_indices(table["time"].to_numpy())):
        yield from counter.count_steps(table)


def describe_counting(counter: SwipeCounter) -> list[str]:
    """Return a line for each kind of swipe or step that `counter` left out."""
    descriptions = {
        "swipes repeat a card, time, station and action, and were counted once": counter.repeat_count,
        "steps are missing, not zero: a usually busy time had no swipes at all": counter.missing_step_count,
    }
    return [f"{count:,} {description}" for description, count in descriptions.items() if count]
