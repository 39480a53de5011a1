"""Samples to GeoMAN's tensors, and the feature groups that explain a sensor's forecast."""

from typing import Any

import numpy as np

from cityahead.operators.ablation import FeatureGroup, build_masked_rows
from cityahead.operators.calendar import Calendar
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.interfaces import InferenceFunction, Options, Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.adapter import FeatureGroups, TimeSeriesAdapter
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis
from cityahead.operators.timeseries.factors import build_covariate_factor, format_channel
from cityahead.operators.timeseries.messages import ForecastFactor

SENSOR_AXES = {"values": 1, "mask": 1, "number": 0, "identity": 0, "outlook": 1, "outlook_mask": 1}
"""In one row of each tensor."""


class SensorAdapter(TimeSeriesAdapter):
    def __init__(self, metadata: ModelMetadata, options: Options) -> None:
        super().__init__(metadata, options)
        self._calendar, self._neighbours = Calendar(metadata), metadata.arrays["neighbours"].unpack()
        self._covariate_channels: list[str] = metadata.facts["outlook"]

    def _find_neighbours(self, model_indices: Array) -> Array:
        """Return [sensors, 1 + k]: a sensor's index, then its neighbours'. Its own replaces an absent one."""
        sensors, sample_indices = np.arange(len(model_indices))[:, None], np.full(len(self._neighbours), -1)
        sample_indices[model_indices] = sensors[:, 0]
        sample_indices[0] = -1
        neighbours = sample_indices[self._neighbours[model_indices]]
        return np.hstack([sensors, np.where(neighbours < 0, sensors, neighbours)])

    def build_inputs(self, samples: SeriesSamples) -> Tensors:
        """Add `identity`, `neighbours`, `calendar` [samples, prediction_length, 5] and the future covariates.

        These are `outlook` and `outlook_mask` [samples, prediction_length, sensors, at least 1 channel].
        """
        inputs, length = super().build_inputs(samples), self.spec.prediction_length
        covariates = align_axis(
            samples.covariates[:, :length], 3, samples.channels, self._covariate_channels or [""]
        )
        is_valid = ~np.isnan(covariates)
        local = self._calendar.to_local_time(
            self.timeline.get_start_times(samples.steps[:, None] + np.arange(1, length + 1))
        )
        angle = local % DAY_MS * (2 * np.pi / DAY_MS)
        harmonics = [function(order * angle) for order in (1, 2) for function in (np.sin, np.cos)]
        return inputs | {
            "identity": np.ones(inputs["number"].shape, np.uint8),
            "neighbours": np.tile(self._find_neighbours(inputs["number"][0]), (len(samples), 1, 1)),
            "calendar": np.stack([*harmonics, self._calendar.is_workday(local) - 0.5], -1, dtype=np.float32),
            "outlook": np.where(is_valid, covariates, 0)[samples.covariate_rows],
            "outlook_mask": is_valid.view(np.uint8)[samples.covariate_rows],
        }

    async def ablate_groups(
        self, row: Tensors, step: int, names: list[str], entity: int, infer: InferenceFunction
    ) -> tuple[FeatureGroups, Array]:
        """The requests hold only the sensor and its neighbours, since its forecast depends on no others."""
        sensors = row["neighbours"][entity]
        row = _select_sensors(row, sensors)
        row["neighbours"] = np.where(sensors == entity, 0, np.arange(len(sensors)))[None]
        external_groups = self._build_external_groups(row)
        outputs = await infer(build_masked_rows(row, external_groups))
        unchanged, *external_forecasts = outputs["forecast"][:, 0]
        groups = self._build_reading_groups(
            step, row, [names[index] for index in sensors], outputs["attention"][0]
        )
        forecasts = (await infer(_build_masked_copies(row, groups)))["forecast"][0] if groups else []
        return groups + external_groups, np.array([unchanged, *forecasts, *external_forecasts])

    def _build_reading_groups(
        self, step: int, row: Tensors, names: list[str], attention: Array
    ) -> FeatureGroups:
        """The explained sensor is the first. `attention` lists the channels, the neighbours and the steps."""
        channels, length, mask = self.spec.channels, self.spec.context_length, row["mask"][:, 0]
        channel_weights, neighbour_weights, step_weights = np.split(
            attention, np.cumsum([len(channels), len(names) - 1])
        )
        groups: FeatureGroups = []

        def add_group(factor: ForecastFactor, index: Any, weights: Array) -> None:
            factor.weight = round(float(weights.sum()), 4)
            groups.append(FeatureGroup(factor, {"mask": index}))

        explained_index = next(target for target in self.spec.target_indices if mask[:, target].any())
        for index, channel in enumerate(channels):
            if mask[:, index].any() and index != explained_index:
                label = f"{format_channel(channel)} at {names[0]}"
                factor = ForecastFactor(kind="channel", label=label, effect=0, reading=channel)
                add_group(factor, np.s_[:, 0, index], channel_weights[index])
        subject = format_channel(channels[0]) if len(channels) == 1 else "Readings"
        for index in np.flatnonzero(row["neighbours"][0] * row["mask"].any((0, 2))).tolist():
            factor = ForecastFactor(
                kind="sensor", label=f"{subject} at {names[index]}", effect=0, entity=names[index]
            )
            add_group(factor, np.s_[:, index], neighbour_weights[index - 1])
        boundaries = sorted({0, *(length - max(1, length // divisor) for divisor in (2, 4, 8)), length})
        for span in map(range, boundaries, boundaries[1:]):
            if self._is_span_removable(mask, span):
                steps = slice(span.start, span.stop)
                add_group(
                    self._build_span_factor(step, names[0], span, "span"), (steps, 0), step_weights[steps]
                )
        return groups

    def _build_external_groups(self, row: Tensors) -> FeatureGroups:
        groups = []
        for index, channel in enumerate(self._covariate_channels):
            if row["outlook_mask"][:, 0, index].any():
                groups.append(
                    FeatureGroup(build_covariate_factor(channel), {"outlook_mask": np.s_[..., index]})
                )
        factor = ForecastFactor(kind="time", label="The time and the day", effect=0)
        groups.append(FeatureGroup(factor, {"calendar": ...}))
        if row["number"][0]:
            factor = ForecastFactor(kind="site", label="The site itself", effect=0)
            groups.append(FeatureGroup(factor, {"identity": 0}))
        return groups


def _select_sensors(row: Tensors, sensors: Array) -> Tensors:
    return row | {name: row[name].take(sensors, axis) for name, axis in SENSOR_AXES.items()}


def _build_masked_copies(row: Tensors, groups: FeatureGroups) -> Tensors:
    """Return one row with a forecast per group. Each masks a copy of one sensor and shares the others."""
    sensor_count, masked = len(row["number"]), np.array([group.mask_indices["mask"][1] for group in groups])
    row, copies = (
        _select_sensors(row, np.append(np.arange(sensor_count), masked)),
        sensor_count + np.arange(len(groups)),
    )
    for copy, group in zip(copies.tolist(), groups, strict=True):
        steps, _, *channel = group.mask_indices["mask"]
        row["mask"][(steps, copy, *channel)] = 0
    row["neighbours"] = np.where(row["neighbours"] == masked[:, None], copies[:, None], row["neighbours"])
    return {name: tensor[None] for name, tensor in row.items()}
