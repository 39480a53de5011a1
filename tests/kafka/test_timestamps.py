import asyncio
import time

import msgspec

from cityahead.operators.events import DAY_MS
from cityahead.operators.registry import find_job
from cityahead.operators.watermark import FUTURE_DATED_DETAIL
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.record import record
from tests.driver import cli, load_bundled_model, read_jsonl


def test_worker_and_replay_of_its_capture_reject_the_same_future_dated_events(city, tmp_path):
    metadata, now_ms = load_bundled_model("flow").metadata, int(time.time() * 1000)
    city.create_topic("station-flows", 1)

    async def produce_reports():
        """Two of three stations are a day ahead in one step."""
        async with clients.open_producer(city.settings) as producer:
            for index in range(10):
                timestamp = now_ms - (10 - index) * metadata.step_ms
                for station in "ABC":
                    skew_ms = DAY_MS if index == 7 and station != "C" else 0
                    event = {"station": station, "time": timestamp + skew_ms, metadata.channels[0]: 5}
                    topic, value = city.settings.get_topic("station-flows"), msgspec.json.encode(event)
                    await producer.send_and_wait(topic, value, timestamp_ms=timestamp)

    asyncio.run(produce_reports())
    city.start_worker("flow", grace_ms=0)
    predictions = city.read_messages("flow.predictions", at_least=30)
    dead_letters = city.read_messages("flow.dead-letters", at_least=2)
    assert (
        len(predictions) == 30 and [letter["detail"] for letter in dead_letters] == [FUTURE_DATED_DETAIL] * 2
    )

    asyncio.run(record(city.settings, find_job("flow"), tmp_path / "capture.parquet"))
    cli("replay", "flow", tmp_path / "capture.parquet", "--repo", BUNDLED_REPOSITORY, "--out", tmp_path)
    assert read_jsonl(tmp_path / "dead-letters.jsonl") == dead_letters
    assert {p["id"] for p in read_jsonl(tmp_path / "predictions.jsonl")} == {p["id"] for p in predictions}
