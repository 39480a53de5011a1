"""Forecasts that wait for their labels. Keeping a fixed number of horizons makes the state linear."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.metadata import PackedArray
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import SeriesLabels, align_axis
from cityahead.operators.timeseries.forecast_arrays import ForecastArrays
from cityahead.operators.timeseries.settings import Timeline


def select_horizons(prediction_length: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced horizons, from 1 to `prediction_length`."""
    horizons: Array = np.linspace(1, prediction_length, min(prediction_length, max_count))
    return horizons.round().astype(np.int64)


def get_horizon_groups(horizons: Array, prediction_length: int, group_count: int) -> Array:
    """Return which of `group_count` equal parts of `prediction_length` each of `horizons` is in."""
    return np.asarray((horizons - 1) * group_count // prediction_length)


class StoredForecasts(msgspec.Struct):
    """`PendingForecasts` as stored: the concatenated entries `FIRST_STEP:0`, `FIRST_STEP:1`, ..."""

    version: int
    steps: list[int]
    names: list[str]
    targets: list[str]
    values: PackedArray
    horizons: list[int] | None = None
    """None means every horizon from 1."""


class PendingForecasts(NamedTuple):
    """The forecasts of one batch of samples."""

    version: int
    steps: Array
    entities: list[str]
    targets: list[str]
    horizons: Array
    values: Array
    """[steps, horizons, fields, targets, entities], with NaN where there is no forecast."""
    entry_count: int = 1


class LabeledForecasts(NamedTuple):
    """The pairs of a step and a horizon in `pending` whose forecast step has a label."""

    pending: PendingForecasts
    label_rows: Array
    """[pairs]"""
    horizons: Array
    """[pairs]"""
    channel_indices: Array
    """[targets], in the channels of the labels."""
    fields: Array
    """[fields, pairs, targets, entities]"""
    actual: Array
    """[pairs, targets, entities]"""


class PendingForecastStore:
    """Keeps a batch of forecasts until its last step has closed."""

    def __init__(self, timeline: Timeline, state: StateManager, store_name: str) -> None:
        self._timeline, self._store, self._is_logged = timeline, state.open_store(store_name), state.is_logged
        entries: dict[int, list[bytes]] = {}
        for first_step, number in sorted(tuple(map(int, key.split(":"))) for key in self._store.values):
            entries.setdefault(first_step, []).append(self._store.values[f"{first_step}:{number}"])
        self._pending: dict[int, PendingForecasts] = {}
        for first_step, parts in entries.items():
            stored = msgspec.msgpack.decode(b"".join(parts), type=StoredForecasts)
            steps, values = np.array(stored.steps), stored.values.unpack()
            horizons = np.array(stored.horizons or range(1, values.shape[1] + 1))
            self._pending[first_step] = PendingForecasts(
                stored.version, steps, stored.names, stored.targets, horizons, values, len(parts)
            )

    def add_forecasts(
        self, version: int, forecasts: ForecastArrays, horizons: Array, fields: Sequence[Array]
    ) -> None:
        """Keep `fields`, each [rows of `forecasts`, `horizons`]."""
        steps, step_indices = np.unique(self._timeline.get_steps(forecasts.times_ms), return_inverse=True)
        entities, targets = forecasts.entities.dictionary_encode(), forecasts.channels.dictionary_encode()
        names, target_names = entities.dictionary.to_pylist(), targets.dictionary.to_pylist()
        shape = (len(steps), len(horizons), len(fields), len(target_names), len(names))
        values = np.full(shape, np.nan, np.float32)
        values[step_indices, :, :, targets.indices.to_numpy(), entities.indices.to_numpy()] = np.stack(
            fields, -1, dtype=np.float32
        )
        first_step = int(steps[0])
        # Steps only repeat after a reset of the watermark.
        self._delete_entries(
            [key for key, pending in self._pending.items() if pending.steps[-1] >= first_step]
        )
        self._pending[first_step] = PendingForecasts(version, steps, names, target_names, horizons, values)
        if self._is_logged:
            stored = StoredForecasts(
                version,
                steps.tolist(),
                names,
                target_names,
                PackedArray.from_array(values),
                horizons.tolist(),
            )
            self._store.put(f"{first_step}:0", msgspec.msgpack.encode(stored))

    def join_labels(self, labels: SeriesLabels) -> list[LabeledForecasts]:
        """Return the forecasts of the steps of `labels`, and delete the batches that end with them."""
        labeled = list(self._find_labeled_forecasts(labels))
        self._delete_entries(
            [
                key
                for key, pending in self._pending.items()
                if pending.steps[-1] + pending.horizons[-1] <= labels.steps[-1]
            ]
        )
        return labeled

    def clear(self) -> None:
        """Delete every pending forecast."""
        self._delete_entries(list(self._pending))

    def _delete_entries(self, first_steps: list[int]) -> None:
        for first_step in first_steps:
            for number in range(self._pending.pop(first_step).entry_count):
                self._store.pop(f"{first_step}:{number}")

    def _find_labeled_forecasts(self, labels: SeriesLabels) -> Iterator[LabeledForecasts]:
        for pending in self._pending.values():
            forecast_steps = pending.steps[:, None] + pending.horizons
            label_rows = labels.steps.searchsorted(forecast_steps).clip(max=len(labels.steps) - 1)
            rows, columns = np.nonzero(labels.steps[label_rows] == forecast_steps)
            if not len(rows):
                continue
            channel_indices = np.array([labels.channels.index(target) for target in pending.targets])
            actual = align_axis(
                labels.values[..., channel_indices], 1, labels.entities, pending.entities
            ).transpose(0, 2, 1)
            label_rows = label_rows[rows, columns]
            yield LabeledForecasts(
                pending,
                label_rows,
                pending.horizons[columns],
                channel_indices,
                pending.values[rows, columns].swapaxes(0, 1),
                np.ascontiguousarray(actual)[label_rows],
            )
