"""Forecasts a history with a trained version, through the operators that serve it."""

from collections.abc import Sequence

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.forecasting.diagnostics import emit_warning, format_names
from cityahead.forecasting.grid import TimeGrid
from cityahead.forecasting.history import History
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.columns import convert_to_objects
from cityahead.operators.durations import format_duration
from cityahead.operators.events import Array, EventBatch, normalize_field_name
from cityahead.operators.interfaces import Options
from cityahead.operators.registry import find_job
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.event_loop import run_coroutine
from cityahead.pipeline.inference.loading import load_local_model
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.processor import InferenceProcessor
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.settings import load_settings


class TrainedVersion:
    """The newest `flow` version of a repository for counts, and the newest `sensor` version otherwise."""

    def __init__(self, repo: str, is_count: bool, horizon: str | int | None) -> None:
        """Raise `CityaheadError` if the version does not run, or `horizon` is longer than its own."""
        job, settings = find_job("flow" if is_count else "sensor"), load_settings(repo=repo)
        settings.step, settings.horizon = None, horizon
        self._model = run_coroutine(load_local_model(job, None, settings))
        metadata = self._model.metadata
        self.timezone, self.prediction_length = metadata.timezone, metadata.settings["horizon"]
        self._name = f"{job.name} version {metadata.version}"
        self._targets = {normalize_field_name(name): name for name in metadata.settings["targets"]}

    def predict_quantiles(
        self, history: History, grid: TimeGrid, prediction_length: int, levels: Sequence[float]
    ) -> tuple[History, Array]:
        """Return the series of `history` that the version forecasts, and their [series, target, level]."""
        if grid.step_ms != (step_ms := self._model.metadata.step_ms):
            raise CityaheadError(
                f"the step is {format_duration(grid.step_ms)}, but {self._name} was trained at a step of "
                f"{format_duration(step_ms)}: set step to that to aggregate shorter rows"
            )
        targets = [self._targets.get(normalize_field_name(name)) for name in history.channels]
        if not any(targets):
            raise CityaheadError(
                f"{self._name} forecasts {', '.join(self._targets.values())}, and the table has none of them"
            )
        history_ms = grid.get_start_times(history.step_indices)
        options = Options(
            prediction_start_ms=int(history_ms[-1]),
            keeps_history=True,
            prediction_length=prediction_length,
            quantile_levels=tuple(sorted(set(levels))),
        )
        events = _build_events(self._model.job.schema.fields[0].name, history, history_ms)
        quantiles = {
            (prediction.entity, target): [by_level[str(level)] for level in levels]
            for prediction in run_coroutine(self._predict_events(events, options))
            for target, by_level in (prediction.quantiles or {}).items()
        }
        series = {row: (history.entities[row], target) for row, target in enumerate(targets) if target}
        rows = {row: quantiles[key] for row, key in series.items() if key in quantiles}
        if stale := [f"{entity} ({target})" for row, (entity, target) in series.items() if row not in rows]:
            message = f"{self._name} has no value in its window for {format_names(stale)}"
            if not rows:
                raise CityaheadError(message)
            emit_warning(f"no forecast: {message}")
        entities, channels = ([names[row] for row in rows] for names in (history.entities, history.channels))
        selected = History(entities, channels, history.values[list(rows)], history.step_indices)
        return selected, np.array(list(rows.values())).swapaxes(1, 2)

    async def _predict_events(self, events: EventBatch, options: Options) -> list[Forecast]:
        models, predictions = Models(self._model, None), []
        processor = InferenceProcessor(
            lambda: models, StateManager(is_logged=False), options, ExplanationSampler(0)
        )
        for batch in [*map(SourceBatch, split_into_batches(events, "history")), SourceBatch(signal="end")]:
            results = await processor.run_inference(processor.update_windows(batch))
            for name, messages in processor.collect_outputs(results):
                if name == "predictions":
                    predictions += convert_to_objects(messages, Forecast)
        return predictions


def _build_events(entity_field: str, history: History, history_ms: Array) -> EventBatch:
    """Return one event per step and entity that has a value, in time order."""
    entities, entity_indices = np.unique(np.array(history.entities, object), return_inverse=True)
    channels, channel_indices = np.unique(history.channels, return_inverse=True)
    values = np.full((len(history_ms), len(entities), len(channels)), np.nan)
    values[:, entity_indices, channel_indices] = history.values.T
    steps, columns = np.nonzero(~np.isnan(values).all(-1))
    return EventBatch.from_columns(
        **{entity_field: entities[columns], "time": history_ms[steps]},
        **dict(zip(channels.tolist(), values[steps, columns].T, strict=True)),
    )
