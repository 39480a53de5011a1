"""Profiles for a short recording that also include its later days.

In a recording's first weeks the profiles have few values, so a model would learn to give them less weight
than it should when serving. They never include a sample's own steps or the validation period.
"""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.flow.profiles import ProfileStore, SlotCalendar
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.settings import ForecastSpec


class LeaveOutProfileAugmentation:
    def __init__(self, metadata: ModelMetadata, steps: Array, frames: Array) -> None:
        """`frames` [steps, 1 + stations, channels] holds the increasing `steps`, by the model's indices."""
        spec, calendar = ForecastSpec.from_metadata(metadata), SlotCalendar(metadata)
        profiles = ProfileStore(metadata, StateManager(is_logged=False), metadata.channels)
        profiles.register_stations(frames.shape[1], np.arange(0))
        # In reverse order, a sample follows the updates of all steps after its horizon.
        descending = steps[::-1]
        slots = calendar.get_slots(
            descending[:, None] + np.arange(1 - spec.context_length, spec.prediction_length + 1)
        )
        update_counts = len(steps) - steps.searchsorted(descending + spec.prediction_length, "right")
        self._profiles, rows = profiles.capture_slots(
            slots, np.arange(frames.shape[1]), calendar.get_slots(descending), frames[::-1], update_counts
        )
        self._rows = dict(zip(descending.tolist(), rows, strict=True))

    def augment_profiles(self, profiles: Array, step: int, model_indices: Array) -> None:
        """Update `profiles`, the row of `usual` for `step`, in which means and weights alternate."""
        later = self._profiles[self._rows[step]].take(model_indices, axis=3).reshape(profiles.shape)
        mean, weight, later_mean, later_weight = (
            profiles[:, ::2],
            profiles[:, 1::2],
            later[:, ::2],
            later[:, 1::2],
        )
        mean[:] = (mean * weight + later_mean * later_weight) / (weight + later_weight + 1e-12)
        weight += later_weight * (1 - weight)
