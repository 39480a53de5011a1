"""A capture is a recording made by `record`: unchanged Kafka records, in a worker's read order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from cityahead.operators.events import ABSENT_TIME, Schema
from cityahead.operators.interfaces import Job
from cityahead.pipeline.batch import InputBatch, RecordMetadata
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.recordings.framed_captures import transcode_batches
from cityahead.pipeline.validation import JSON_ERRORS

COLUMNS = pa.schema(
    {
        "topic": pa.string(),
        "partition": pa.int32(),
        "offset": pa.int64(),
        "timestamp": pa.int64(),
        "key": pa.binary(),
        "value": pa.binary(),
    }
)
MAX_BATCH_RECORDS, MAX_BATCH_BYTES = 4096, 512 * 1024


class CapturedRecord(msgspec.Struct, gc=False):
    key: bytes | None
    value: bytes | None
    timestamp: int = ABSENT_TIME


@dataclass(frozen=True)
class CapturedBatch(InputBatch):
    records: Sequence[CapturedRecord]


def is_capture(parquet: pa.parquet.ParquetFile) -> bool:
    return bool(parquet.schema_arrow.equals(COLUMNS))


def _read_record_batches(parquet: pa.parquet.ParquetFile) -> Iterator[pa.RecordBatch]:
    for batch in transcode_batches(parquet.iter_batches(MAX_BATCH_RECORDS, use_threads=False)):
        row_count = int(np.ceil(len(batch) / (1 + batch["value"].nbytes // MAX_BATCH_BYTES)))
        yield from (batch[start : start + row_count] for start in range(0, len(batch), row_count))


def _find_channels(parquet: pa.parquet.ParquetFile, schema: Schema) -> list[str]:
    """Return the fields outside `schema` that hold a number more often than another non-null value."""
    decode, numeric_leads = msgspec.json.Decoder(dict[str, Any] | list[dict[str, Any]]).decode, Counter[str]()
    for batch in _read_record_batches(parquet):
        for value in batch["value"].drop_null().to_pylist():
            with suppress(*JSON_ERRORS):
                for event in decoded if isinstance(decoded := decode(value), list) else [decoded]:
                    for name, cell in event.items():
                        numeric_leads[name] += 1 if type(cell) in (int, float) else -(cell is not None)
    field_names = {field.name for field in schema.fields}
    return [name for name, lead in numeric_leads.items() if lead > 0 and name not in field_names]


def _get_record_metadata(batch: pa.RecordBatch, index: int) -> RecordMetadata:
    [row] = batch[index : index + 1].to_pylist()
    return RecordMetadata(
        {name: row[name] for name in ("topic", "partition", "offset")}, row["key"], row["value"]
    )


def read_capture(parquet: pa.parquet.ParquetFile, job: Job, schema: Schema) -> Iterator[CapturedBatch]:
    """Decode the capture `parquet` as the worker of `job` would."""
    decoder = JsonDecoder(
        job, schema.with_channels(_find_channels(parquet, schema)) if schema.open else schema
    )
    for batch in _read_record_batches(parquet):
        columns = batch["key"], batch["value"], batch["timestamp"].fill_null(ABSENT_TIME)
        records = list(map(CapturedRecord, *(column.to_pylist() for column in columns)))
        yield CapturedBatch(decoder.decode(records), partial(_get_record_metadata, batch), records)
