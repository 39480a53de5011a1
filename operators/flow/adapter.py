"""Samples to ST-LLM's tensors, and the feature groups that explain a station's forecast."""

import numpy as np

from cityahead.operators.ablation import FeatureGroup, build_masked_rows
from cityahead.operators.events import Array
from cityahead.operators.flow.profiles import SlotCalendar
from cityahead.operators.flow.settings import Settings
from cityahead.operators.interfaces import InferenceFunction, Options, Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.adapter import FeatureGroups, TimeSeriesAdapter
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis
from cityahead.operators.timeseries.covariate_samples import CovariateSamples
from cityahead.operators.timeseries.factors import build_covariate_factor
from cityahead.operators.timeseries.messages import ForecastFactor

MAX_PEERS = 256
MAX_NAMED_PEERS = 5
STATION_AXES = {"values": 1, "mask": 1, "number": 0, "usual": 2}
"""In one row of each tensor."""


class FlowAdapter(TimeSeriesAdapter):
    """The default model attends to the `MAX_PEERS` busiest stations, so its cost is linear in the stations.

    GPT-2 attends to every station that has a value in its context.
    """

    def __init__(self, metadata: ModelMetadata, options: Options) -> None:
        super().__init__(metadata, options)
        self._calendar = SlotCalendar(metadata)
        self._is_paper_preset = metadata.convert_settings(Settings).preset == "paper"
        self._covariate_channels: list[str] = metadata.facts.get("outlook", [])

    def build_inputs(self, samples: SeriesSamples) -> Tensors:
        """Add the profiles `usual` [samples, steps, 4, stations, channels], and `calendar` [samples, 2].

        Each future covariate of the version is a further channel of `usual`: its value, its mask and zeros.
        `focus` lists the stations to forecast, `peers` those to attend to, and `sees` is the attention mask.
        """
        inputs, spec = super().build_inputs(samples), self.spec
        sample_count, station_count = inputs["number"].shape
        end = samples.context_rows.shape[1]
        rows = samples.covariate_rows[:, end - spec.context_length : end + spec.prediction_length]
        profiles = align_axis(samples.covariates, 3, samples.channels, spec.channels).take(rows, 0)
        profiles = profiles.reshape(sample_count, -1, 4, *profiles.shape[-2:])
        if self._covariate_channels:
            profiles = np.concatenate([profiles, self._build_covariates(samples)], -1)
        is_present = inputs["mask"].any(1).any(-1)
        peers = focus = np.tile(np.arange(station_count), (sample_count, 1))
        if station_count > MAX_PEERS:
            traffic = np.where(is_present, inputs["values"].sum(1).sum(-1), -1)
            peers = np.sort(np.argsort(-traffic, axis=1, kind="stable")[:, :MAX_PEERS])
        attention_mask = np.repeat(np.take_along_axis(is_present, peers, 1)[:, None], station_count, axis=1)
        attention_mask[np.arange(sample_count)[:, None], peers, np.arange(peers.shape[1])] = False
        weekly_slots = self._calendar.get_slots(samples.steps)[:, 0]
        return inputs | {
            "usual": profiles,
            "calendar": np.stack(np.divmod(weekly_slots, self._calendar.slots_per_day), 1),
            "focus": focus,
            "peers": peers,
            "sees": attention_mask.view(np.uint8),
        }

    def _build_covariates(self, samples: SeriesSamples) -> Array:
        assert isinstance(samples, CovariateSamples)
        values = samples.get_known_values(
            self._covariate_channels, self.spec.context_length, self.spec.prediction_length
        )
        zeros = np.zeros_like(values)
        return np.stack([np.nan_to_num(values), ~np.isnan(values), zeros, zeros], 2)

    async def ablate_groups(
        self, row: Tensors, step: int, names: list[str], entity: int, infer: InferenceFunction
    ) -> tuple[FeatureGroups, Array]:
        """A first request ranks the peers by attention, and a second one masks each group."""
        peers, visible = row["peers"], np.flatnonzero(row["sees"][entity])
        row = row | {"focus": np.array([entity]), "sees": row["sees"][entity : entity + 1]}
        if self._is_paper_preset:
            peers, visible = np.arange(len(names)), np.flatnonzero(row["mask"].any(0).any(-1))
            visible = visible[visible != entity]
        elif len(names) > len(peers):
            row = _select_stations(row, np.append(peers, entity))
            row |= {"focus": np.array([len(peers)]), "peers": np.arange(len(peers))}
        attention = (await infer({name: tensor[None] for name, tensor in row.items()}))["attention"][0]
        station = int(row["focus"][0])
        groups = self._build_station_groups(step, names[entity], row, station)
        ranked = visible[np.argsort(-attention[visible], kind="stable")]
        named_peers = [names[peer] for peer in peers[ranked[:MAX_NAMED_PEERS]]]
        peer_factors = [
            (ForecastFactor(kind="station", label=f"Flows at {name}", effect=0, entity=name), ranked[[rank]])
            for rank, name in enumerate(named_peers)
        ]
        if len(ranked) > MAX_NAMED_PEERS:
            factor = ForecastFactor(
                kind="network", label="The rest of the network", effect=0, besides=named_peers
            )
            peer_factors.append((factor, ranked[MAX_NAMED_PEERS:]))
        for factor, members in peer_factors:
            factor.weight = round(float(attention[members].sum()), 4)
            indices = {"mask": np.s_[:, members]} if self._is_paper_preset else {"sees": (0, members)}
            groups.append(FeatureGroup(factor, indices))
        if self._is_paper_preset:
            return groups, (await infer(build_masked_rows(row, groups)))["forecast"][:, 0]
        return groups, (await infer(_build_masked_copies(row, station, groups)))["forecast"][0]

    def _build_station_groups(self, step: int, name: str, row: Tensors, station: int) -> FeatureGroups:
        length = self.spec.context_length
        split = length - max(1, length // 4)
        groups = [
            FeatureGroup(
                self._build_span_factor(step, name, span, kind),
                {"mask": np.s_[span.start : span.stop, station]},
            )
            for kind, span in (("recent", range(split, length)), ("earlier", range(split)))
            if self._is_span_removable(row["mask"][:, station], span)
        ]
        channel_count, usual = len(self.spec.channels), row["usual"][:, :, station]
        if not self._is_paper_preset and usual[..., :channel_count].any():
            factor = ForecastFactor(kind="profile", label=f"What is usual at {name} at this time", effect=0)
            groups.append(FeatureGroup(factor, {"usual": np.s_[:, :, station, :channel_count]}))
        for index, channel in enumerate(self._covariate_channels, start=channel_count):
            if usual[..., index].any():
                groups.append(
                    FeatureGroup(build_covariate_factor(channel), {"usual": np.s_[:, :, station, index]})
                )
        return groups


def _select_stations(row: Tensors, stations: Array) -> Tensors:
    return row | {name: row[name].take(stations, axis) for name, axis in STATION_AXES.items()}


def _build_masked_copies(row: Tensors, station: int, groups: FeatureGroups) -> Tensors:
    """Return one row with an unchanged copy of `station` and a masked copy per group, with shared peers."""
    station_count, copy_count = len(row["number"]), len(groups) + 1
    row = _select_stations(row, np.append(np.arange(station_count), [station] * copy_count))
    row |= {"focus": station_count + np.arange(copy_count), "sees": row["sees"].repeat(copy_count, 0)}
    for copy, group in enumerate(groups, start=1):
        for name, index in group.mask_indices.items():
            axis, position = (0, copy) if name == "sees" else (STATION_AXES[name], station_count + copy)
            row[name][(*index[:axis], position, *index[axis + 1 :])] = 0
    return {name: tensor[None] for name, tensor in row.items()}
