"""Inference requests as the jobs build them from the simulated city."""

import asyncio
import dataclasses
from functools import cache

import numpy as np

from cityahead.operators.registry import find_job
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from tests.driver import run_operator, simulation

EVENT_COUNT = 2000


def load_model(job, device, repo=BUNDLED_REPOSITORY):
    backend = OnnxRuntimeBackend(device=device)
    model = asyncio.run(Model.load(find_job(job), 1, Repository(repo), backend))
    assert asyncio.run(backend.get_device(job, 1)) == device
    return model


@cache
def get_events(job):
    """Return `EVENT_COUNT` events on each side of the start of the demo."""
    city = simulation(job)
    start_index = np.searchsorted(city.events.available_time, city.live_from)
    return city.events.take(slice(max(0, start_index - EVENT_COUNT), start_index + EVENT_COUNT))


def record_requests(model, explain=0.0):
    """Return the input tensors of every request that `model` receives for those events."""
    requests = []

    async def run_and_record(inputs):
        requests.append(inputs)
        return await model.run(inputs)

    city = simulation(model.job.name)
    recording_model = dataclasses.replace(model, run=run_and_record)
    run_operator(
        recording_model, [get_events(model.job.name)], explain, since=city.live_from, lanes=city.lanes
    )
    assert requests
    return requests


def build_batch(model, batch_size):
    """Return the model's largest request with `batch_size` rows."""
    request = max(record_requests(model), key=lambda inputs: sum(t.nbytes for t in inputs.values()))
    return repeat_rows(request, batch_size)


def repeat_rows(inputs, batch_size):
    """Repeat or truncate the rows of `inputs` to `batch_size`."""
    return {name: tensor[np.arange(batch_size) % len(tensor)] for name, tensor in inputs.items()}
