"""The samples and labels of a time series job. NaN is a missing value."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.history import HistorySnapshot


def align_axis(values: Array, axis: int, names: list[str], required_names: list[str]) -> Array:
    """Reorder `axis` of `values` from `names` to `required_names`, with NaN for a name that is absent."""
    if names == required_names:
        return values
    indices = {name: index for index, name in enumerate(names)}
    if not indices.keys() >= set(required_names):
        values = np.insert(values, len(names), np.nan, axis)
    return values.take([indices.get(name, -1) for name in required_names], axis)


def find_observed_entities(values: Array) -> Array:
    """Return the indices of the entities that have a value in `values` [steps, entities, channels]."""
    return np.flatnonzero(~np.isnan(np.fmax.reduce(values, axis=0)).all(1))


@dataclass(frozen=True, eq=False)
class SeriesSamples:
    """One sample per closed step, with all `entities`. Samples share rows of `values` and `covariates`."""

    steps: Array
    times: Array
    entities: list[str]
    """Sorted. An entity may have no value in a sample's context."""
    channels: list[str]
    values: Array
    """[rows, entities, channels]"""
    context_rows: Array
    """[samples, context steps]: rows of `values`, oldest first."""
    covariates: Array
    """[rows, features, entities, channels]: profiles for `flow`, and future covariates for `sensor`."""
    covariate_rows: Array
    """[samples, ...]: rows of `covariates`."""
    conflicts: dict[int, set[str]]
    """By step: the entities of which a repeat replaced a value by a different one."""
    history: HistorySnapshot
    keys: None = None

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def is_conflicting(self) -> Array:
        """`conflicts` as a mask [rows of `values`, entities]."""
        mask = np.zeros(self.values.shape[:2], bool)
        context_steps = self.steps[:, None] + np.arange(1 - self.context_rows.shape[1], 1)
        for step, names in self.conflicts.items():
            mask[self.context_rows[context_steps == step]] = [name in names for name in self.entities]
        return mask

    def get_history(self, index: int, entities: slice = slice(None)) -> Array:
        """Return [steps, entities, channels] of consecutive steps, the last of which is sample `index`.

        It has up to `history.length` steps, and starts with the first that has a value, or with the context.
        """
        context, end_step = self.values[self.context_rows[index], entities], int(self.steps[index]) + 1
        earlier = self.history.read_steps(
            end_step - self.history.length, end_step - len(context), self.entities[entities], context.shape[2]
        )
        is_observed = np.append(~np.isnan(earlier).all((1, 2)), True)
        return np.concatenate([earlier[is_observed.argmax() :], context])

    def take(self, rows: Array) -> Self:
        """Return a copy of the samples at `rows`, which holds only the data that they refer to."""
        value_rows, context_rows = np.unique(self.context_rows[rows], return_inverse=True)
        used_rows, covariate_rows = np.unique(self.covariate_rows[rows], return_inverse=True)
        return replace(
            self,
            steps=self.steps[rows],
            times=self.times[rows],
            values=self.values[value_rows],
            context_rows=context_rows.reshape(len(rows), -1),
            covariates=self.covariates[used_rows],
            covariate_rows=covariate_rows.reshape(len(rows), *self.covariate_rows.shape[1:]),
        )

    def select_entities(self, entities: list[str]) -> Self:
        """Return the same samples for `entities`, with NaN for those that they lack."""
        return replace(
            self,
            entities=entities,
            values=align_axis(self.values, 1, self.entities, entities),
            covariates=align_axis(self.covariates, 2, self.entities, entities),
        )


@dataclass(frozen=True)
class SeriesLabels:
    """The values of `steps` at the time when they closed."""

    steps: Array
    entities: list[str]
    channels: list[str]
    values: Array
    """[steps, entities, channels]"""
