"""Connects the counting of swipes to Kafka topics, and to a replay of the flow job."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.columns import format_times
from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import RejectedRecord
from cityahead.operators.messages import DeadLetter
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.registry import find_job
from cityahead.operators.state.store import ChangelogRecord, StateManager
from cityahead.operators.swipe_windows import CHANNELS, FLOW_SCHEMA, CountOutput, SwipeWindows
from cityahead.pipeline import metrics
from cityahead.pipeline.batch import InputBatch, RecordMetadata, get_kafka_metadata
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.importers.counting import parse_step
from cityahead.pipeline.interfaces import Outputs, Processor, SourceBatch
from cityahead.pipeline.job_topology import get_event_times
from cityahead.pipeline.kafka.topics import get_default_partition_count
from cityahead.pipeline.kafka.topology import OutputTopic, Topology
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.read import read_batches, to_event_batch
from cityahead.pipeline.settings import Settings

NAME = "counts"


class CountProcessor(Processor):
    """Takes Kafka records. A tombstone has no effect, since the state holds no card."""

    def __init__(self, decoder: JsonDecoder, step_ms: int, timezone: str, state: StateManager) -> None:
        self._decoder, self._state = decoder, state
        self._windows = SwipeWindows(step_ms, timezone, state)

    def update_windows(self, batch: SourceBatch) -> Outputs:
        results, dead_letters = [], list[DeadLetter]()
        if batch.signal == "data":
            decoded = InputBatch(
                self._decoder.decode(batch.records), partial(get_kafka_metadata, batch.records)
            )
            rejected = [part for part in decoded.parts if isinstance(part, RejectedRecord)]
            for events in (part for part in decoded.parts if isinstance(part, EventBatch)):
                metrics.EVENTS.labels(NAME).inc(len(events))
                results.append(self._windows.process_batch(events))
                rejected += results[-1].rejected
            dead_letters += map(decoded.build_dead_letter, {row.record: row for row in rejected}.values())
        elif batch.signal == "idle":
            results.append(self._windows.flush_windows())
        outputs = Outputs()
        for result in results:
            outputs += [("flows", _build_flow_messages(table)) for table in result.flows]
            dead_letters += result.dead_letters
            metrics.LATE_EVENTS.labels(NAME).inc(result.late)
            metrics.REPEATED_EVENTS.labels(NAME).inc(result.repeats)
        for dead_letter in dead_letters:
            metrics.DEAD_LETTERS.labels(NAME, dead_letter.cause).inc()
        return [*outputs, ("dead-letters", dead_letters)] if dead_letters else outputs

    def get_idle_timeout_ms(self) -> int | None:
        return self._windows.get_idle_timeout_ms()

    def drain_window_changelog(self) -> list[ChangelogRecord]:
        return self._state.drain_changelog()

    def count_state_entries(self) -> int:
        return len(self._state)


def _build_flow_messages(flows: pa.Table) -> pa.RecordBatch:
    columns = {name: flows[name].combine_chunks() for name in flows.column_names}
    return pa.record_batch(columns | {"time": format_times(columns["time"].to_numpy())})


def build_counts_topology(settings: Settings) -> Topology:
    """One task merges all swipe partitions, since a station's swipes are in each of them."""
    if settings.step is None:
        raise CityaheadError("counts needs the length of a step: pass --step, such as --step 15min")
    swipes, flows = find_job("destination"), find_job("flow")
    decoder, step_ms = JsonDecoder(swipes, swipes.schema), parse_step(settings.step)
    return Topology(
        name=NAME,
        input=settings.get_topic(swipes.topic),
        outputs={
            # In one partition, a step's rows become visible to the flow job together.
            "flows": OutputTopic(settings.get_topic(flows.topic), "station", lambda _: 0),
            "dead-letters": OutputTopic(settings.get_topic(f"{NAME}.dead-letters"), "cause"),
        },
        partition_count=get_default_partition_count(settings, swipes),
        create_processor=lambda state, _: CountProcessor(decoder, step_ms, settings.timezone or "UTC", state),
        get_event_times=partial(get_event_times, decoder),
    )


def count_recording(
    path: Path, dialect: ParseOptions, step: str, metadata: ModelMetadata
) -> Iterator[InputBatch]:
    """Yield the flows of the swipes in `path` for the flow version `metadata`, with the rejected swipes."""
    if metadata.channels and not set(CHANNELS) & set(metadata.channels):
        raise CityaheadError(
            f"--count gives {' and '.join(CHANNELS)}, but the model reads {', '.join(metadata.channels)}"
        )
    job = find_job("destination")
    windows = SwipeWindows(parse_step(step), metadata.timezone, StateManager(is_logged=False))
    for batch in read_batches(path, job, job.schema, dialect):
        for part in batch.parts:
            if isinstance(part, RejectedRecord):
                yield InputBatch([part], batch.origin)
            elif isinstance(part, EventBatch):
                result = windows.process_batch(part)
                yield InputBatch(result.rejected, batch.origin)
                yield from _convert_to_batches(result)
    yield from _convert_to_batches(windows.flush_windows(is_end=True))


def _convert_to_batches(result: CountOutput) -> Iterator[InputBatch]:
    for letter in result.dead_letters:
        metadata = [RecordMetadata(letter.source, None, None)]
        yield InputBatch([RejectedRecord(0, letter.cause, letter.detail)], metadata.__getitem__)
    if result.flows:
        yield from split_into_batches(to_event_batch(pa.concat_tables(result.flows).cast(FLOW_SCHEMA)), NAME)
