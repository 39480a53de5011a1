"""Rules of kind `quality`: an entity that reports nothing, or the same value, step after step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cityahead.operators.alerts.detector import ClosedStep, Detector, SeriesSpec, round_number
from cityahead.operators.alerts.rules import QualityRule
from cityahead.operators.alerts.tables import EntityTables
from cityahead.operators.events import DAY_MS, Array

DEFAULT_SILENT_STEPS = 6
DEFAULT_STUCK_STEPS = 12
RUN_DTYPE = np.dtype([("value", "<f8"), ("repeat_count", "<u4"), ("silent_count", "<u4")])
"""The newest value, the consecutive reports of it, and the closed steps since the last of them."""


class QualityDetector(Detector[QualityRule]):
    """Counts closed steps, so a period in which no entity reports makes none of them silent."""

    def __init__(self, rules: Sequence[QualityRule], spec: SeriesSpec, tables: EntityTables) -> None:
        super().__init__(rules)
        for rule in rules:
            if rule.count_steps("stuck_for", spec.step_ms, DEFAULT_STUCK_STEPS) < 2:
                raise rule.build_error(f"stuck_for={rule.stuck_for} must be at least two steps")
        self._channels = list(dict.fromkeys(rule.channel for rule in rules))
        self._channel_rows = [self._channels.index(rule.channel) for rule in rules]
        self._runs = tables.open_table("runs", [channel or "" for channel in self._channels], RUN_DTYPE)
        self._silent_steps, self._stuck_steps = (
            np.array([[rule.count_steps(field, spec.step_ms, default)] for rule in rules])
            for field, default in (("silent_for", DEFAULT_SILENT_STEPS), ("stuck_for", DEFAULT_STUCK_STEPS))
        )
        # Zero is a normal value for a whole night.
        self._stuck_at_zero_steps = np.maximum(self._stuck_steps, DAY_MS // spec.step_ms)

    def compute_severities(self, closed: ClosedStep) -> Array:
        values = np.array([_get_series(closed, channel) for channel in self._channels])
        runs, is_reported = self._runs.cells, ~np.isnan(values)
        runs["silent_count"] = np.where(is_reported, 0, runs["silent_count"] + (runs["repeat_count"] > 0))
        runs["repeat_count"] = np.where(is_reported & (values != runs["value"]), 0, runs["repeat_count"])
        runs["repeat_count"] += is_reported
        np.copyto(runs["value"], values, where=is_reported)
        runs = runs.take(self._channel_rows, 0)
        stuck_steps = np.where(runs["value"] == 0, self._stuck_at_zero_steps, self._stuck_steps)
        is_faulty = (runs["silent_count"] >= self._silent_steps) | (runs["repeat_count"] >= stuck_steps)
        return np.where(is_faulty | (runs["silent_count"] == 0), is_faulty, np.nan)

    def describe_alert(self, closed: ClosedStep, row: int, column: int, is_raised: bool) -> dict[str, Any]:
        channel, run = self.rules[row].channel, self._runs.cells[self._channel_rows[row], column]
        if not is_raised:
            problem = f"reports changing {channel or 'values'} again"
        elif run["silent_count"]:
            problem = f"is silent: no {channel or 'value'} for {run['silent_count']} steps"
        else:
            problem = f"is stuck: the same {channel or 'values'} for {run['repeat_count']} steps"
        value = round_number(closed.get_values(channel)[column]) if channel else None
        return {"message": f"{closed.entities[column]} {problem}.", "channel": channel, "value": value}


def _get_series(closed: ClosedStep, channel: str | None) -> Array:
    """Return [entities] values. Without `channel`, a checksum that changes with any channel."""
    if channel:
        return closed.get_values(channel)
    weights = np.sqrt(np.arange(1, 1 + len(closed.channels)))
    return np.where(np.isnan(closed.values).all(1), np.nan, np.nansum(closed.values * weights, 1))
