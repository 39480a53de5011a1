"""Builds `Forecast` messages from the quantiles of any time series model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cityahead.operators.columns import (
    build_lists,
    build_maps,
    build_messages,
    build_prediction_ids,
    build_row_lists,
    format_times,
)
from cityahead.operators.events import Array
from cityahead.operators.interfaces import Options
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis
from cityahead.operators.timeseries.covariate_samples import find_closures
from cityahead.operators.timeseries.messages import Forecast
from cityahead.operators.timeseries.quantiles import interpolate_quantiles
from cityahead.operators.timeseries.reference import ReferenceReader
from cityahead.operators.timeseries.repair import ContextRepairer
from cityahead.operators.timeseries.settings import DEFAULT_QUANTILE_LEVELS, ForecastSpec


def round_values(values: Array, magnitudes: Array) -> Array:
    """Round `values` to two decimals, or to four significant digits of `magnitudes` if that is finer."""
    decimals = 3 - np.floor(np.log10(np.clip(np.abs(magnitudes), 1e-12, 10)))
    scale = 10 ** decimals.astype(np.float64)
    result: Array = values * scale
    np.rint(result, out=result)
    result /= scale
    return result


def round_quantiles(quantiles: Array, horizon_axis: int) -> Array:
    """Round [low, median, high and others, ...] by the magnitude at the end of `horizon_axis`."""
    low, median, high = quantiles[:3].take([-1], horizon_axis)
    return round_values(quantiles, high - low + np.abs(median))


class ForecastBuilder:
    """Makes one prediction per sample and entity, with the targets that have a value in the context."""

    def __init__(self, metadata: ModelMetadata, options: Options) -> None:
        self._metadata, self._options = metadata, options
        self._spec, self.repairer = ForecastSpec.from_metadata(metadata), ContextRepairer(metadata)
        unobserved = metadata.facts.get("unobserved", [])
        self._observed_channels = [name for name in metadata.channels if name not in unobserved]

    def find_series(self, samples: SeriesSamples, targets: list[str]) -> Array:
        """Return [samples, entities, targets]: which series get a forecast."""
        is_observed = ~np.isnan(align_axis(samples.values, 2, samples.channels, targets))
        return np.asarray(is_observed[samples.context_rows[:, -self._spec.context_length :]].any(axis=1))

    def build_messages(
        self, samples: SeriesSamples, targets: list[str], quantiles: Array, levels: Sequence[float]
    ) -> pa.RecordBatch:
        """Return the predictions, in the order of `np.nonzero(find_series(samples, targets).any(-1))`.

        `quantiles` is [samples, entities, targets, levels, horizon], at the increasing `levels`. It is read
        only for the series of `find_series`.
        """
        has_series, target_names = self.find_series(samples, targets), pa.array(targets, pa.string())
        rows, entities = np.nonzero(has_series.any(axis=-1))
        series, has_target = np.nonzero(has_series), has_series[rows, entities]
        published = self._select_levels(quantiles[series][..., : self._options.prediction_length], levels)
        self._clip_negative_values(published, samples, targets, series)
        published = round_quantiles(published, -1)
        is_closed = find_closures(samples, self._spec.context_length, published.shape[-1])
        if is_closed.any():
            published[:, is_closed[series[0], self._spec.context_length :, series[1]]] = 0
        newest = align_axis(samples.values[samples.context_rows[:, -1]], 2, samples.channels, targets)
        context_rows = samples.context_rows[:, -self._spec.context_length :]
        flags: dict[str, Any] = self.repairer.repair_contexts(samples).flags | {
            "stale": (has_series & np.isnan(newest)).any(axis=-1),
            "conflicting": samples.is_conflicting[context_rows].any(axis=1),
            "closed": is_closed.any(axis=1),
        }
        names = pa.array(samples.entities, pa.string()).take(entities)
        return build_messages(
            Forecast,
            id=build_prediction_ids(self._metadata.job, names, samples.times[rows]),
            job=self._metadata.job,
            entity=names,
            time=format_times(samples.times).take(rows),
            version=self._metadata.version,
            coverage=self._compute_coverage(samples, targets)[rows, entities],
            step=self._metadata.step_ms // 1000,
            observed=_build_observed_maps(target_names, newest[rows, entities]),
            quality=_build_flag_lists({name: is_set[rows, entities] for name, is_set in flags.items()}),
            **self._build_forecast_maps(published, target_names.take(series[2]), has_target.sum(1)),
        )

    def _compute_coverage(self, samples: SeriesSamples, targets: list[str]) -> Array:
        """Return [samples, entities]: the fraction of the context's values that are valid."""
        counts = self.repairer.repair_contexts(samples).valid_counts
        counts = align_axis(counts, 2, samples.channels, self._observed_channels or targets)
        return np.asarray(np.nan_to_num(counts).mean(2) / self._spec.context_length).round(4)

    def _build_forecast_maps(
        self, published: Array, channels: pa.StringArray, channel_counts: Array
    ) -> dict[str, pa.MapArray]:
        """Return the fields of `published` [levels, series, horizon]. Rows have `channel_counts` series."""
        columns = dict(zip(("low", "forecast", "high"), map(build_row_lists, published[:3]), strict=True))
        if self._options.quantile_levels:
            columns["quantiles"] = self._build_level_maps(published[3:])
        return {name: build_maps(channels, column, channel_counts) for name, column in columns.items()}

    def _clip_negative_values(
        self, published: Array, samples: SeriesSamples, targets: list[str], series: tuple[Array, ...]
    ) -> None:
        """Raise `published` [levels, series, horizon] to 0 for the channels that have never been negative."""
        sample_rows, _, target_indices = series
        is_doubtful = np.zeros((len(samples), len(targets)), bool)
        is_signed = is_doubtful | np.isin(targets, self._metadata.facts.get("signed_channels", []))
        if not self.repairer.is_count:
            is_negative, reader = (published < 0).any((0, 2)), ReferenceReader(samples)
            is_doubtful[sample_rows[is_negative], target_indices[is_negative]] = True
            for sample, target in np.argwhere(is_doubtful & ~is_signed).tolist():
                _, values = reader.read_channel(sample, samples.channels.index(targets[target]))
                is_signed[sample, target] = (values < 0).any()
        np.maximum(
            published, np.where(is_signed[sample_rows, target_indices], -np.inf, 0)[:, None], out=published
        )

    def _select_levels(self, quantiles: Array, levels: Sequence[float]) -> Array:
        """From [series, levels, horizon] to [(low, median, high, *quantile_levels), series, horizon]."""
        return np.stack(
            [
                quantiles[:, levels.index(level)]
                if level in levels
                else interpolate_quantiles(quantiles.swapaxes(1, 2), levels, [level])[..., 0]
                for level in (*DEFAULT_QUANTILE_LEVELS, *self._options.quantile_levels)
            ]
        )

    def _build_level_maps(self, quantiles: Array) -> pa.MapArray:
        """Return one map per series of `quantiles` [quantile_levels, series, horizon], keyed by level."""
        level_count, series_count, horizon = quantiles.shape
        keys = pa.array(list(map(str, self._options.quantile_levels)))
        return build_maps(
            keys.take(np.tile(np.arange(level_count), series_count)),
            build_row_lists(quantiles.swapaxes(0, 1).reshape(-1, horizon)),
            np.full(series_count, level_count),
        )


def _build_observed_maps(channels: pa.StringArray, values: Array) -> pa.MapArray:
    """Return a map for each row of `values` [rows, channels], with null for NaN."""
    row_count, channel_count = values.shape
    return build_maps(
        channels.take(np.tile(np.arange(channel_count), row_count)),
        pa.array(round_values(values, values).ravel(), mask=np.isnan(values).ravel()),
        np.full(row_count, channel_count),
    )


def _build_flag_lists(flags: dict[str, Array]) -> pa.ListArray:
    """Return for each row the names of `flags` whose boolean column is set."""
    is_set = np.stack(list(flags.values()), 1)
    return build_lists(pa.array(list(flags)).take(np.nonzero(is_set)[1]), is_set.sum(1))
