"""Training samples for GeoMAN: every step, for every sensor or a sample of them."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Options, Tensors
from cityahead.operators.metadata import PackedArray
from cityahead.operators.sensor.adapter import SensorAdapter
from cityahead.operators.sensor.settings import Settings
from cityahead.operators.sensor.windows import SensorWindows
from cityahead.operators.state.store import StateManager
from cityahead.training.sensor.network import GeoMAN
from cityahead.training.sensor.recurrent import Config
from cityahead.training.sensor.sites import Scales, SiteTables
from cityahead.training.task import TrainingConfig, TrainingSchedule
from cityahead.training.timeseries.metadata import build_metadata
from cityahead.training.timeseries.task import MAX_MINUTES, TimeSeriesTask, apply_random_masking

BATCH_FORECASTS = 384
SAMPLED_SENSORS = 96
MAX_UPDATES = 10_000
MAX_EPOCHS = 15
CHANNEL_MASK_RATE = 0.2
AVERAGING_FRACTION = 0.15


class SensorTask(TimeSeriesTask):
    dynamic_axes = {  # noqa: RUF012
        **{name: {2: "sensors"} for name in ("values", "mask", "outlook", "outlook_mask")},
        **{name: {1: "sensors"} for name in ("number", "identity")},
        "neighbours": {1: "focus"},
    }

    def __init__(self, request: TrainingConfig) -> None:
        if request.events is None:
            raise CityaheadError("training the sensor model needs a recording")
        events, given_settings = request.events, request.metadata.settings
        self._is_paper_preset = given_settings["preset"] == "paper"
        given_settings["window"] = given_settings["window"] or (12 if self._is_paper_preset else 24)
        self.metadata = metadata = build_metadata(request, events, "sensor")
        settings = metadata.convert_settings(Settings)
        windows = SensorWindows(metadata, StateManager(is_logged=False), Options())
        self.collect_samples(request, events, windows)
        is_signed = (self.history < 0).any((0, 1))
        metadata.facts["signed_channels"] = np.array(metadata.channels)[is_signed].tolist()
        targets = [metadata.channels.index(name) for name in settings.targets]
        series = self.training_history[..., targets[0]]
        sites = SiteTables.from_sites(request.sites, metadata.stations, series, settings.neighbours)
        if request.sites is None and request.init and request.init_metadata:
            sites = sites.inherit_sites(metadata.stations, request.init, request.init_metadata)
        metadata.arrays = {"neighbours": PackedArray.from_array(sites.neighbours)}
        self.adapter = SensorAdapter(metadata, Options())
        self.adapter.repairer.should_detect_faults = False
        scales = Scales.from_history(self.training_history)
        self.loss_scales = np.where(scales.spread > 0, scales.spread, np.inf)[:, targets]
        if np.isinf(self.loss_scales).all():
            raise CityaheadError(
                "no sensor has a target with 24 readings that vary, before the validation period"
            )
        config = Config(
            paper=self._is_paper_preset,
            targets=targets,
            window=settings.window or 0,
            horizon=settings.horizon,
            without=list(settings.without),
            scales=scales,
            pairs=sites.pairs,
            static=sites.static,
            outlook=self.compute_covariate_scales(events),
        )
        self.network = GeoMAN(config)
        self.load_initial_weights(request)
        self.averaging_fraction = 0 if self._is_paper_preset else AVERAGING_FRACTION
        self._batch_size = BATCH_FORECASTS // min(len(metadata.stations), SAMPLED_SENSORS)
        forecasts_per_epoch = len(self.training_rows) * len(metadata.stations)
        suggested = int(np.clip(MAX_EPOCHS * forecasts_per_epoch / BATCH_FORECASTS, 200, MAX_UPDATES))
        updates = settings.updates or suggested
        # A shorter schedule needs a higher learning rate.
        rate = 3e-3 if self._is_paper_preset else float(np.clip(0.2 / updates**0.5, 3e-3, 1e-2))
        self.schedule = TrainingSchedule(
            updates,
            MAX_MINUTES,
            learning_rate=rate,
            weight_decay=0.3,
            validations=3,
            muon=not self._is_paper_preset,
        )

    def compute_median_loss(self, error: Tensor) -> Tensor:
        """The paper's preset minimises the squared error."""
        return error.square() if self._is_paper_preset else error.abs()

    def batches(self, rng: np.random.Generator) -> Iterator[Tensors]:
        """Yield batches with random masking, spikes and unknown sensors."""
        for samples in self.draw_samples(rng, self._batch_size):
            batch = self.build_batch(samples)
            sample_count, sensor_count = batch["number"].shape
            apply_random_masking(batch["mask"], rng, rate=0.05)
            batch["mask"] &= rng.random((sample_count, 1, sensor_count, len(self.metadata.channels))) > 0.02
            is_masked = rng.random((sample_count, 1, 1, len(self.metadata.channels))) < CHANNEL_MASK_RATE
            is_masked[..., self.adapter.spec.target_indices] = False
            batch["mask"] &= ~is_masked
            self.zero_unpublished_weights(batch)
            # Spikes train the forecasts of a sensor's neighbours to be robust to them.
            rows, sensors = np.nonzero(rng.random((sample_count, sensor_count)) < 0.005)
            steps = -rng.geometric(0.3, len(rows)).clip(max=batch["values"].shape[1])
            batch["values"][
                rows, steps, sensors, rng.integers(len(self.metadata.channels), size=len(rows))
            ] = 1e9
            batch["weight"][rows, sensors] = 0
            is_unknown = rng.random((sample_count, sensor_count)) < 0.03
            batch["number"][is_unknown] = 0
            batch["neighbours"][is_unknown] = batch["neighbours"][is_unknown][:, :1]
            batch["identity"] &= rng.random((sample_count, sensor_count)) > 0.03
            batch["calendar"] *= rng.random((sample_count, 1, 1)) > 0.03
            batch["outlook_mask"] &= rng.random((sample_count, 1, 1, batch["outlook"].shape[-1])) > 0.1
            if sensor_count > SAMPLED_SENSORS:
                selected = rng.permutation(sensor_count)[:SAMPLED_SENSORS]
                batch |= {name: batch[name][:, selected] for name in ("neighbours", "label", "weight")}
            yield batch


TASK = SensorTask
