"""Maps an external JSON topic to a job's input topic."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial, reduce
from operator import getitem
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from prometheus_client import Counter

from cityahead.errors import CityaheadError
from cityahead.operators.events import LATEST_TIME
from cityahead.operators.interfaces import Job, RejectedRecord
from cityahead.operators.state.store import ChangelogRecord, StateManager
from cityahead.pipeline import metrics
from cityahead.pipeline.batch import InputBatch, get_kafka_metadata
from cityahead.pipeline.codecs.wire_format import describe_binary_value
from cityahead.pipeline.erasures import ErasureFilter
from cityahead.pipeline.importers.mapper import RowMapper
from cityahead.pipeline.importers.mapping import Mapping, to_list
from cityahead.pipeline.interfaces import Outputs, Processor, SourceBatch
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.buffer import get_max_record_bytes
from cityahead.pipeline.kafka.partitioner import KEY_HASHES, KeyValue
from cityahead.pipeline.kafka.reader import fill_missing_times
from cityahead.pipeline.kafka.topics import get_default_partition_count, get_partition_counts
from cityahead.pipeline.kafka.topology import OutputTopic, Topology
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.json_rows import parse_json_records
from cityahead.pipeline.recordings.read import to_event_batch
from cityahead.pipeline.recordings.rows import ROW_NUMBER, Rows
from cityahead.pipeline.recordings.sorting import get_available_times
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.validation import JSON_ERRORS, check_record_value
from cityahead.pipeline.worker import run_topologies

MAX_MAPPED_RECORDS = 2048
FILTERED_ROWS = Counter("cityahead_filtered_total", "Rows that a bridge's mapping left out", ["city_job"])
_encode = msgspec.json.Encoder().encode


def _check_record(index: int, record: Any) -> RejectedRecord | None:
    if rejection := check_record_value(index, record.value):
        return rejection
    detail = describe_binary_value(record.value, getattr(record, "headers", ()))
    return RejectedRecord(index, "malformed", detail) if detail else None


class BridgeProcessor(Processor):
    """A record takes effect whole or not at all, except for the rows that the mapping filters."""

    def __init__(self, job: Job, mapping: Mapping, state: StateManager, max_record_bytes: int = 0) -> None:
        self._job, self._mapper = job, RowMapper(mapping, job.schema, infer_format=False)
        self._mapping, self._max_record_bytes = mapping, max_record_bytes
        self._state, self._erasures = state, ErasureFilter(state)
        self.name = f"{job.name}.bridge"

    def update_windows(self, batch: SourceBatch) -> Outputs:
        outputs = self._convert_records(batch.records) if batch.records else []
        self._erasures.delete_expired_erasures(batch)
        return outputs

    def drain_window_changelog(self) -> list[ChangelogRecord]:
        return self._state.drain_changelog()

    def _convert_records(self, records: Sequence[Any]) -> Outputs:
        events, rejected = self._map_events(records)
        pairs: list[KeyValue] = []
        for index, record in enumerate(records):
            if record.value is None and (erased_key := self._map_erased_key(record.key)):
                record_pairs: list[KeyValue] = [(erased_key, None)]
            elif rejection := _check_record(index, record) or rejected.get(index):
                rejected[index] = rejection
                continue
            else:
                record_pairs = self._encode_events(events[index], record.value.lstrip().startswith(b"["))
            if any(len(k or b"") + len(v or b"") > self._max_record_bytes for k, v in record_pairs):
                rejected[index] = RejectedRecord(
                    index, "limit", f"it maps to over {self._max_record_bytes} bytes"
                )
            else:
                pairs += [(k, v) for k, v in record_pairs if not k or self._erasures.admit_record(k, record)]
        build_dead_letter = InputBatch([], partial(get_kafka_metadata, records)).build_dead_letter
        dead_letters = list(map(build_dead_letter, sorted(rejected.values())))
        metrics.EVENTS.labels(self.name).inc(len(pairs))
        for dead_letter in dead_letters:
            metrics.DEAD_LETTERS.labels(self.name, dead_letter.cause).inc()
        columns = [pa.array([pair[side] for pair in pairs], pa.binary()) for side in range(2)]
        outputs: Outputs = [
            ("events", pa.record_batch(columns, ["key", "value"])),
            ("dead-letters", dead_letters),
        ]
        return [(name, messages) for name, messages in outputs if len(messages)]

    def _map_events(
        self, records: Sequence[Any]
    ) -> tuple[dict[int, list[dict[str, Any]]], dict[int, RejectedRecord]]:
        """Return the events and the rejections of the JSON `records`, by record index."""
        events: dict[int, list[dict[str, Any]]] = defaultdict(list)
        rejected: dict[int, RejectedRecord] = {}
        for rows, table in self._map_records(records):
            for index, event in zip(
                table[ROW_NUMBER].to_pylist(), to_event_dicts(to_event_batch(table)), strict=True
            ):
                events[index].append(event)
            for row in rows.get_rejected_rows().drop_columns("value").to_pylist():
                if row["cause"] == "filtered":
                    FILTERED_ROWS.labels(self.name).inc()
                else:
                    rejected.setdefault(row["record"], RejectedRecord(**row))
        return events, rejected

    def _map_erased_key(self, key: bytes | None) -> bytes | None:
        """Return the card that a null value under `key` erases, or None if `key` names no card.

        `key` is the card as the source spells it, or a JSON object with the card's columns.
        """
        field = self._job.key
        if not (self._job.supports_tombstones and field and key) or describe_binary_value(key):
            return None
        try:
            card = key.decode()
            if card.startswith("{"):
                row = msgspec.json.decode(key)
                columns = to_list(self._mapping.columns.get(field, field))
                card = " ".join(str(reduce(getitem, name.split("."), row)) for name in columns)
            elif card.startswith('"'):
                card = msgspec.json.decode(key)
        except (*JSON_ERRORS, LookupError, TypeError):
            return None
        return str(self._mapping.values.get(field, {}).get(card, card)).encode()

    def get_event_times(self, records: Sequence[Any]) -> list[int]:
        """Return each record's earliest event time. One without events gets the previous record's."""
        times = np.full(len(records), LATEST_TIME)
        for _, table in self._map_records(records):
            np.minimum.at(times, table[ROW_NUMBER].to_numpy(), get_available_times(table))
        return fill_missing_times(times)

    def _map_records(self, records: Sequence[Any]) -> Iterator[tuple[Rows, pa.Table]]:
        readable = [(i, record.value) for i, record in enumerate(records) if not _check_record(i, record)]
        for start in range(0, len(readable), MAX_MAPPED_RECORDS):
            for rows in parse_json_records(readable[start : start + MAX_MAPPED_RECORDS]):
                yield rows, self._mapper.map_rows(rows)

    def _encode_events(self, events: list[dict[str, Any]], is_array: bool) -> list[KeyValue]:
        """An array becomes one array per key, since it marks a complete frame for the motion job."""
        key = self._job.key
        if not is_array:
            return [(event[key].encode() if key else None, _encode(event)) for event in events]
        groups = defaultdict(list)
        for event in events:
            groups[event[key].encode() if key else None].append(event)
        return [(group_key, _encode(group)) for group_key, group in groups.items()]


async def run_bridge(job: Job, mapping: Mapping, settings: Settings) -> None:
    """Run one task that merges all partitions of `mapping.topic` by event time: a card may be in any."""
    if mapping.job not in (None, job.name):
        raise CityaheadError(f"the mapping is for {mapping.job}, not {job.name}")
    if not mapping.topic or mapping.topic == settings.get_topic(job.topic):
        raise CityaheadError(
            "name the topic to read, other than the job's own, with --topic or in the mapping file"
        )
    async with clients.open_admin(settings) as admin:
        if mapping.topic not in await get_partition_counts(admin):
            raise CityaheadError(f"there is no topic {mapping.topic}")
    processor, events_topic = BridgeProcessor(job, mapping, StateManager()), settings.get_topic(job.topic)
    topology = Topology(
        name=processor.name,
        input=mapping.topic,
        outputs={
            "events": OutputTopic(events_topic, None, lru_cache(1 << 18)(KEY_HASHES[settings.partitioner])),
            "dead-letters": OutputTopic(settings.get_topic(f"{processor.name}.dead-letters"), "cause"),
        },
        partition_count=get_default_partition_count(settings, job),
        create_processor=lambda state, topics: BridgeProcessor(
            job, mapping, state, get_max_record_bytes(topics[events_topic])
        ),
        get_event_times=processor.get_event_times,
    )
    await run_topologies([topology], settings)
