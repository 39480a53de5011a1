"""Measures through `replay` how often the pretrained model's 80% interval holds, on samples of public data.

    python -m benchmarks.interval_coverage DATA_DIRECTORY --period test

It also compares the replay's first forecasts with those of `forecast`.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import cityahead
from benchmarks.pretrained_samples import DATASETS, Dataset, read_dataset
from cityahead.forecasting.reading import ENTITY_FIELDS
from cityahead.operators.events import DAY_MS
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.timeseries.forecast_arrays import unpack_forecasts

ENTITY_COUNT = 12
HISTORY_DAYS = 60
MAX_SCORED_DAYS = 28
FORECAST_STRIDE = 5
"""It does not divide a day, so forecasts start at every time of day."""


def build_sample(dataset: Dataset, data_directory: Path, start_ms: int, end_ms: int) -> pa.Table:
    """Return `ENTITY_COUNT` seeded entities, from `HISTORY_DAYS` before `start_ms` to `end_ms`."""
    values, times = read_dataset(dataset, data_directory)
    is_selected = (times >= start_ms - HISTORY_DAYS * DAY_MS) & (times < end_ms)
    values = values.reshape(len(dataset.channels), -1, len(times))[..., is_selected]
    candidates = np.flatnonzero(np.isfinite(values).any((0, 2)))
    values = values[:, np.random.default_rng(0).permutation(candidates)[:ENTITY_COUNT]]
    steps, entities = np.nonzero(np.isfinite(values).any(0).T)
    return pa.table(
        {
            ENTITY_FIELDS[dataset.job]: np.char.add("site ", entities.astype(str)),
            "time": pa.array(times[is_selected][steps], pa.timestamp("ms", "UTC")),
        }
        | {
            name: pa.array(column[entities, steps], from_pandas=True)
            for name, column in zip(dataset.channels, values, strict=True)
        }
    )


def measure_coverage(dataset: Dataset, directory: Path, start: str, horizon: str | int) -> float:
    """Replay the sample in `directory`, and return the fraction of scored values in the interval."""
    scores = cityahead.replay(
        dataset.job,
        directory / "sample.parquet",
        directory,
        start=start,
        horizon=horizon,
        timezone=dataset.timezone,
        holidays=dataset.holidays,
        explain="none",
        parquet=True,
    ).scores
    return float(np.average([s.model["covered"] for s in scores], weights=[s.count for s in scores]))


def compare_with_forecast(dataset: Dataset, sample: pa.Table, directory: Path) -> float:
    """Return the largest difference of `forecast` from the first 24-hour forecasts of the replay."""
    predictions = pq.read_table(directory / "predictions.parquet")
    time = predictions["time"][0].as_py()
    [batch] = predictions.filter(pc.equal(predictions["time"], time)).combine_chunks().to_batches()
    replayed = unpack_forecasts(batch)
    history = sample.filter(pc.less_equal(sample["time"].cast(pa.int64()), parse_epoch_ms(time)))
    step = f"{batch['step'][0]}s"
    table = cityahead.forecast(
        history, "24h", step=step, timezone=dataset.timezone, holidays=dataset.holidays
    )
    differences = []
    for row, (entity, channel) in enumerate(zip(replayed.entities, replayed.channels, strict=True)):
        series = table.filter((pc.field("entity") == entity) & (pc.field("channel") == channel))
        for name, values in (("low", replayed.low), ("forecast", replayed.median), ("high", replayed.high)):
            differences.append(np.abs(series[name].to_numpy() - values[row]).max())
    return float(max(differences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--period", choices=("validation", "test"), default="validation")
    arguments = parser.parse_args()
    os.environ["CITYAHEAD_FORECAST_EVERY"] = str(FORECAST_STRIDE)
    print("set: coverage at the usual horizon, at 24 hours; largest difference from forecast")
    for dataset in DATASETS:
        start = dataset.test_start if arguments.period == "test" else dataset.validation_start
        end_ms = parse_epoch_ms(start) + MAX_SCORED_DAYS * DAY_MS
        if arguments.period == "validation":
            end_ms = min(end_ms, parse_epoch_ms(dataset.test_start))
        sample = build_sample(dataset, arguments.data_directory, parse_epoch_ms(start), end_ms)
        with tempfile.TemporaryDirectory() as name:
            pq.write_table(sample, (directory := Path(name)) / "sample.parquet")
            usual, day = (
                measure_coverage(dataset, directory, start, h) for h in (dataset.prediction_length, "24h")
            )
            difference = compare_with_forecast(dataset, sample, directory)
        print(f"{dataset.name}: {usual:.1%}, {day:.1%}; {difference:.3g}", flush=True)


if __name__ == "__main__":
    main()
