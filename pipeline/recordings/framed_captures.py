"""Converts the Avro and Protobuf records of a capture that was made without the setting `schema_registry`."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.compute as pc

from cityahead.pipeline.codecs.schema_registry import SchemaRegistry
from cityahead.pipeline.codecs.transcoder import Transcoder
from cityahead.pipeline.settings import load_settings


def transcode_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield `batches` with their framed keys and values as JSON, if `schema_registry` is set now."""
    transcoder = None
    for batch in batches:
        is_framed = pc.less(batch["value"], b"\x02").true_count  # The magic byte is 0 or 1.
        if is_framed and transcoder is None and (settings := load_settings()).schema_registry:
            transcoder = Transcoder(SchemaRegistry(settings))
        if is_framed and transcoder:
            records = [
                SimpleNamespace(**row, headers=()) for row in batch.select(["key", "value"]).to_pylist()
            ]
            transcoder.load_schemas(records)
            transcoder.convert_records(records)
            for name in ("key", "value"):
                column = pa.array([getattr(record, name) for record in records], pa.binary())
                batch = batch.set_column(batch.schema.get_field_index(name), name, column)
        yield batch
