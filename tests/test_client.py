"""The Python client and the filters of `subscribe`, on a real broker."""

import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest

from cityahead.client import ApiError, AsyncClient, Client
from cityahead.errors import CityaheadError
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.partitioner import KEY_HASHES
from tests.dashboard.messages import encode_forecast, format_hour
from tests.dashboard.process import DashboardProcess
from tests.doc_examples import read_code_blocks
from tests.driver import cli, get_cli_error


@pytest.fixture
def settings(city):
    return {"brokers": city.settings.brokers, "prefix": city.settings.prefix, "partitions": 2}


def produce_forecasts(city, entities, hours):
    city.create_topic("flow.predictions", 1)
    city.produce("flow.predictions", [(b"key", encode_forecast(e, hour)) for hour in hours for e in entities])


def test_docs_example_runs_without_faust_or_a_model_runtime(city, monkeypatch):
    monkeypatch.setenv("CITYAHEAD_API_TOKEN", "0123456789abcdef")
    produce_forecasts(city, ["Opera", "../a b"], [0, 1])
    server = DashboardProcess(city.start("dashboard", "--port", 0))
    server.wait_until_ready()
    for name, value in (
        ("BROKERS", city.settings.brokers),
        ("PREFIX", city.settings.prefix),
        ("API_URL", server.url),
    ):
        monkeypatch.setenv(f"CITYAHEAD_{name}", value)
    [example] = [block for block in read_code_blocks("python", "python") if "Client()" in block]
    check = "import sys; assert not {'faust', 'onnxruntime', 'tritonclient'} & sys.modules.keys()"
    output = subprocess.run(
        [sys.executable, "-c", example + check], stdout=subprocess.PIPE, text=True, check=True
    )
    assert [line.split()[0] for line in output.stdout.splitlines()] == [format_hour(h) for h in (1, 0, 1)]

    at = datetime(1970, 1, 1, tzinfo=UTC)
    assert Client().get_forecast("flow", "../a b", at=at).id == "../a b@0"
    for client, entity, status in ((Client(), "Nowhere", 404), (Client(api_token="wrong"), "Opera", 401)):
        with pytest.raises(ApiError) as error:
            client.get_forecast("flow", entity)
        assert error.value.status == status


def test_subscribe_skips_aborted_and_foreign_records(city, settings):
    produce_forecasts(city, ["Opera"], [0])

    async def run():
        async with clients.open_producer(city.settings, f"{city.settings.prefix}.test") as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(
                city.settings.get_topic("flow.predictions"), encode_forecast("Opera", 1)
            )
            await producer.abort_transaction()
        await asyncio.to_thread(city.produce, "flow.predictions", [(b"key", b"{}")])
        return [m async for m in AsyncClient(**settings).subscribe("flow", from_start=True, stop_at_end=True)]

    with pytest.warns(UserWarning, match="skipped .* offset"):
        [message] = asyncio.run(run())
    assert isinstance(message, Forecast) and message.time == format_hour(0)


def test_group_resumes_after_the_messages_that_it_processed(city, settings):
    def subscribe():
        return Client(**settings).subscribe("flow", group="signs", from_start=True, stop_at_end=True)

    produce_forecasts(city, ["Opera"], range(150))
    messages = subscribe()
    assert [next(messages).time for _ in range(120)][-1] == format_hour(119)
    messages.close()
    assert [message.time for message in subscribe()] == [format_hour(hour) for hour in range(100, 150)]
    assert list(subscribe()) == []


def test_publish_keys_each_event_and_writes_nothing_if_one_is_invalid(city, settings):
    time = datetime(2027, 1, 4, tzinfo=UTC)
    taps = [
        {"card": np.int64(card), "time": time, "station": "Opera", "action": "enter"} for card in range(8)
    ]
    with pytest.raises(CityaheadError, match=r"events\[8\] is invalid.*action"):
        Client(**settings).publish("destination", [*taps, taps[0] | {"action": "leave"}])
    assert Client(**settings).publish("destination", taps) == 8
    records = city.read_records("card-swipes")
    assert sorted(record.key for record in records) == [b"%d" % card for card in range(8)]
    assert all(record.partition == KEY_HASHES["murmur2"](record.key) % 2 for record in records)

    with pytest.raises(CityaheadError, match="did not confirm"):
        Client(**settings).erase(["3"], timeout_s=0.1)
    assert [record.key for record in city.read_records("card-swipes") if record.value is None] == [b"3"] * 2


def test_command_filters_by_entity_and_reads_a_bridges_dead_letters(city):
    produce_forecasts(city, ["Opera", "Central"], [0, 1])
    city.create_topic("flow.bridge.dead-letters", 1)
    city.produce("flow.bridge.dead-letters", [(b"key", b'{"cause":"invalid"}')])
    command = ["subscribe", "flow", "--from-start", "--stop-at-end", *city.flags]
    lines = cli(*command, "--entity", "Central").out.splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["Central@0", "Central@1"]
    assert cli(*command, "--dead-letters", "--bridge").out == '{"cause":"invalid"}\n'
    assert "no entity" in get_cli_error(*command, "--scores", "--entity", "Central")
