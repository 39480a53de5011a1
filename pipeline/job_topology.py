"""Connects a job with a model to its Kafka topics."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cityahead.operators.alerts.messages import ALERT_OUTPUTS
from cityahead.operators.events import LATEST_TIME, EventBatch
from cityahead.operators.interfaces import Job, Options
from cityahead.operators.state.store import StateManager
from cityahead.pipeline import metrics
from cityahead.pipeline.batch import InputBatch, get_kafka_metadata
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.codecs.output_encoder import create_output_encoder
from cityahead.pipeline.erasures import ErasureFilter
from cityahead.pipeline.explanations.responder import ExplanationResponder
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.inference.versions import ModelVersionWatcher
from cityahead.pipeline.interfaces import Outputs, SourceBatch
from cityahead.pipeline.kafka.topics import get_default_partition_count
from cityahead.pipeline.kafka.topology import KeyRouting, OutputTopic, Topology
from cityahead.pipeline.processor import InferenceProcessor, JobBatch
from cityahead.pipeline.recordings.outputs import get_message_types
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.unmatched_names import UnmatchedNames

SCORES_INTERVAL_S = 10
MAX_TRITON_BATCHES_IN_FLIGHT = 8


class LiveProcessor(InferenceProcessor):
    """Also decodes Kafka records, publishes scores by the wall clock, and counts its outputs."""

    def __init__(
        self,
        job: Job,
        watcher: ModelVersionWatcher,
        settings: Settings,
        options: Options,
        state: StateManager,
        unmatched_names: UnmatchedNames,
        retained_samples: RetainedSamples | None = None,
    ) -> None:
        super().__init__(
            lambda: watcher.models, state, options, settings.create_sampler(job), retained_samples
        )
        self._erasures, self._unmatched_names = ErasureFilter(state), unmatched_names
        self._decoders: dict[tuple[str, ...], JsonDecoder] = {}
        self._scores_time = time.monotonic()

    def decode_records(self, records: Sequence[Any]) -> InputBatch:
        channels = tuple(self.operator.channels)
        if channels not in self._decoders:
            self._decoders[channels] = JsonDecoder(self._job, self._job.schema.with_channels(channels))
        if self._job.supports_tombstones:
            records = self._erasures.filter_records(records)
        batch = InputBatch(self._decoders[channels].decode(records), partial(get_kafka_metadata, records))
        self._unmatched_names.check_live_batch(batch)
        return batch

    def update_windows(self, batch: SourceBatch) -> JobBatch:
        result = super().update_windows(batch)
        self._erasures.delete_expired_erasures(batch)
        return result

    def should_close_scores(self, batch: SourceBatch) -> bool:
        if time.monotonic() - self._scores_time < SCORES_INTERVAL_S:
            return super().should_close_scores(batch)
        self._scores_time = time.monotonic()
        return True

    def collect_outputs(self, results: JobBatch) -> Outputs:
        outputs = super().collect_outputs(results)
        for name, messages in outputs:
            metrics.observe_messages(self._job, name, messages)
        return outputs


def get_event_times(decoder: JsonDecoder, records: Sequence[Any]) -> list[int]:
    """Return each record's earliest event time, or `LATEST_TIME` for one without valid events."""
    times = np.full(len(records), LATEST_TIME)
    for part in decoder.decode(records):
        if isinstance(part, EventBatch):
            np.minimum.at(times, part.record, part.available_time)
    result: list[int] = times.tolist()
    return result


def _build_output_topic(job: Job, settings: Settings, output_name: str, key_field: str) -> OutputTopic:
    topic = settings.get_topic(f"{job.name}.{output_name}")
    encoder = create_output_encoder(settings, topic, get_message_types(job)[output_name])
    return OutputTopic(topic, key_field, encoder=encoder)


def build_job_topology(
    job: Job, watcher: ModelVersionWatcher, settings: Settings, options: Options
) -> Topology:
    key_fields = {
        "predictions": job.output_key,
        "explanations": job.output_key,
        "scores": "job",
        "dead-letters": "cause",
    }
    if any(rule.job == job.name for rule in options.alert_rules):
        key_fields |= dict.fromkeys(ALERT_OUTPUTS, job.output_key)
    get_times = partial(get_event_times, JsonDecoder(job, job.schema))
    unmatched_names = UnmatchedNames(job, options, settings.watch)
    responder = ExplanationResponder(settings, job.name)
    # A card's window must not outlive its erasure, so those of destination are never retained.
    retained_samples = (
        responder.samples if settings.explain_memory_mb and not job.supports_tombstones else None
    )

    async def run_in_background() -> None:
        await asyncio.gather(watcher.poll_versions(), *([responder.run()] if retained_samples else []))

    return Topology(
        name=job.name,
        input=settings.get_topic(job.topic),
        outputs={name: _build_output_topic(job, settings, name, key) for name, key in key_fields.items()},
        partition_count=get_default_partition_count(settings, job),
        create_processor=lambda state, _: LiveProcessor(
            job, watcher, settings, options, state, unmatched_names, retained_samples
        ),
        get_event_times=None if job.key else get_times,
        key_routing=KeyRouting(job.migration, get_times) if job.migration else None,
        # A model in this process competes with the other steps for the CPU, so overlap gains it little.
        max_in_flight=MAX_TRITON_BATCHES_IN_FLIGHT if settings.triton else 1,
        run_in_background=run_in_background,
    )
