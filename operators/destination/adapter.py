"""Converts tap-ins to tensors, and the model's outputs to predictions."""

import numpy as np
import pyarrow as pa

from cityahead.operators.calendar import Calendar
from cityahead.operators.columns import (
    build_lists,
    build_messages,
    build_prediction_ids,
    build_structs,
    format_times,
)
from cityahead.operators.destination.batches import TapInBatch
from cityahead.operators.destination.explainer import build_explanations
from cityahead.operators.destination.messages import NAME, Destination, DestinationPrediction
from cityahead.operators.destination.mixture import Mixture, PaperMixture, select_top_k
from cityahead.operators.destination.patterns import Patterns
from cityahead.operators.destination.settings import Settings
from cityahead.operators.destination.stations import ModelStations
from cityahead.operators.events import DAY_MS, MINUTE_MS, SECOND_MS, Array
from cityahead.operators.interfaces import InferenceFunction, Options, Tensors
from cityahead.operators.metadata import ModelMetadata

MAX_DESTINATIONS = 5
IS_SIMULATED = "is_simulated"
"""In a model's `facts`: its stations are those of the simulated city."""
DAY_MINUTES = DAY_MS // MINUTE_MS


def _mask_simulated_stations(probabilities: Array, inputs: Tensors, station_count: int) -> None:
    """A window with a station above `station_count` is of a real city: keep only its own stations."""
    origins, destinations = inputs["origin"], inputs["destination"]
    rows = np.flatnonzero(np.maximum(origins, destinations).max(1) > station_count)[:, None]
    is_possible = np.ones(probabilities.shape, bool)
    is_possible[rows] = False
    is_possible[rows, origins[rows[:, 0]]] = is_possible[rows, destinations[rows[:, 0]]] = True
    probabilities *= is_possible


class DestinationAdapter:
    """Tensors number stations from 1: the model's own first, then those that only the stream has."""

    def __init__(self, metadata: ModelMetadata, options: Options) -> None:
        self._version, self._max_attributions = metadata.version, options.max_attributions
        self._settings, self._calendar = metadata.convert_settings(Settings), Calendar(metadata)
        self._is_simulated = bool(metadata.facts.get(IS_SIMULATED))
        self.stations = ModelStations(metadata.stations)

    def build_inputs(self, samples: TapInBatch) -> Tensors:
        """Return tensors [samples, window + 1]: padding, then the past trips, then the trip that begins."""
        histories = samples.histories[:, -self._settings.window :]
        model_indices, _ = self.stations.map_stations(samples.stations)
        entry_seconds = samples.times[:, None] // SECOND_MS
        origins = np.concatenate([histories["origin"], samples.origins[:, None]], 1, dtype=np.intp)
        destinations = np.zeros_like(origins)
        destinations[:, :-1] = histories["destination"]
        seconds = np.concatenate([histories["second"], entry_seconds], 1)
        np.copyto(seconds, entry_seconds, where=origins == 0)
        local_times = self._calendar.to_local_time(seconds * SECOND_MS)
        local_minutes = (local_times // MINUTE_MS).astype(np.int32)
        return {
            "origin": model_indices.take(origins),
            "destination": model_indices.take(destinations),
            "minute": local_minutes - local_minutes // DAY_MINUTES * DAY_MINUTES,
            "workday": self._calendar.is_workday(local_times),
            "age": (entry_seconds - seconds).astype(np.float32),
        }

    def build_mixture(self, inputs: Tensors, outputs: Tensors) -> Mixture:
        """Return the distribution over stations that the model's `outputs` for `inputs` define."""
        mixture_type = PaperMixture if self._settings.preset == "paper" else Mixture
        max_index = max(outputs["evidence"].shape[-1], inputs["origin"].max(), inputs["destination"].max())
        return mixture_type(inputs, outputs, int(max_index) + 1)

    def compute_probabilities(self, inputs: Tensors, outputs: Tensors) -> Array:
        """Return [samples, stations] to publish. A row sums to less than 1 if it omits simulated stations."""
        probabilities = self.build_mixture(inputs, outputs).compute_probabilities()
        if self._is_simulated:
            _mask_simulated_stations(probabilities, inputs, outputs["evidence"].shape[-1])
        return probabilities

    def build_predictions(self, samples: TapInBatch, inputs: Tensors, outputs: Tensors) -> pa.RecordBatch:
        """Return one `DestinationPrediction` per sample."""
        stations, probabilities = select_top_k(self.compute_probabilities(inputs, outputs), MAX_DESTINATIONS)
        _, names = self.stations.map_stations(samples.stations)
        is_possible, cards = probabilities > 0, pa.array(samples.keys, pa.string())
        destinations = build_structs(
            Destination,
            station=names.take(stations[is_possible]),
            p=probabilities[is_possible].astype(np.float64).round(4),
        )
        return build_messages(
            DestinationPrediction,
            id=build_prediction_ids(NAME, cards, samples.times),
            job=NAME,
            entity=cards,
            time=format_times(samples.times),
            version=self._version,
            coverage=(np.count_nonzero(inputs["destination"], axis=1) / self._settings.window).round(4),
            origin=samples.stations.take(samples.origins),
            destinations=build_lists(destinations, is_possible.sum(1)),
        )

    async def explain_samples(
        self,
        samples: TapInBatch,
        inputs: Tensors,
        outputs: Tensors,
        predictions: pa.RecordBatch,
        rows: Array,
        infer: InferenceFunction,
    ) -> pa.RecordBatch:
        """Return a `DestinationExplanation` for each of `rows`, without another model call."""
        if len(rows) < len(samples):
            inputs, outputs = (
                {name: tensor[rows] for name, tensor in side.items()} for side in (inputs, outputs)
            )
            predictions = predictions.select(["id", "entity", "time"]).take(rows)
        patterns = Patterns(inputs, self.build_mixture(inputs, outputs))
        _, names = self.stations.map_stations(samples.stations)
        return build_explanations(predictions, inputs, patterns, names, self._max_attributions)
