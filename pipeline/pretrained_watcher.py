"""Provides a worker's pretrained model, at the step of the task's state or input."""

import structlog

from cityahead.operators.durations import format_duration
from cityahead.operators.interfaces import Job
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.health import record_heartbeat
from cityahead.pipeline.inference.loading import (
    apply_step,
    load_pretrained_model,
    needs_step,
)
from cityahead.pipeline.inference.model import InferenceBackend, Model
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.pipeline.inference.versions import Models, ModelVersionWatcher, get_stored_step
from cityahead.pipeline.interfaces import Source
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.step_sampler import StepSampler

log = structlog.get_logger(__name__)


class PretrainedWatcher(ModelVersionWatcher):
    """There is nothing to promote. A trained version takes over when a worker starts with `repo`."""

    def __init__(self, job: Job, backend: InferenceBackend, settings: Settings) -> None:
        super().__init__(job, Repository(BUNDLED_REPOSITORY), backend, settings)
        self._loaded_model: Model

    async def start(self) -> None:
        """Load the model. If it `needs_step`, a task must call `prepare_task` before it reads `models`."""
        self._loaded_model = await load_pretrained_model(self._job, self._settings, self._backend)
        if not self._settings.timezone and self._job.name != "motion":
            log.warning("timezone is not set, so days and weekends are those of UTC", job=self._job.name)
        self._set_models(Models(self._loaded_model, None))
        await self._update_device_metrics()

    async def _update_models(self) -> None:
        pass

    async def prepare_task(self, state: StateManager, source: Source) -> None:
        """Take the step that `state` was built with, or else read `source` until it shows one or stops."""
        if needs_step(self._loaded_model) and (
            step_ms := get_stored_step(state) or await self._infer_step(source)
        ):
            self.models = Models(apply_step(self._loaded_model, step_ms, self._settings), None)

    async def _infer_step(self, source: Source) -> int | None:
        log.info("reading events to infer the step", job=self._job.name)
        sampler, decoder = StepSampler(self._job), JsonDecoder(self._job, self._job.schema)
        while (batch := await source.read_batch(None)).signal != "stop":
            record_heartbeat()
            if batch.signal == "data":
                sampler.add_events(decoder.decode(batch.records))
            if sampler.is_complete(batch.has_lag):
                step_ms = sampler.infer_step(self._loaded_model.metadata.timezone)
                log.info("inferred the step", job=self._job.name, step=format_duration(step_ms))
                return step_ms
        return None
