"""`cityahead.forecast`: a table of history in, a table of forecasts out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cityahead.forecasting.diagnostics import emit_warning
from cityahead.forecasting.grid import TimeGrid, build_grid
from cityahead.forecasting.history import History, build_history
from cityahead.forecasting.model import load_bundled_model
from cityahead.forecasting.reading import count_observations, read_observations
from cityahead.forecasting.trained import TrainedVersion
from cityahead.operators.calendar import Calendar
from cityahead.operators.durations import parse_horizon, parse_step
from cityahead.operators.events import Array
from cityahead.operators.registry import find_job
from cityahead.operators.timeseries.faults import mask_faults
from cityahead.operators.timeseries.quantiles import validate_quantile_levels
from cityahead.pipeline.importers.mapping import Mapping, load_mapping
from cityahead.pipeline.model_settings import build_initial_metadata

DEFAULT_HORIZON = "24h"
STANDARD_LEVELS = {"forecast": 0.5, "low": 0.1, "high": 0.9}


@dataclass(frozen=True)
class ForecastResult:
    """The forecasts of every series of `history`."""

    history: History
    grid: TimeGrid
    target_ms: Array
    """[target]."""
    columns: dict[str, Array]
    """[series, target] values by output column."""

    def build_table(self) -> pa.Table:
        """Return one row per series and target time."""
        series_count, target_count = len(self.history.entities), len(self.target_ms)
        series_indices = np.repeat(np.arange(series_count), target_count)
        keys = {
            "entity": pa.array(self.history.entities).take(series_indices),
            "channel": pa.array(self.history.channels).take(series_indices),
            "time": pa.array(np.tile(self.target_ms, series_count), pa.timestamp("ms", self.grid.timezone)),
        }
        return pa.table(keys | {name: values.ravel() for name, values in self.columns.items()})


def forecast(
    table: Any,
    horizon: str | int | None = None,
    *,
    timezone: str | None = None,
    step: str | None = None,
    count: str | None = None,
    holidays: str | Path | None = None,
    quantiles: Sequence[float] = (),
    mapping: str | Path | None = None,
    repo: str | Path | None = None,
) -> pa.Table:
    """Forecast every series of `table` from its newest step.

    Args:
        table: An Arrow, pandas or Polars table, or the path of a CSV, JSON Lines or Parquet file. It has
            the columns `station` or `sensor`, `time`, and one numeric column per channel.
        horizon: A duration such as "24h" or "7d", or a number of steps, up to 1,024. By default "24h", or
            the horizon of the version in `repo`.
        timezone: The city's IANA time zone, in which times without an offset are also read.
        step: A duration such as "15min" to aggregate the rows to. By default it is inferred.
        count: `table` holds swipes, which are counted per this step into `entries` and `exits`.
        holidays: A country code such as "PT" or "US-NY", or the path of a file with one date per line.
        quantiles: Further quantile levels, each strictly between 0 and 1.
        mapping: The path of a mapping file, for a table in another layout.
        repo: A model repository, whose newest version forecasts instead of the pretrained model.

    Returns:
        One row per entity, channel and target time, with the columns `entity`, `channel`, `time`, `forecast`
        (the median), `low` and `high` (the 80% interval), and for example `q0.95` for the level 0.95.

    Raises:
        CityaheadError: An option or the table is invalid. Skipped rows and series issue a `ForecastWarning`.
    """
    loaded_mapping = load_mapping(Path(mapping) if mapping else None, timezone=timezone)
    return compute_forecast(
        table, loaded_mapping, horizon, step, holidays, quantiles, repo, count
    ).build_table()


def compute_forecast(
    source: Any,
    mapping: Mapping,
    horizon: str | int | None,
    step: str | None,
    holidays: str | Path | None,
    quantiles: Sequence[float],
    repo: str | Path | None,
    count: str | None = None,
) -> ForecastResult:
    """Forecast the table or file `source` under `mapping`, which has the time zone. See `forecast`."""
    validate_quantile_levels(quantiles)
    step = step or count
    step_ms = None if step is None else parse_step(step)
    metadata = build_initial_metadata(
        find_job("flow"), mapping.timezone, str(holidays) if holidays else None, [], None
    )
    observations = count_observations(source, mapping, count) if count else read_observations(source, mapping)
    version = TrainedVersion(str(repo), observations.is_count, horizon) if repo else None
    if not mapping.timezone and not version:
        emit_warning("timezone is not set, so days, weekends and clock changes are those of UTC")
    grid = build_grid(observations, mapping.timezone or (version or metadata).timezone, step_ms)
    history = build_history(observations, grid, should_aggregate=step is not None)
    if horizon is None:
        horizon = version.prediction_length if version else DEFAULT_HORIZON
    prediction_length = parse_horizon(horizon, grid.step_ms)
    history_ms = grid.get_start_times(history.step_indices)
    target_ms = grid.get_start_times(history.step_indices[-1] + np.arange(1, prediction_length + 1))
    levels = STANDARD_LEVELS | {f"q{float(level)}": float(level) for level in sorted(quantiles)}
    if version:
        history, values = version.predict_quantiles(history, grid, prediction_length, list(levels.values()))
    else:
        valid_values = history.values.copy()
        mask_faults(valid_values.T, observations.is_count)
        values = load_bundled_model().predict_quantiles(
            valid_values, history_ms, target_ms, grid.step_ms, Calendar(metadata), list(levels.values())
        )
    return ForecastResult(
        history, grid, target_ms, dict(zip(levels, np.moveaxis(values, -1, 0), strict=True))
    )
