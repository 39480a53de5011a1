"""The values of a recording by step, as the job's window aggregates them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Options
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import SeriesLabels, align_axis
from cityahead.operators.timeseries.settings import Timeline
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.inference.model import Model


@dataclass(frozen=True)
class Actuals(SeriesLabels):
    """The labels of every step of a recording."""

    timeline: Timeline

    def get_values(self, steps: Array, entities: Array, channels: Array) -> Array:
        """Return the values at broadcast `steps` and indices, with NaN for a step that has no label."""
        rows = self.steps.searchsorted(steps).clip(max=len(self.steps) - 1)
        return np.where(self.steps[rows] == steps, self.values[rows, entities, channels], np.nan)


def read_actuals(model: Model, batches: Iterable[InputBatch]) -> Actuals:
    """Pass `batches` through the window of the pretrained `model`, which takes every channel."""
    windows = model.job.create_windows(model.metadata, StateManager(is_logged=False), Options())
    parts = (part for batch in batches for part in batch.parts if isinstance(part, EventBatch))
    labels: list[SeriesLabels] = [
        output.labels for part in parts for output in windows.process_batch(part) if output.labels
    ]
    labels += [output.labels for output in windows.flush_all_windows() if output.labels]
    if not labels:
        raise CityaheadError("the recording has no valid events")
    entities, channels = sorted(set().union(*(part.entities for part in labels))), labels[-1].channels
    values = [
        align_axis(align_axis(part.values, 1, part.entities, entities), 2, part.channels, channels)
        for part in labels
    ]
    steps, rows = np.unique(np.concatenate([part.steps for part in labels]), return_index=True)
    return Actuals(steps, entities, channels, np.concatenate(values)[rows], Timeline(model.metadata))
