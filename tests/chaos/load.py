"""Each job's input for a run under faults, and the output of an undisturbed task."""

import asyncio
from collections import namedtuple
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

import msgspec
import numpy as np

from cityahead.operators.events import DAY_MS, EventBatch
from cityahead.operators.registry import find_job
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.batch import InputBatch, RecordMetadata
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.codecs.json_encoder import encode_lines
from cityahead.pipeline.inference.loading import load_local_model
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.options import build_options
from cityahead.pipeline.processor import OUTPUTS, InferenceProcessor
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.settings import Settings
from tests.driver import simulation

Record = namedtuple("Record", "key value")
EVENT_FRACTIONS = {"destination": 0.71, "flow": 0.16, "sensor": 0.08, "motion": 0.05}
BAD_RECORD_INTERVAL = 500
BATCH_RECORDS = 4096


def repeat_events(events, min_count, is_live):
    """Repeat a simulation, whole weeks later each time. The last timestamp keeps all its events.

    If the stream `is_live`, its last round is the simulation itself, because a worker rejects future events.
    """
    week_ms = 7 * DAY_MS
    period_ms = (np.ptp(events["time"]) // week_ms + 1) * week_ms
    rounds, round_count = [], -(-min_count // len(events))
    for shift_ms in period_ms * (np.arange(round_count) - is_live * (round_count - 1)):
        times = {
            name: np.where(column >= 0, column + shift_ms, column)
            for name, column in events.columns.items()
            if name in ("time", "issued")
        }
        rounds.append(replace(events, columns=events.columns | times))
    events = EventBatch.concatenate(rounds)
    return events.take(events.available_time <= events.available_time[min_count - 1])


def make_record_slices(job_name, total_event_count, slice_count):
    """Return `slice_count` lists of records, with bad records, repeats and tombstones among them.

    No slice ends within a timestamp. An idle flush would make the rest of it late, unlike in a replay.
    """
    job, rng = find_job(job_name), np.random.default_rng(0)
    event_count = int(total_event_count * EVENT_FRACTIONS[job_name])
    # Only the ticks of motion are produced more slowly than they happened.
    events = repeat_events(simulation(job_name).events, event_count, is_live=job_name == "motion")
    times = events.available_time
    starts = times.searchsorted(times[np.arange(slice_count) * len(times) // slice_count])
    slices = []
    for start, end in zip(starts, [*starts[1:], len(times)], strict=True):
        slices.append(records := [])
        for index, event in enumerate(to_event_dicts(events.take(slice(start, end))), start):
            key = event[job.key].encode() if job.key else None
            records.append(Record(key, msgspec.json.encode(event)))
            if not rng.integers(BAD_RECORD_INTERVAL):
                records.append(Record(key, b'{"broken": %d' % index))
                if job.supports_tombstones:
                    records.append(records[-2] if rng.integers(2) else Record(key, None))
    return slices


def write_expected_outputs(slices_by_job, directory):
    """Write `JOB.OUTPUT.jsonl` as a task with default settings would, after one final idle flush."""
    directory.mkdir()
    for job_name, record_slices in slices_by_job.items():
        with ExitStack() as stack:
            files = {
                name: stack.enter_context((directory / f"{job_name}.{name}.jsonl").open("wb"))
                for name in OUTPUTS
            }
            _replay_records(job_name, list(chain(*record_slices)), files)


def _replay_records(job_name, records, files):
    job, settings = find_job(job_name), Settings(repo=str(BUNDLED_REPOSITORY))
    model, options = asyncio.run(load_local_model(job, None, settings)), build_options(settings, None, None)
    decoder = JsonDecoder(job, job.schema.with_channels(model.metadata.channels))
    models, state = Models(model, None), StateManager(is_logged=False)
    processor = InferenceProcessor(lambda: models, state, options, settings.create_sampler(job))

    async def process_batch(batch):
        for name, messages in processor.collect_outputs(
            await processor.run_inference(processor.update_windows(batch))
        ):
            files[name].write(encode_lines(messages))

    async def process_records():
        for start in range(0, len(records), BATCH_RECORDS):
            part = records[start : start + BATCH_RECORDS]
            batch = InputBatch(decoder.decode(part), lambda i, part=part: RecordMetadata({}, *part[i]))
            await process_batch(SourceBatch(batch))
        await process_batch(SourceBatch(signal="idle"))

    asyncio.run(process_records())
