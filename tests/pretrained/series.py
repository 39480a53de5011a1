"""Seeded hourly series, and the pretrained model as a job serves it."""

import asyncio
from functools import cache

import numpy as np

from cityahead.operators.events import HOUR_MS, EventBatch
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.registry import find_job
from cityahead.pipeline.inference.loading import load_pretrained_model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.settings import Settings
from tests.timeseries.support import ENTITY_FIELDS

START_MS = parse_epoch_ms("2027-03-15T00:00:00Z")


def make_series(job="flow", hours=72, names=("North", "South"), step_ms=HOUR_MS):
    """Return events in time order, with a daily cycle in the channels `boardings` and `Ausstiege`."""
    times = START_MS + np.arange(0, hours * HOUR_MS, step_ms).repeat(len(names))
    means = 60 + 50 * np.sin(times / HOUR_MS * np.pi / 12)
    counts = np.random.default_rng(0).poisson([means, means / 3]).astype(float)
    entities = np.resize(np.array(names, object), len(times))
    return EventBatch.from_columns(
        **{ENTITY_FIELDS[job]: entities}, time=times, boardings=counts[0], Ausstiege=counts[1]
    )


@cache
def load_pretrained(job="flow", step="1h", **settings):
    return asyncio.run(
        load_pretrained_model(find_job(job), Settings(step=step, **settings), OnnxRuntimeBackend())
    )
