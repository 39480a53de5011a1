"""Warnings about input that a forecast leaves out, and the formatting of values in messages."""

import warnings
from collections.abc import Sequence

MAX_LISTED_NAMES = 5


class ForecastWarning(UserWarning):
    """Some rows or series were left out of a forecast, or a default was assumed."""


def emit_warning(message: str) -> None:
    """Issue `message` as a `ForecastWarning`."""
    warnings.warn(message, ForecastWarning, stacklevel=2)


def format_names(names: Sequence[str]) -> str:
    """Return the first MAX_LISTED_NAMES of `names`, and the count of the others."""
    other_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {other_count:,} more" if other_count > 0 else "")
