"""Training samples for the flow networks: every step, for a sample of the stations."""

from collections.abc import Iterator

import numpy as np
import torch

from cityahead.errors import CityaheadError
from cityahead.operators.flow.adapter import FlowAdapter
from cityahead.operators.flow.profiles import SlotCalendar
from cityahead.operators.flow.settings import Settings
from cityahead.operators.flow.windows import FlowWindows
from cityahead.operators.interfaces import Options, Tensors
from cityahead.operators.state.store import StateManager
from cityahead.training.flow.augmentation import LeaveOutProfileAugmentation
from cityahead.training.flow.gpt2 import PaperSTLLM
from cityahead.training.flow.network import Config, SmallSTLLM
from cityahead.training.task import TrainingConfig, TrainingSchedule
from cityahead.training.timeseries.metadata import build_metadata
from cityahead.training.timeseries.task import MAX_MINUTES, TimeSeriesTask, apply_random_masking

BATCH_FORECASTS = 1024
SAMPLED_STATIONS = 64
MAX_UPDATES = 3500
MAX_EPOCHS = 40
AVERAGING_FRACTION = 0.08
MAX_AUGMENTED_DAYS = 28
COVARIATE_MASK_RATE = 0.05
AUGMENTED_FRACTION = 0.85
"""The other samples keep profiles with few values, like those of a new station."""


class FlowTask(TimeSeriesTask):
    dynamic_axes = {  # noqa: RUF012
        "values": {2: "stations"},
        "mask": {2: "stations"},
        "number": {1: "stations"},
        "usual": {3: "stations"},
        "focus": {1: "focus"},
        "peers": {1: "peers"},
        "sees": {1: "focus", 2: "peers"},
    }

    def __init__(self, request: TrainingConfig) -> None:
        if request.events is None:
            raise CityaheadError("training the flow model needs a recording")
        self.metadata = metadata = build_metadata(request, request.events, "station")
        settings = metadata.convert_settings(Settings)
        self.mask_zeros, self._is_paper_preset = settings.mask_zeros, settings.preset == "paper"
        covariates = metadata.facts["outlook"]
        if covariates and self._is_paper_preset:
            raise CityaheadError(
                f"the recording has events with `issued` for {covariates[0]!r}, which preset=paper cannot "
                "read: leave them out, or use the default preset"
            )
        self.adapter = FlowAdapter(metadata, Options())
        self.adapter.repairer.should_detect_faults = False
        windows = FlowWindows(metadata, StateManager(is_logged=False), Options())
        self.collect_samples(request, request.events, windows)
        np.nan_to_num(self.dataset.covariates, copy=False)  # A station without events has an empty profile.
        windows.evict_steps(int(self.steps[-1]) + 1)
        metadata.arrays = {"profiles": windows.pack_profiles()}
        first_step, last_step = self.dataset.steps[self.training_rows[[0, -1]]]
        self._augmentation = None
        if last_step - first_step < MAX_AUGMENTED_DAYS * windows.timeline.steps_per_day:
            steps = self.steps[: len(self.training_history)]
            self._augmentation = LeaveOutProfileAugmentation(metadata, steps, self.training_history)
        self.loss_scales = np.ones((len(metadata.stations) + 1, len(settings.targets)))
        observed = [name for name in metadata.channels if name not in metadata.facts["unobserved"]]
        config = Config(
            stations=len(metadata.stations),
            channels=len(observed),
            targets=list(map(observed.index, settings.targets)),
            window=settings.window,
            horizon=settings.horizon,
            slots=SlotCalendar(metadata).slots_per_day,
            blocks=settings.blocks or (6 if self._is_paper_preset else 2),
            without=list(settings.without),
            covariates=len(covariates),
            observed=list(map(metadata.channels.index, observed)) if covariates else None,
            whole=not (self.training_history % 1 > 0).any(),
        )
        self.network = (
            self._build_gpt2(config, settings, request) if self._is_paper_preset else SmallSTLLM(config)
        )
        if isinstance(self.network, SmallSTLLM) and self.network.effect:
            self.network.effect.scales.copy_(torch.tensor(self.compute_covariate_scales(request.events)))
        self.load_initial_weights(request)
        self.averaging_fraction = 0 if self._is_paper_preset else AVERAGING_FRACTION
        self._station_count = min(len(metadata.stations), 1024 if self._is_paper_preset else SAMPLED_STATIONS)
        self._batch_size = max(
            1, BATCH_FORECASTS // (2 if self._is_paper_preset else 1) // self._station_count
        )
        updates = int(np.clip(MAX_EPOCHS * len(self.training_rows) / self._batch_size, 200, MAX_UPDATES))
        self.schedule = TrainingSchedule(
            settings.updates or updates,
            MAX_MINUTES,
            learning_rate=1e-3 if self._is_paper_preset else 3e-3,
            weight_decay=0.6,
            validations=2 if self._is_paper_preset else 3,
        )
        if self._is_paper_preset:
            self.validation_rows = self.validation_rows[:: -(-len(self.validation_rows) // 24)]

    def _build_gpt2(self, config: Config, settings: Settings, request: TrainingConfig) -> PaperSTLLM:
        counts = self.training_history.reshape(-1, config.channels)
        centre, scale = (np.nan_to_num(moment(counts, 0)) for moment in (np.nanmean, np.nanstd))
        network = PaperSTLLM(config, settings.unfrozen, torch.tensor(centre), torch.tensor(scale + 1e-3))
        network.load_pretrained(settings.gpt2)
        return network

    def batches(self, rng: np.random.Generator) -> Iterator[Tensors]:
        """Yield batches with a random subset of the stations and random masking."""
        names = self.metadata.stations
        for samples in self.draw_samples(rng, self._batch_size):
            stations = np.sort(rng.permutation(len(names))[: self._station_count])
            batch = self.build_batch(samples.select_entities([names[station] for station in stations]))
            all_profiles, covariates = np.split(batch["usual"], [len(self.metadata.channels)], -1)
            covariates *= rng.random((len(samples), 1, 1, 1, covariates.shape[-1])) > COVARIATE_MASK_RATE
            covariates *= rng.random((len(samples), 1, 1, 1, 1)) > COVARIATE_MASK_RATE
            for step, profiles in zip(samples.steps.tolist(), all_profiles, strict=True):
                if self._augmentation and rng.random() < AUGMENTED_FRACTION:
                    self._augmentation.augment_profiles(profiles, step, batch["number"][0])
            shape = batch["number"].shape
            apply_random_masking(batch["mask"], rng, rate=0.04)
            batch["number"] *= (rng.random(shape) > 0.1) & (rng.random((len(samples), 1)) > 0.02)
            all_profiles *= rng.random(shape)[:, None, None, :, None] > 0.015
            batch["sees"] &= np.take_along_axis(batch["mask"].any(1).any(-1), batch["peers"], 1)[:, None]
            sparse_rows = np.nonzero(rng.random(shape) < 0.03)
            batch["sees"][sparse_rows] &= rng.random(batch["sees"][sparse_rows].shape) < 5 / shape[1]
            yield self.zero_unpublished_weights(batch)


TASK = FlowTask
