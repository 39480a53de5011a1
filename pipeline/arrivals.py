"""Runs the destination job's model versions as the job `arrivals`."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import cast

import msgspec

from cityahead.operators.arrivals.job import JOB
from cityahead.operators.interfaces import Options
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.importers.counting import parse_step
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.versions import Models, ModelVersionWatcher
from cityahead.pipeline.job_topology import build_job_topology, get_event_times
from cityahead.pipeline.kafka.topology import Topology
from cityahead.pipeline.settings import Settings

DEFAULT_STEP = "15min"


def convert_model(model: Model, settings: Settings) -> Model:
    """Return the destination `model` as a model of arrivals, at the `step` of `settings`."""
    step_ms = parse_step(settings.step or DEFAULT_STEP)
    return replace(
        model, job=JOB, metadata=msgspec.structs.replace(model.metadata, job=JOB.name, step_ms=step_ms)
    )


class ArrivalWatcher:
    """Follows the served version of the destination job's `watcher`, and runs no shadow."""

    def __init__(self, watcher: ModelVersionWatcher, settings: Settings) -> None:
        self._watcher, self.poll_versions = watcher, watcher.poll_versions
        self._convert_model = lru_cache(1)(lambda model: Models(convert_model(model, settings), None))

    @property
    def models(self) -> Models:
        return self._convert_model(self._watcher.models.served)


def build_arrivals_topology(watcher: ModelVersionWatcher, settings: Settings, options: Options) -> Topology:
    """One task merges all swipe partitions, since a total has to know all its cards."""
    arrival_watcher = cast(ModelVersionWatcher, ArrivalWatcher(watcher, settings))
    topics = settings.topics | {f"{JOB.name}.predictions": settings.get_topic("destination.arrivals")}
    topology = build_job_topology(
        JOB, arrival_watcher, settings.model_copy(update={"topics": topics}), options
    )
    outputs = {name: output for name, output in topology.outputs.items() if name != "explanations"}
    get_times = partial(get_event_times, JsonDecoder(JOB, JOB.schema))
    return replace(topology, outputs=outputs, get_event_times=get_times)
