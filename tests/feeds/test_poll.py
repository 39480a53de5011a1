"""`cityahead poll` between a local server and a real broker. Each call of the command is a restart."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import pytest
from yarl import URL

from cityahead.operators.events import MINUTE_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.registry import find_job
from cityahead.pipeline.feeds import client, poller
from cityahead.pipeline.feeds.gbfs import GbfsFeed
from tests.driver import cli, get_cli_error
from tests.services.json_server import serve_json

TOPIC = find_job("sensor").topic
START_MS = parse_epoch_ms("2026-05-04T08:00:00Z")


@pytest.fixture(autouse=True)
def unchanged_logging(monkeypatch):
    """The command would configure the logs of the whole test process."""
    monkeypatch.setattr("cityahead.pipeline.logs.configure_logs", lambda _: None)


def make_status(minute, version=2):
    time_ms, bikes = (
        START_MS + minute * MINUTE_MS,
        "num_bikes_available" if version < 3 else "num_vehicles_available",
    )
    stations = [
        {"station_id": "007", bikes: minute, "num_docks_available": 9, "is_installed": True},
        {"station_id": "removed", bikes: 0, "is_installed": False},
    ]
    last_updated = time_ms // 1000 if version < 3 else format_rfc3339([time_ms])[0]
    return {"last_updated": last_updated, "ttl": 300, "data": {"stations": stations}}


def record_sleeps(monkeypatch, module, max_count):
    """Replace the waits of `module`, and cancel the wait after `max_count` of them."""
    delays = []

    async def sleep(delay_s):
        if len(delays) == max_count:
            raise asyncio.CancelledError
        delays.append(delay_s)

    monkeypatch.setattr(module, "asyncio", SimpleNamespace(sleep=sleep))
    return delays


@pytest.mark.parametrize("version", [2, 3])
def test_gbfs_update_is_written_once_across_restarts(city, version):
    minutes = iter([1, 1, 2])

    def respond(request):
        feeds = {"feeds": [{"name": "station_status", "url": f"{url}/status.json"}]}
        discovery = {"last_updated": 0, "data": {"en": feeds} if version < 3 else feeds}
        return 200, {}, discovery if request.path == "/gbfs.json" else make_status(next(minutes), version)

    with serve_json(respond) as url:
        reports = [cli("poll", "gbfs", f"{url}/gbfs.json", "--once", *city.flags).out for _ in range(3)]
    assert [report.splitlines()[-1][0] for report in reports] == ["1", "0", "1"]
    assert city.read_messages(TOPIC) == [
        {"sensor": "007", "time": START_MS + minute * MINUTE_MS, "bikes": minute, "docks": 9}
        for minute in (1, 2)
    ]


def test_ttl_and_retry_after_are_honoured_and_a_later_error_is_survived(city, monkeypatch):
    responses = iter(
        [(429, {"Retry-After": 120}, {}), (200, {}, make_status(1)), (404, {}, {}), (200, {}, make_status(2))]
    )
    retry_delays, poll_delays = record_sleeps(monkeypatch, client, 9), record_sleeps(monkeypatch, poller, 2)
    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: 0))
    with serve_json(lambda _: next(responses)) as url, pytest.raises(asyncio.CancelledError):
        asyncio.run(poller.Poller(GbfsFeed(URL(url)), city.settings, interval_s=60).run())
    assert (retry_delays, poll_delays) == ([120], [300, 300])
    assert [reading["bikes"] for reading in city.read_messages(TOPIC)] == [1, 2]


def test_retry_after_may_be_a_date():
    header = format_datetime(datetime.now(UTC) + timedelta(hours=2), usegmt=True)
    assert 3600 < client.parse_retry_after(header) <= 7200 and client.parse_retry_after("soon") is None


def test_first_error_names_the_cause_without_the_query(city):
    with serve_json(lambda _: (200, {}, {"last_updated": 0, "data": {"bikes": []}})) as url:
        error = get_cli_error("poll", "gbfs", f"{url}/free.json?key=secret", *city.flags)
    assert "station_status" in error and "secret" not in error


def make_observation(minute, result, thing_id=1, unit="ppb"):
    thing = {"@iot.id": thing_id, "name": "roof"}
    stream = {"Thing": thing, "ObservedProperty": {"name": "NO2"}, "unitOfMeasurement": {"symbol": unit}}
    return {
        "phenomenonTime": format_rfc3339([START_MS + minute * MINUTE_MS])[0],
        "result": result,
        "Datastream": stream,
    }


def test_sensorthings_pages_late_observations_and_an_interrupted_poll(city):
    observations = [make_observation(minute, minute) for minute in (0, 100, 200)]
    failing_offsets, start_times = {2}, []

    def respond(request):
        address = URL(request.path)
        start_times.append(address.query["$filter"].removeprefix("phenomenonTime ge "))
        selected = [o for o in observations if o["phenomenonTime"] >= start_times[-1]]
        offset = int(address.query.get("$skip", 0))
        if offset in failing_offsets or address.path != "/v1.1/Observations":
            return 404, {}, {}
        link = {"@iot.nextLink": f"{url}{address.update_query({'$skip': offset + 2})}"}
        return 200, {}, {"value": selected[offset : offset + 2], **(link if selected[offset + 2 :] else {})}

    with serve_json(respond) as url:
        arguments = (
            "poll",
            "sensorthings",
            f"{url}/v1.1",
            "--from",
            "2026-05-01T00:00:00Z",
            "--once",
            *city.flags,
        )
        assert "HTTP 404" in get_cli_error(*arguments)
        failing_offsets.clear()
        cli(*arguments)
        observations += [make_observation(190, "7", 2, "mg/l"), make_observation(210, None)]
        cli(*arguments)
    assert start_times[-1] == "2026-05-04T10:20:00.000Z"
    assert city.read_messages(TOPIC) == [
        *(
            {"sensor": "roof", "time": START_MS + minute * MINUTE_MS, "NO2": minute}
            for minute in (0, 100, 200)
        ),
        {"sensor": "roof (2)", "time": START_MS + 190 * MINUTE_MS, "NO2 (mg/l)": 7},
    ]
