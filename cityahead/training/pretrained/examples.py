"""Training examples: synthetic or real series, cut at random origins and passed through `build_inputs`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from cityahead.operators.calendar import Calendar
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS, Array
from cityahead.operators.interfaces import Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.pretrained import (
    MAX_PREDICTION_LENGTH,
    MODEL_NAME,
    PATCH_LENGTH,
    build_inputs,
    get_max_history_length,
)
from cityahead.training.pretrained.augmentation import aggregate_steps, draw_real_window
from cityahead.training.pretrained.corpus import SeriesGroup
from cityahead.training.pretrained.processes import ProcessSampler
from cityahead.training.pretrained.synthetic_flows import generate_flows
from cityahead.training.pretrained.synthetic_sensors import generate_readings

ROW_COUNT = 32
ORIGIN_COUNT = 16
EXAMPLES_PER_GROUP = ROW_COUNT * ORIGIN_COUNT
STEP_MINUTE_WEIGHTS = {
    1: 1.5, 2: 0.7, 3: 0.3, 5: 6, 7: 0.3, 10: 11, 15: 16, 20: 2, 30: 20, 45: 0.5, 60: 33,
    120: 1.5, 180: 1.2, 240: 0.7, 300: 0.3, 360: 1, 480: 0.3, 720: 0.7, 1440: 3,
}  # fmt: skip
REAL_COUNT_WEIGHTS = {
    "muenster_bicycles": 10, "yorkshire_cycling": 4, "leeds_footfall": 7,
    "interstate_traffic": 1, "washington_bikes": 1,
}  # fmt: skip
REAL_READING_WEIGHTS = {"muenster_car_parks": 3, "china_pm25": 3, "china_weather": 2}
SYNTHETIC_FLOW_FRACTION = 0.56
UNDECLARED_HOLIDAY_PROBABILITY = 0.3
MAX_SOURCE_DAYS = 400

Key = TypeVar("Key")


def generate_examples(
    rng: Generator, corpus: dict[str, SeriesGroup], real_fraction: float
) -> Iterator[Tensors]:
    """Yield groups of EXAMPLES_PER_GROUP examples without end, `real_fraction` of them from `corpus`.

    A group holds the tensors of `build_inputs`, and normalized `labels` [row, target] with NaN for missing.
    """
    while True:
        is_real = rng.random() < real_fraction
        source_name = _choose_key(rng, REAL_COUNT_WEIGHTS | REAL_READING_WEIGHTS)
        group = None
        while group is None:
            step_ms = _choose_key(rng, STEP_MINUTE_WEIGHTS) * MINUTE_MS
            history_length = _draw_history_length(rng, step_ms)
            length = history_length + min(1100 + 2 * DAY_MS // step_ms, MAX_SOURCE_DAYS * DAY_MS // step_ms)
            if not is_real:
                group = draw_synthetic_group(rng, length, step_ms)
            elif _can_resample(rng, corpus[source_name].step_ms, step_ms):
                is_count = source_name in REAL_COUNT_WEIGHTS
                group = draw_real_window(rng, corpus[source_name], ROW_COUNT, length, step_ms, is_count)
        if rng.random() < UNDECLARED_HOLIDAY_PROBABILITY:
            group = replace(group, holidays=[])
        yield _cut_examples(rng, group, min(history_length, group.values.shape[1] // 2 + history_length // 3))


def draw_synthetic_group(rng: Generator, length: int, step_ms: int) -> SeriesGroup:
    """Return ROW_COUNT synthetic series of `length` steps, with a random calendar."""
    factor = max(1, step_ms // HOUR_MS)
    sampler = ProcessSampler(rng, ROW_COUNT, length * factor, step_ms / factor / HOUR_MS)
    start_day = int(rng.integers(15_000, 20_000))
    time_ms = start_day * DAY_MS + np.arange(sampler.length) * (step_ms // factor)
    day_count = length * step_ms // DAY_MS + 3
    holiday_starts = start_day + np.flatnonzero(rng.random(day_count) < 0.025)
    holiday_days = [start + day for start in holiday_starts for day in range(rng.choice([1, 1, 1, 1, 2, 3]))]
    holidays = np.array(holiday_days, np.int64).astype("datetime64[D]").astype(str).tolist()
    weekend = (5, 6) if rng.random() < 0.93 else (4, 5)
    group = SeriesGroup(np.empty(0), start_day * DAY_MS, step_ms, holidays, weekend)
    is_count = rng.random() < SYNTHETIC_FLOW_FRACTION
    values = (
        generate_flows(sampler, time_ms, build_calendar(group))
        if is_count
        else generate_readings(sampler, time_ms)
    )
    if (
        is_count and rng.random() < 0.08
    ):  # Rates and averages have the shapes of counts, and are not integers.
        values = values * sampler.draw_log_uniform(0.01, 1) + sampler.draw_flag(0.3) * values.mean(
            1, keepdims=True
        )
    return replace(group, values=aggregate_steps(values, factor, is_count))


def build_calendar(group: SeriesGroup) -> Calendar:
    """Return the calendar of `group`, whose wall clock is treated as UTC."""
    return Calendar(ModelMetadata(job=MODEL_NAME, holidays=group.holidays, weekend=list(group.weekend)))


def _choose_key(rng: Generator, weights: Mapping[Key, float]) -> Key:
    probabilities = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(weights), p=probabilities / probabilities.sum())]


def _can_resample(rng: Generator, source_step_ms: int, step_ms: int) -> bool:
    """Steps shorter than the source's are interpolated, so they are accepted less often."""
    if step_ms >= source_step_ms:
        return step_ms % source_step_ms == 0
    return source_step_ms <= 6 * step_ms and rng.random() < 0.3


def _draw_history_length(rng: Generator, step_ms: int) -> int:
    min_days, max_days = _choose_key(rng, {(0.08, 1): 7, (1, 7): 26, (7, 56): 45, (56, 200): 22})
    days = np.exp(rng.uniform(np.log(min_days), np.log(max_days)))
    return int(np.clip(days * DAY_MS / step_ms, rng.integers(2, 12), get_max_history_length(step_ms)))


def _draw_gaps(rng: Generator, group: SeriesGroup) -> Array:
    """Return [row, step] booleans: outages, scattered missing steps, and nights without rows."""
    sampler = ProcessSampler(rng, ROW_COUNT, group.values.shape[1], group.step_ms / HOUR_MS)
    is_missing = sampler.draw_intervals(0.25, 1, 500) | sampler.draw_intervals(0.2, 1, 30)
    missing_rate = sampler.draw_flag(0.25) * sampler.draw_log_uniform(0.003, 0.6)
    is_missing |= rng.random(is_missing.shape, np.float32) < missing_rate
    hour = (group.start_ms / HOUR_MS + sampler.hours + 2) % 24
    has_night_gaps = sampler.draw_flag(0.03 if group.step_ms <= HOUR_MS else 0)
    result: Array = is_missing | (has_night_gaps & (hour < sampler.draw_uniform(6, 10)))
    return result


def _draw_leads(rng: Generator, step_ms: int, available_length: int) -> Array:
    """Return the lead steps of 7 patches: the first 2, 3 within about a day, and 2 at any distance."""
    patch_limit = min(available_length, MAX_PREDICTION_LENGTH) // PATCH_LENGTH
    day_limit = int(np.clip(DAY_MS // step_ms // PATCH_LENGTH, 4, patch_limit))
    distant = np.exp(rng.uniform(np.log(3), np.log(patch_limit), 2)).astype(np.int64)
    patches = np.concatenate([[0, 1], rng.integers(2, day_limit, 3), distant])
    leads: Array = (patches[:, None] * PATCH_LENGTH + np.arange(1, PATCH_LENGTH + 1)).ravel()
    return leads


def _cut_examples(rng: Generator, group: SeriesGroup, history_length: int) -> Tensors:
    values = np.where(_draw_gaps(rng, group), np.nan, group.values).astype(np.float32)
    length = values.shape[1]
    time_ms = group.start_ms + np.arange(length) * group.step_ms
    calendar = build_calendar(group)
    parts = []
    for end in rng.integers(history_length, length - 4 * PATCH_LENGTH, ORIGIN_COUNT):
        history = slice(end - history_length, end)
        targets = end - 1 + _draw_leads(rng, group.step_ms, length - end)
        tensors, statistics = build_inputs(
            values[:, history], time_ms[history], time_ms[targets], group.step_ms, calendar
        )
        # Uniform noise makes integer labels continuous. Rounding the median of the result recovers theirs.
        labels = values[:, targets] + statistics.is_integer * rng.uniform(
            -0.5, 0.5, (ROW_COUNT, len(targets))
        )
        labels[np.isnan(values[:, history]).all(1)] = np.nan
        parts.append(tensors | {"labels": statistics.normalize_values(labels)})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
