"""The CPU time of decoding swipes from a schema registry's formats, against fastavro alone.

python -m benchmarks.registry [RECORDING]
"""

import json
import sys
import time
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import fastavro

from cityahead.operators.events import EventBatch
from cityahead.operators.registry import find_job
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.codecs.schema_registry import SchemaRegistry
from cityahead.pipeline.codecs.transcoder import Transcoder
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.read import read_events
from cityahead.pipeline.settings import Settings
from tests.codecs.serializers import AVRO_SWIPE, create_swipe_serializer, serialize_record
from tests.driver import simulation
from tests.services.schema_registry import serve_registry

SWIPE_COUNT, BATCH_SIZE, REPEAT_COUNT = 20_000, 2000, 3


def measure_microseconds(run: Callable[[], object]) -> float:
    """Return the least CPU time of `run`, per swipe."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.thread_time()
        run()
        durations.append(time.thread_time() - start_time)
    return round(min(durations) / SWIPE_COUNT * 1e6, 2)


def main(recording: str | None = None) -> None:
    job = find_job("destination")
    events = read_events([Path(recording)], job, job.schema) if recording else simulation(job.name).events
    swipes, decoder = to_event_dicts(events.take(slice(SWIPE_COUNT))), JsonDecoder(job, job.schema)
    with serve_registry() as registry:
        transcoder = Transcoder(SchemaRegistry(Settings(schema_registry=registry.url)))
        for format_name in ("avro", "protobuf"):
            serializer = create_swipe_serializer(registry, format_name)
            pairs = [(swipe["card"].encode(), serialize_record(serializer, swipe).value) for swipe in swipes]
            originals = [
                SimpleNamespace(key=key, value=value, headers=(), timestamp=0) for key, value in pairs
            ]
            transcoder.load_schemas(originals[:1])

            def decode_swipes(records: list = originals, pairs: list = pairs) -> list:
                for record, (_, value) in zip(records, pairs, strict=True):
                    record.value = value
                transcoder.convert_records(records)
                starts = range(0, len(records), BATCH_SIZE)
                return [
                    part for start in starts for part in decoder.decode(records[start : start + BATCH_SIZE])
                ]

            result = {"format": format_name, "cityahead_us": measure_microseconds(decode_swipes)}
            result["equals_json"] = to_event_dicts(EventBatch.concatenate(decode_swipes())) == swipes
            if format_name == "avro":
                schema = fastavro.parse_schema(AVRO_SWIPE)
                result["fastavro_us"] = measure_microseconds(
                    lambda pairs=pairs, schema=schema: [
                        fastavro.schemaless_reader(BytesIO(v[5:]), schema) for _, v in pairs
                    ]
                )
            print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
