"""Rules of kind `threshold`: the probability that a value or its running mean passes a limit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from cityahead.operators.alerts.detector import (
    CLEAR_SEVERITY,
    ClosedStep,
    Detector,
    SeriesSpec,
    round_number,
)
from cityahead.operators.alerts.paths import PATH_COUNT, build_paths
from cityahead.operators.alerts.rules import ThresholdRule
from cityahead.operators.alerts.tables import EntityTables
from cityahead.operators.durations import format_duration
from cityahead.operators.events import Array

ERROR_CORRELATIONS = {"flow": 0.2, "sensor": 0.9}
"""Between a forecast's errors at consecutive steps, by job."""
MIN_MEAN_COVERAGE = 0.75
MAX_MEAN_STEPS = 2016
MAX_PATH_VALUES = 1 << 20


class RunningMean:
    """The mean of `channel` over `length` steps, if `MIN_MEAN_COVERAGE` of them have a value."""

    def __init__(self, channel: str, length: int, tables: EntityTables) -> None:
        self._channel, self._length = channel, length
        self._ring = tables.open_table(
            f"mean:{channel}:{length}", range(length), [("step", "<i8"), ("value", "<f4")]
        )

    def append_step(self, closed: ClosedStep) -> Array:
        """Return [length, entities]: the values of the steps up to `closed`, newest first."""
        cells, steps = self._ring.cells, closed.step - np.arange(self._length)
        newest = cells[closed.step % self._length]
        newest["step"], newest["value"] = closed.step, closed.get_values(self._channel)
        recent = cells[steps % self._length]
        return np.where(recent["step"] == steps[:, None], recent["value"], np.float32("nan"))

    def compute_means(self, recent: Array, paths: Array) -> Array:
        """Return [1 + steps, entities, paths]: the observed mean, then the mean at each step of `paths`."""
        length, offsets = self._length, np.arange(1 + len(paths))
        observed_lengths = np.maximum(length - offsets, 0)
        observed_sums, observed_counts = (
            np.cumulative_sum(values, axis=0, dtype=np.float64, include_initial=True)[observed_lengths]
            for values in (np.nan_to_num(recent), ~np.isnan(recent))
        )
        counts = observed_counts + np.minimum(offsets, length)[:, None]
        counts[counts < MIN_MEAN_COVERAGE * length] = np.nan
        sums = np.cumulative_sum(paths, axis=0, dtype=np.float64, include_initial=True)
        sums[length:] -= sums[:-length]
        means: Array = (sums + observed_sums[..., None]) / counts[..., None]
        return means.astype(np.float32)


class RuleGroup:
    """The rules with one channel, direction and `mean_over`, which share their sample paths."""

    def __init__(self, rules: Sequence[ThresholdRule], step_ms: int, tables: EntityTables) -> None:
        first = rules[0]
        self._rules, self._channel, self._correlation = rules, first.channel, ERROR_CORRELATIONS[first.job]
        self._sign = np.float32(1 if first.direction == "above" else -1)
        self._within_steps = np.array([rule.count_steps("within", step_ms) for rule in rules])
        mean_length = first.count_steps("mean_over", step_ms)
        self._mean = RunningMean(first.channel, mean_length, tables) if mean_length > 1 else None
        self._entities: list[str] | None = None

    def evaluate_step(self, closed: ClosedStep) -> tuple[Array, Array]:
        """Return [rules, entities] of the observed excess over the limit, and of the probability of one."""
        if closed.entities is not self._entities:
            self._entities = closed.entities
            limits = [list(map(rule.get_limit, closed.entities)) for rule in self._rules]
            self._limits = self._sign * np.array(limits, np.float32)
        observed, quantiles = closed.get_values(self._channel), closed.quantiles.get(self._channel)
        if self._mean:
            recent = self._mean.append_step(closed)
            observed = self._mean.compute_means(recent, np.empty((0, len(observed), 1)))[0, :, 0]
        probabilities = np.full(self._limits.shape, np.nan)
        if quantiles is not None:
            quantiles = quantiles[..., : self._within_steps.max()]
            chunk_size = max(1, MAX_PATH_VALUES // (PATH_COUNT * max(quantiles.shape[-1], len(self._rules))))
            for start in range(0, len(quantiles), chunk_size):
                chunk = slice(start, start + chunk_size)
                paths = build_paths(quantiles[chunk], self._correlation)
                if self._mean:
                    paths = self._mean.compute_means(recent[:, chunk], paths)[1:]
                probabilities[:, chunk] = self._compute_probabilities(paths, self._limits[:, chunk])
        return self._sign * observed - self._limits, probabilities

    def _compute_probabilities(self, paths: Array, limits: Array) -> Array:
        """Return [rules, entities]: the fraction of `paths` that pass `limits` within each rule's steps."""
        extremes = paths * self._sign
        for step in range(1, len(extremes)):
            np.fmax(extremes[step - 1], extremes[step], out=extremes[step])
        # A version that was promoted after the start may have a shorter prediction length.
        steps = np.minimum(self._within_steps, len(extremes)) - 1
        rows, columns = np.nonzero(extremes.max(-1)[steps] > limits)
        probabilities = np.zeros(limits.shape)
        is_passed = extremes[steps[rows], columns] > limits[rows, columns, None]
        probabilities[rows, columns] = is_passed.sum(-1, dtype=np.uint8) / PATH_COUNT
        return probabilities


class ThresholdDetector(Detector[ThresholdRule]):
    """The severity is the probability over the rule's. An episode stays open while the limit is passed."""

    def __init__(self, rules: Sequence[ThresholdRule], spec: SeriesSpec, tables: EntityTables) -> None:
        super().__init__(rules)
        rows_by_group, step_ms = defaultdict(list), spec.step_ms
        for row, rule in enumerate(rules):
            _validate_rule(rule, spec)
            rows_by_group[rule.channel, rule.direction, rule.count_steps("mean_over", step_ms)].append(row)
        self._groups = [
            (np.array(rows), RuleGroup([rules[row] for row in rows], step_ms, tables))
            for rows in rows_by_group.values()
        ]
        self._min_probabilities = np.array([[rule.probability] for rule in rules])
        self.is_exceeding = tables.open_table("exceeding", [rule.name for rule in rules], bool)
        """Whether the newest known value is past the limit."""

    def compute_severities(self, closed: ClosedStep) -> Array:
        was_exceeding = self.is_exceeding.cells
        excess, self._probabilities = np.empty((2, *was_exceeding.shape))
        for rows, group in self._groups:
            excess[rows], self._probabilities[rows] = group.evaluate_step(closed)
        self.is_exceeding.cells = (excess > 0) | (was_exceeding & np.isnan(excess))
        self.has_exceedance_started = self.is_exceeding.cells & ~was_exceeding
        severities: Array = self._probabilities / self._min_probabilities
        return np.fmax(severities, CLEAR_SEVERITY, out=severities, where=excess > 0)

    def describe_alert(self, closed: ClosedStep, row: int, column: int, is_raised: bool) -> dict[str, Any]:
        rule, entity = self.rules[row], closed.entities[column]
        limit, probability = rule.get_limit(entity), float(self._probabilities[row, column])
        subject = f"the {rule.mean_over} mean of {rule.channel}" if rule.mean_over else rule.channel
        event = f"{subject} {rule.direction} {'its limit' if np.isnan(limit) else f'{limit:.15g}'}"
        return {
            "message": f"{entity}: {probability:.0%} probability of {event} within {rule.within}."
            if is_raised
            else f"{entity}: {event} is no longer expected within {rule.within}.",
            "probability": probability,
            "prediction": closed.step if is_raised else None,
            "channel": rule.channel,
            "value": round_number(closed.get_values(rule.channel)[column]),
            "limit": None if np.isnan(limit) else limit,
        }


def _validate_rule(rule: ThresholdRule, spec: SeriesSpec) -> None:
    step_ms = spec.step_ms
    if rule.count_steps("within", step_ms) > spec.prediction_length:
        horizon = format_duration(spec.prediction_length * step_ms)
        raise rule.build_error(f"within={rule.within} is longer than the forecasts' horizon, {horizon}")
    if rule.count_steps("mean_over", step_ms) > MAX_MEAN_STEPS:
        raise rule.build_error(f"mean_over={rule.mean_over} is over {MAX_MEAN_STEPS} steps")
