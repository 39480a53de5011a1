"""Training for a time series job: samples come from the serving windows, and later steps are the labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Tensors
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.timeseries.adapter import TimeSeriesAdapter
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.operators.timeseries.covariate_samples import CLOSED, CovariateSamples, find_closures
from cityahead.operators.timeseries.covariates import is_future_covariate
from cityahead.operators.timeseries.windows import TimeSeriesWindows
from cityahead.training.task import Batch, TrainingConfig, TrainingTask
from cityahead.training.timeseries.layers import QuantileNetwork

VALIDATION_FRACTION = 0.15
VALIDATION_FORECASTS = 40_000
VALIDATION_VALUES = 2_000_000
BATCH_EVENTS = 2_000_000
COVERAGE = 0.8
MAX_MINUTES = 13


def select_precision(tensor: Tensor) -> torch.autocast:
    """Return a context that uses bfloat16 if the device of `tensor` supports it."""
    is_cpu = tensor.device.type == "cpu"
    is_native = torch.cpu._is_avx512_bf16_supported() if is_cpu else torch.cuda.is_bf16_supported(False)
    return torch.autocast(tensor.device.type, torch.bfloat16, enabled=is_native)


def _concatenate_samples(batches: list[SeriesSamples], entities: list[str]) -> SeriesSamples:
    batches = [batch.select_entities(entities) for batch in batches]
    names = [
        name
        for name in ("steps", "times", "values", "covariates", "known_values")
        if hasattr(batches[0], name)
    ]
    arrays = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names}
    for name, table in (("context_rows", "values"), ("covariate_rows", "covariates")):
        offsets = np.cumsum([0, *(len(getattr(batch, table)) for batch in batches[:-1])])
        arrays[name] = np.concatenate(
            [getattr(batch, name) + offset for batch, offset in zip(batches, offsets, strict=True)]
        )
    return replace(batches[0], **arrays)  # type: ignore[arg-type]


def apply_random_masking(mask: Array, rng: np.random.Generator, rate: float) -> None:
    """Clear spans, entities, channels and single values of `mask`, as outages and explanations do."""
    sample_count, length, entity_count, channel_count = mask.shape
    steps, entity_weight_names, by_sample = (
        np.arange(length)[:, None],
        (sample_count, 1, entity_count),
        (sample_count, 1, 1),
    )
    bounds = rng.integers(-length // 2, length * 3 // 2, (2, *entity_weight_names))
    is_masked = (steps >= bounds.min(0)) & (steps <= bounds.max(0)) & (rng.random(entity_weight_names) < rate)
    is_masked |= (steps >= length - rng.geometric(0.4, entity_weight_names)) & (
        rng.random(entity_weight_names) < rate / 2
    )
    is_masked |= (rng.random(mask.shape[:3]) < 0.3) & (rng.random(by_sample) < rate / 4)
    is_masked |= (steps < rng.integers(length, size=by_sample)) & (rng.random(by_sample) < rate / 4)
    mask &= ~is_masked[..., None] & (rng.random((*entity_weight_names, channel_count)) >= rate / 4)


class TimeSeriesTask(TrainingTask):
    """Errors are divided by `self.loss_scales`, [entities + 1, targets], so that entities weigh equally."""

    outputs = ("forecast", "attention")
    network: QuantileNetwork
    adapter: TimeSeriesAdapter
    loss_scales: Array
    mask_zeros = False
    averaging_fraction = 0.0
    """Each validation continues from the mean weights of about this fraction of the updates so far."""
    _average: Sequence[Tensor] = ()
    _update_count = 0

    def collect_samples(
        self, request: TrainingConfig, events: EventBatch, windows: TimeSeriesWindows
    ) -> None:
        """Set `dataset`, its `training_rows` and `validation_rows`, and the labels in `history`.

        `history` is [steps + 1, 1 + entities, channels], by the model's indices. Its last step is NaN.
        """
        windows.max_predictions_per_output = BATCH_EVENTS
        parts = (
            events.take(slice(start, start + BATCH_EVENTS)) for start in range(0, len(events), BATCH_EVENTS)
        )
        outputs = [
            *(output for part in parts for output in windows.process_batch(part)),
            *windows.flush_windows(),
        ]
        batches = [output.samples for output in outputs if output.samples]
        horizon, timeline, entities = windows.spec.prediction_length, windows.timeline, self.metadata.stations
        if (step_count := sum(map(len, batches))) < (min_count := 4 * horizon + 8):
            raise CityaheadError(
                f"the recording has {step_count} steps with events; training needs {min_count}"
            )
        self.dataset = dataset = _concatenate_samples(batches, entities)
        self.steps = np.unique(dataset.steps)
        self.history = np.full(
            (len(self.steps) + 1, len(entities) + 1, len(dataset.channels)), np.nan, np.float32
        )
        labels = dataset.values[dataset.context_rows[:, -1]]
        labels[find_closures(dataset, 1, 0)[:, 0]] = np.nan
        self.history[self.steps.searchsorted(dataset.steps), 1:] = labels
        split = self.steps[-max(horizon + 2, int(VALIDATION_FRACTION * len(self.steps)))]
        if request.validate_from:
            split = timeline.get_steps(request.validate_from)
        self.metadata.validated_from = format_rfc3339([int(timeline.get_start_times(split))])[0]
        # The closed steps bound the period: a covariate is issued earlier, and an event's time may be wrong.
        start_time, end_time = format_rfc3339(timeline.get_start_times(self.steps[[0, -1]] + [0, 1]) - [0, 1])
        self.metadata.trained_from = max(self.metadata.trained_from, start_time)
        self.metadata.trained_until = min(self.metadata.trained_until, end_time)
        self.training_history = self.history[: self.steps.searchsorted(split)]
        self.training_rows = np.flatnonzero(dataset.steps + horizon < split)
        later_rows = np.flatnonzero((split <= dataset.steps) & (dataset.steps < self.steps[-1]))
        if not len(self.training_rows) or not len(later_rows):
            raise CityaheadError(
                f"--validate-from must have over {horizon} steps before it, and some after it"
            )
        row_count = max(24, min(VALIDATION_FORECASTS, VALIDATION_VALUES // horizon) // len(entities))
        self.validation_rows = np.sort(np.random.default_rng(0).permutation(later_rows)[:row_count])

    def compute_covariate_scales(self, events: EventBatch) -> Array:
        """Return [centre and scale, channels] from quantiles of the covariates before the validation."""
        end = self.dataset.times[self.validation_rows[0]]
        forecasts, scales = events.take(is_future_covariate(events) & (events.available_time < end)), []
        for name in self.metadata.facts["outlook"]:
            values = forecasts[name][~np.isnan(forecasts[name])]
            low, middle, high = np.quantile(values, [0.03, 0.5, 0.97]) if len(values) else (0, 0, 0)
            scales.append((middle, (high - low) / 4 or np.abs(values - middle).max(initial=0) / 4 or 1))
        return np.array(scales or [(0, 1)]).T

    def load_initial_weights(self, request: TrainingConfig) -> None:
        """Load from `request.init` each weight of equal shape, and the rows of entities of equal name."""
        if not request.init:
            return
        if (
            not request.init_metadata
            or request.init_metadata.settings["preset"] != self.metadata.settings["preset"]
        ):
            raise CityaheadError("--init takes the directory of a version with the same preset")
        weights, initial_entities = (
            load_file(request.init / "weights.safetensors"),
            request.init_metadata.stations,
        )
        indices = {name: index for index, name in enumerate(initial_entities, start=1)}
        rows = torch.tensor([0, *(indices.get(name, 0) for name in self.metadata.stations)])
        with torch.no_grad():
            for name, parameter in self.network.named_parameters():
                if name in weights:
                    weight = (
                        weights[name][rows] if name in self.network.entity_weight_names else weights[name]
                    )
                    parameter.copy_(weight if weight.shape == parameter.shape else parameter)

    def build_batch(self, samples: SeriesSamples) -> Tensors:
        """Return the model's inputs, with `label` and `weight` [samples, entities, targets, horizon]."""
        spec, inputs = self.adapter.spec, self.adapter.build_inputs(samples)
        label_steps, model_indices = (
            samples.steps[:, None] + np.arange(1, spec.prediction_length + 1),
            inputs["number"][0],
        )
        rows = self.steps.searchsorted(label_steps).clip(max=len(self.steps) - 1)
        label = self.history[np.where(self.steps[rows] == label_steps, rows, -1)[..., None], model_indices]
        label = label[..., spec.target_indices].transpose(0, 2, 3, 1)
        is_counted = label > 0 if self.mask_zeros else ~np.isnan(label)
        weight = is_counted / self.loss_scales[model_indices][..., None]
        return inputs | {"label": np.where(is_counted, label, 0), "weight": weight.astype(np.float32)}

    def draw_samples(self, rng: np.random.Generator, batch_size: int) -> Iterator[SeriesSamples]:
        """Yield shuffled batches of `batch_size` training samples indefinitely."""
        while True:
            rows = rng.permutation(self.training_rows)
            for start in range(0, max(1, len(rows) - batch_size + 1), batch_size):
                yield self.dataset.take(np.sort(rows[start : start + batch_size]))

    def zero_unpublished_weights(self, batch: Tensors) -> Tensors:
        """Zero the `weight` of targets with no value in the context, which get no published forecast."""
        batch["weight"] *= batch["mask"].max(1)[..., self.adapter.spec.target_indices, None]
        return batch

    def compute_median_loss(self, error: Tensor) -> Tensor:
        """Return the elementwise loss of the median's weighted `error`."""
        return error.abs()

    def _update_average(self) -> None:
        self._update_count += 1
        weights = [parameter.detach() for parameter in self.network.parameters()]
        self._average = self._average or [weight.clone() for weight in weights]
        for average, weight in zip(self._average, weights, strict=True):
            average.lerp_(weight, min(1, 1 / (self.averaging_fraction * self._update_count)))

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of the median plus the pinball loss of the interval."""
        if self.averaging_fraction:
            self._update_average()
        label, weight = batch.pop("label"), batch.pop("weight")
        with select_precision(label):
            forecast, _ = self.network(**batch)
        low, median, high = ((label[..., None, :] - forecast) * weight[..., None, :]).unbind(-2)
        tail = (1 - COVERAGE) / 2
        pinball = torch.maximum(tail * low, (tail - 1) * low) + torch.maximum((1 - tail) * high, -tail * high)
        return (self.compute_median_loss(median) + 0.3 * pinball).sum() / weight.count_nonzero().clamp(min=1)

    def _predict_validation(self) -> dict[str, Array]:
        """Return flat arrays over the forecasts that the evaluator would score."""
        batch_size, targets = max(1, 1024 // len(self.metadata.stations)), self.adapter.spec.target_indices
        parts = []
        for start in range(0, len(self.validation_rows), batch_size):
            inputs = self.build_batch(self.dataset.take(self.validation_rows[start : start + batch_size]))
            label, weight = inputs.pop("label"), inputs.pop("weight")
            is_scored = (weight > 0) & (inputs["mask"][:, -1][..., targets, None] > 0)
            low, median, high = np.moveaxis(self.infer(inputs)["forecast"], -2, 0)
            columns = {"label": label, "weight": weight, "low": low, "median": median, "high": high}
            columns["newest"] = inputs["values"][:, -1][..., targets, None]
            columns["target"] = np.arange(len(targets))[:, None]
            parts.append(
                {name: np.broadcast_to(column, label.shape)[is_scored] for name, column in columns.items()}
            )
        results = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if not len(results["label"]):
            raise CityaheadError(
                "the validation period has no two values of a target within the horizon: move --validate-from"
            )
        return results

    def validate(self) -> dict[str, float]:
        """Load the averaged weights, if any, and return the errors of the median."""
        for average, parameter in zip(self._average, self.network.parameters(), strict=False):
            parameter.detach().copy_(average)
        return _compute_errors(self._predict_validation(), "median")

    def finish(self) -> None:
        """Scale each target's interval so that it covers `COVERAGE` of the validation period."""
        results = self._predict_validation()
        self.metadata.baseline = _compute_errors(results, "newest")
        error = results["label"] - results["median"]
        margin = np.abs(np.where(error > 0, results["high"], results["low"]) - results["median"])
        required_scales = np.abs(error) / np.maximum(margin, 1e-12)
        for target in np.unique(results["target"]).tolist():
            interval_scale = np.quantile(required_scales[results["target"] == target], COVERAGE)
            self.network.widening[target] *= float(np.clip(interval_scale, 0.5, 4))

    def _make_synthetic_inputs(self, sample_count: int, entity_count: int) -> Tensors:
        rng, samples = np.random.default_rng(sample_count), self.dataset.take(np.arange(sample_count))
        names = [*self.metadata.stations[: entity_count - 1], *(f"new {n}" for n in range(entity_count))]
        samples = samples.select_entities(names[:entity_count])
        values = rng.uniform(1, 20, samples.values.shape).astype(np.float32)
        values[rng.random(values.shape) < 0.1] = np.nan
        covariates = rng.random(samples.covariates.shape, np.float32)
        if isinstance(samples, CovariateSamples):
            known_values = rng.random(samples.known_values.shape, np.float32)
            samples = replace(
                samples, known_values=np.where(np.array(samples.known_channels) == CLOSED, 0, known_values)
            )
        return self.adapter.build_inputs(replace(samples, values=values, covariates=covariates))

    def samples(self) -> tuple[Tensors, Tensors]:
        """Return inputs for the export and the probe, which hold none of the recording's values."""
        return self._make_synthetic_inputs(2, 5), self._make_synthetic_inputs(3, 4)


def _compute_errors(results: dict[str, Array], column: str) -> dict[str, float]:
    error = np.abs(results[column] - results["label"]).astype(np.float64)
    metrics = {
        "loss": (error * results["weight"]).mean(),
        "mae": error.mean(),
        "rmse": np.sqrt((error**2).mean()),
    }
    return {name: float(value) for name, value in metrics.items()}
