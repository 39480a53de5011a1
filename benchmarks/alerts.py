"""Measures the rules of `flow` and `sensor` on public data, in replays with the pretrained model.

    python -m benchmarks.alerts DATA_DIRECTORY --period test

DATA_DIRECTORY holds `recordings/` and `exports/`. Choose settings with `--period validation`.
"""

import argparse
import tempfile
import time
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.pretrained_samples import DATASETS, Dataset, read_dataset
from cityahead import replay
from cityahead.operators.alerts.paths import build_paths
from cityahead.operators.alerts.thresholds import ERROR_CORRELATIONS
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.messages import parse_epoch_ms
from tests.alerts.support import write_settings
from tests.driver import read_jsonl

WITHIN_STEPS = 6
HISTORY_DAYS = 28
SAMPLE_SIZES = {"hangzhou-metro": (24, 5), "melbourne-pedestrians": (10, 28), "beijing-air": (2, 280)}
"""The number of series, and the maximum number of days."""


@dataclass(frozen=True)
class Sample:
    dataset: Dataset
    values: Array
    """[series, steps], from the beginning of the data set."""
    times_ms: Array
    start: int
    """The first step of the measured period."""

    @property
    def day_length(self) -> int:
        return int(DAY_MS // (self.times_ms[1] - self.times_ms[0]))

    @property
    def limits(self) -> Array:
        """The 95th percentile of each series in the year before the period."""
        return np.nanquantile(
            self.values[:, max(0, self.start - 365 * self.day_length) : self.start], 0.95, 1
        )


def draw_sample(name: str, data_directory: Path, period: str) -> Sample:
    [dataset], (series_count, day_count) = [d for d in DATASETS if d.name == name], SAMPLE_SIZES[name]
    values, times_ms = read_dataset(dataset, data_directory)
    edges = times_ms.searchsorted(list(map(parse_epoch_ms, (dataset.validation_start, dataset.test_start))))
    start, end = edges if period == "validation" else (edges[1], len(times_ms))
    end = min(end, start + day_count * DAY_MS // (times_ms[1] - times_ms[0]))
    candidates = np.flatnonzero(np.isfinite(values[:, start:end]).mean(1) > 0.6)
    rows = np.random.default_rng(0).permutation(candidates)[:series_count]
    return Sample(dataset, values[rows, :end], times_ms[:end], int(start))


def replay_sample(sample: Sample, rules: list[dict[str, Any]]) -> tuple[list[Any], list[Any], float]:
    """Return the predictions, the raised alerts and the CPU seconds. An entity's name is its row number."""
    rows, steps = np.nonzero(np.isfinite(sample.values))
    is_read = steps >= sample.start - HISTORY_DAYS * sample.day_length
    dataset, rows, steps = sample.dataset, rows[is_read], steps[is_read]
    columns = {
        "station" if dataset.job == "flow" else "sensor": rows.astype(str),
        "time": pa.array(sample.times_ms[steps], pa.timestamp("ms", "UTC")),
        "value": sample.values[rows, steps],
    }
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        pq.write_table(pa.table(columns), "input.parquet")
        common = {"job": dataset.job, "channel": "value"}
        write_settings(Path(), [{"name": str(index), **common, **rule} for index, rule in enumerate(rules)])
        calendar, start_time = (
            {"timezone": dataset.timezone, "holidays": dataset.holidays},
            time.process_time(),
        )
        replay(dataset.job, "input.parquet", "out", start=str(sample.times_ms[sample.start]), **calendar)
        seconds = time.process_time() - start_time
        raised = [alert for alert in read_jsonl(Path("out/alerts.jsonl")) if alert["state"] == "raised"]
        return read_jsonl(Path("out/predictions.jsonl")), raised, seconds


def locate_messages(sample: Sample, messages: list[Any]) -> tuple[Array, Array]:
    """Return the row and the step of each of `messages`."""
    steps = sample.times_ms.searchsorted([parse_epoch_ms(message["time"]) for message in messages])
    return np.array([int(message["entity"]) for message in messages], np.int64), steps


def report_calibration(sample: Sample, predictions: list[Any]) -> None:
    """The baseline is the event's frequency at the same time of day, on the previous `HISTORY_DAYS` days."""
    padded = np.pad(sample.values, ((0, 0), (0, WITHIN_STEPS)), constant_values=np.nan)
    peaks = np.lib.stride_tricks.sliding_window_view(padded[:, 1:], WITHIN_STEPS, 1).max(-1)
    events = np.where(np.isnan(peaks), np.nan, peaks > sample.limits[:, None])
    rows, steps = locate_messages(sample, predictions)
    quantiles = np.array([[p[name]["value"] for name in ("low", "forecast", "high")] for p in predictions])
    paths = build_paths(quantiles[..., :WITHIN_STEPS], ERROR_CORRELATIONS[sample.dataset.job])
    stated = (paths.max(0) > sample.limits[rows, None]).mean(1)
    earlier_steps = steps[:, None] - sample.day_length * np.arange(1, 1 + HISTORY_DAYS)
    earlier = np.ma.masked_invalid(np.where(earlier_steps >= 0, events[rows[:, None], earlier_steps], np.nan))
    baseline, observed = earlier.mean(1).filled(0), events[rows, steps]
    stated, baseline, observed = (array[~np.isnan(observed)] for array in (stated, baseline, observed))
    print(
        f"  Brier {np.mean((stated - observed) ** 2):.4f}, seasonal {np.mean((baseline - observed) ** 2):.4f}"
    )
    bands = [np.flatnonzero(np.minimum(stated // 0.2, 4) == band) for band in range(5)]
    for label, groups in (("quintile", np.array_split(stated.argsort(), 5)), ("band of 20 points", bands)):
        errors = (f"{100 * (stated - observed)[group].mean():+.1f} (n={len(group)})" for group in groups)
        print(f"  stated minus observed, by {label}:", *errors)


def report_detection(sample: Sample, factor: float) -> None:
    """Multiply three steps by `factor`, from a random step of a series' busiest quarter, every two days."""
    rng, values, planted = np.random.default_rng(1), sample.values.copy(), []
    for row, series in enumerate(sample.values):
        min_value = np.nanquantile(series[sample.start :], 0.75)
        for first in range(sample.start + 2, len(series) - sample.day_length, 2 * sample.day_length):
            if len(busy := np.flatnonzero(series[first : first + sample.day_length] > min_value)):
                planted.append((row, step := first + rng.choice(busy)))
                values[row, step : step + 3] *= factor
    _, alerts, _ = replay_sample(replace(sample, values=values), [{"kind": "anomaly"}])
    raised = set(zip(*locate_messages(sample, alerts), strict=True))
    detected_count = sum((row, step) in raised or (row, step + 1) in raised for row, step in planted)
    print(f"  values times {factor}: {detected_count} of {len(planted)} raised within two steps")


def report_cost(sample: Sample) -> None:
    """Each raised threshold alert also costs an explanation."""
    step_minutes, peak = 1440 // sample.day_length, float(np.nanmax(sample.values))
    rules = [{"kind": "anomaly", "deviations": 3.5 + index} for index in range(10)] + [
        {"kind": "quality"}
    ] * 10
    for index in range(80):
        rule = {"kind": "threshold", "within": f"{(1 + index % 12) * step_minutes}min"}
        rule |= {"above": peak * (0.5 + index / 160)} if index % 2 else {"below": -0.1 * peak}
        rules.append(rule | ({"mean_over": f"{6 * step_minutes}min"} if index % 4 == 3 else {}))
    (_, alerts, with_rules), (_, _, without_rules) = replay_sample(sample, rules), replay_sample(sample, [])
    print(f"  100 rules, {len(alerts)} raised: {with_rules:.1f} CPU-seconds against {without_rules:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--period", choices=("validation", "test"), default="validation")
    arguments = parser.parse_args()
    for name in SAMPLE_SIZES:
        sample = draw_sample(name, arguments.data_directory, arguments.period)
        predictions, alerts, _ = replay_sample(sample, [{"kind": "anomaly"}])
        week_count = sample.values[:, sample.start :].size / sample.day_length / 7
        print(f"{name}: {len(alerts) / week_count:.2f} anomalies per series and week", flush=True)
        report_calibration(sample, predictions)
        for factor in (0, 2) if sample.dataset.job == "flow" else ():
            report_detection(sample, factor)
        if name == "hangzhou-metro":
            end = sample.start + sample.day_length
            report_cost(replace(sample, values=sample.values[:, :end], times_ms=sample.times_ms[:end]))


if __name__ == "__main__":
    main()
