"""Avro and Protobuf on a real broker."""

import asyncio
import json

import msgspec
import pytest

from cityahead.operators.registry import find_job
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.recordings.batches import to_event_dicts
from tests.codecs.serializers import create_swipe_serializer, deserialize_avro, serialize_record
from tests.driver import cli, simulation
from tests.recordings.reading import read, save
from tests.services.process import wait_until

JOB = find_job("destination")
FORMAT_NAMES = ("avro", "protobuf", "json")


@pytest.fixture
def swipes():
    return to_event_dicts(simulation("destination").events.take(slice(60)))


def produce_swipes(city, registry, topic_name, swipes):
    """Write `swipes` to one partition, in each of the formats in turn."""
    serializers = [create_swipe_serializer(registry, name) for name in FORMAT_NAMES]
    city.create_topic(topic_name, 1)
    values = [serialize_record(serializers[index % 3], swipe).value for index, swipe in enumerate(swipes)]
    city.produce(
        topic_name, [(swipe["card"].encode(), value) for swipe, value in zip(swipes, values, strict=True)]
    )


def test_worker_lags_in_a_registry_outage_and_then_predicts_as_from_json(
    city, registry, swipes, tmp_path, monkeypatch
):
    produce_swipes(city, registry, JOB.topic, swipes)
    registry.is_available = False
    city.start_worker("destination", schema_registry=registry.url, output_format="avro", partitions=1)
    wait_until(lambda: registry.refused_count >= 2, "the worker to retry")
    registry.is_available = True
    path = save(tmp_path, "swipes.jsonl", msgspec.json.Encoder().encode_lines(swipes))
    cli("replay", "destination", path, "--repo", "model_repo", "--out", tmp_path / "out")
    expected = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
    wait_until(lambda: len(city.read_values("destination.predictions")) >= len(expected), "the predictions")
    values = city.read_values("destination.predictions")
    actual = {message["id"]: message for message in (deserialize_avro(registry, value) for value in values)}
    for message in map(json.loads, expected):
        assert actual[message["id"]]["destinations"][0] == pytest.approx(message["destinations"][0], abs=1e-3)
    assert len(values) == len(expected) > 10 and not city.read_values("destination.dead-letters")
    monkeypatch.setenv("CITYAHEAD_SCHEMA_REGISTRY", registry.url)
    lines = cli("subscribe", "destination", "--from-start", "--stop-at-end", *city.flags).out.splitlines()
    assert {json.loads(line)["id"] for line in lines} == set(actual)


def test_consumer_does_not_advance_while_the_registry_is_unavailable(city, registry, swipes):
    produce_swipes(city, registry, "raw", swipes)
    settings = city.settings.model_copy(update={"schema_registry": registry.url})

    async def read_cards():
        async with clients.open_consumer(settings, auto_offset_reset="earliest") as consumer:
            consumer.subscribe([settings.get_topic("raw")])
            registry.is_available, cards = False, []
            while not registry.refused_count:
                assert await consumer.getmany(timeout_ms=100) == {}
            registry.is_available = True
            while len(cards) < len(swipes):
                for records in (await consumer.getmany(timeout_ms=100)).values():
                    cards += [json.loads(record.value)["card"] for record in records]
            return cards

    assert asyncio.run(read_cards()) == [swipe["card"] for swipe in swipes]


def test_captures_made_with_and_without_the_setting_are_replayed(
    city, registry, swipes, tmp_path, monkeypatch
):
    produce_swipes(city, registry, JOB.topic, swipes)
    cli("record", "destination", "--out", tmp_path / "framed.parquet", *city.flags)
    assert "set schema_registry" in read(tmp_path / "framed.parquet", "destination")[1][0].detail
    monkeypatch.setenv("CITYAHEAD_SCHEMA_REGISTRY", registry.url)
    assert read(tmp_path / "framed.parquet", "destination") == (swipes, [])
    cli("record", "destination", "--out", tmp_path / "converted.parquet", *city.flags)
    registry.is_available = False
    assert read(tmp_path / "converted.parquet", "destination") == (swipes, [])


def test_bridge(city, registry, swipes, tmp_path):
    produce_swipes(city, registry, "raw", swipes)
    city.create_topic(JOB.topic, 1)
    flags = "--mapping", save(tmp_path, "m.toml", ""), "--topic", city.settings.get_topic("raw")
    city.start("bridge", "destination", *flags, schema_registry=registry.url)
    assert city.read_messages(JOB.topic, at_least=len(swipes)) == swipes
