"""The HTTP API on hand-made messages."""

import asyncio
import json

import pytest
from aiohttp import ClientPayloadError
from aiohttp.test_utils import TestClient, TestServer

from cityahead.errors import CityaheadError
from cityahead.operators.events import HOUR_MS
from cityahead.operators.registry import find_job
from cityahead.pipeline.dashboard import events
from cityahead.pipeline.dashboard.server import create_dashboard_application
from cityahead.pipeline.dashboard.state import DashboardState, JobState
from cityahead.pipeline.dashboard.usual import WeeklyMeans
from cityahead.pipeline.http.access import AccessPolicy
from tests.dashboard.messages import encode_alert, encode_forecast, format_hour
from tests.dashboard.process import start_dashboard

ODD_IDS = ["a/b", "a%2Fb", "..", "null", "{x}", "a b+c?d#e", "'; DROP TABLE messages; --", '"<b>', "北京\n\0"]
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """For two days Opera observes the hour of day, Central observes 10, and Airport stops at hour 40."""
    directory = tmp_path_factory.mktemp("api")
    predictions = [encode_forecast(name, 47, observed=index) for index, name in enumerate(ODD_IDS)]
    for hour in range(48):
        predictions += [
            encode_forecast("Opera", hour, hour % 24, (hour % 24 + 2, hour % 24 + 5)),
            encode_forecast("Central", hour, 10, (-20, 30)),
            encode_forecast("Airport", hour, 11 if hour <= 40 else None, quality=["stale"] * (hour > 40)),
        ]
    alerts = [("1", "Opera", "raised"), ("2", "Central", "raised"), ("1", "Opera", "cleared", 5)]
    (directory / "predictions.jsonl").write_bytes(b"\n".join(predictions))
    (directory / "alerts.jsonl").write_bytes(b"\n".join(encode_alert(*alert) for alert in alerts))
    (directory / "summary.json").write_text('{"job": "flow", "messages": {}}')
    with start_dashboard(directory, "dashboard", "--replay", directory) as server:
        server.wait_until_ready()
        yield server


@pytest.mark.parametrize("entity", ODD_IDS)
def test_odd_id_round_trips_as_text(server, entity):
    forecast = server.get_json("flow", "entities", entity, "forecast")
    assert (forecast["entity"], forecast["observed"]) == (entity, {"n": ODD_IDS.index(entity)})
    assert entity in [
        item["entity"] for item in server.get_json("flow", "entities", search=entity)["entities"]
    ]


@pytest.mark.parametrize(
    ("path", "status", "parameter"),
    [
        ("flow/entities/Nowhere/forecast", 404, "entity"),
        ("flow/entities/%FF/history", 404, "entity"),
        ("tides/entities", 404, "job"),
        ("flow/entities?channel=m", 404, "channel"),
        ("flow/entities/Opera/forecast?at=1970-01-03T00:00:00Z", 404, "at"),
        ("flow/entities/Opera/forecast?at=1969-01-01T00:00:00Z", 404, "at"),
        ("flow/entities/Opera/forecast?at=1970-01-01T05:00:00", 400, "at"),
        ("flow/entities/Opera/forecast?time=1970-01-01T05:00:00Z", 400, "time"),
        ("flow/entities?limit=0", 400, "limit"),
        ("flow/entities?limit=1&limit=2", 400, "limit"),
        ("flow/entities?sort=size", 400, "sort"),
        ("flow/view", 404, None),
    ],
)
def test_error_is_json_and_names_the_parameter(server, path, status, parameter):
    actual_status, body = server.send_request(f"/api/v1/{path}")
    assert (actual_status, json.loads(body).get("parameter")) == (status, parameter)
    assert json.loads(body)["error"]


def test_at_selects_the_forecast_whose_step_contains_it(server):
    for at in (format_hour(5), format_hour(5.99), "1970-01-01T13:00:00+08:00"):
        assert server.get_json("flow", "entities", "Opera", "forecast", at=at)["time"] == format_hour(5)
    assert server.get_job("flow")["latest_time"] == format_hour(47)


def test_entities_are_sorted_and_paged(server):
    def list_names(**query):
        return [item["entity"] for item in server.get_json("flow", "entities", **query)["entities"]]

    assert list_names(limit=4, offset=3) == sorted([*ODD_IDS, "Airport", "Central", "Opera"])[3:7]
    assert list_names(sort="forecast", limit=1) == ["Opera"]
    assert list_names(sort="forecast", horizon=2, limit=2) == ["Central", "Opera"]
    assert list_names(sort="deviation", limit=3) == ["Central", "Opera", "Airport"]
    page = server.get_json("flow", "entities", sort="age", limit=1, recent=8)
    expected = {"entity": "Airport", "time": format_hour(47), "observed": {"n": None}, "age": 7 * 3600}
    expected["recent"] = [11] + [None] * 7
    assert page["entities"] == [
        expected | {"quality": ["stale"], "forecast": 11, "usual": 11, "deviation": 0}
    ]
    assert page["total"] == len(ODD_IDS) + 3


def test_entities_at_an_earlier_time_have_the_faults_of_that_time(server):
    assert server.get_json("flow", "entities", faulty=True, at=format_hour(40))["total"] == 0
    [summary] = server.get_json("flow", "entities", faulty=True, at=format_hour(43.5))["entities"]
    assert (summary["entity"], summary["time"], summary["age"]) == ("Airport", format_hour(43), 3 * 3600)


def test_usual_level_is_never_just_the_observation_itself():
    means = WeeklyMeans(0)
    for hour in range(30):
        means.add_value(hour * HOUR_MS, hour)
    assert [means.get_mean(hour * HOUR_MS) for hour in (3, 10, 34, 168 + 3)] == [15, None, 10, 3]


def test_history_pairs_each_observation_with_the_earlier_forecast(server):
    points = server.get_json("flow", "entities", "Opera", "history", at=format_hour(3), horizon=2)["points"]
    assert [point["observed"]["n"] for point in points] == [0, 1, 2, 3]
    assert [point["forecast"].get("n") for point in points] == [None, None, 5, 6]


def test_entity_scores_are_by_horizon(server):
    scores = server.get_json("flow", "entities", "Opera", "scores", at=format_hour(9))
    assert [(s["horizon"], s["count"], s["model"], s["baseline"]["mae"]) for s in scores] == [
        (1, 9, {"mae": 1, "rmse": 1, "covered": 1}, 1),
        (2, 8, {"mae": 3, "rmse": 3, "covered": 0}, 2),
    ]


def test_cleared_alert_is_not_open(server):
    assert [alert["id"] for alert in server.get_json("flow", "alerts")["alerts"]] == ["2"]
    assert server.get_json("flow", "alerts", state="cleared", entity="Opera")["total"] == 1
    assert server.get_json("flow", "alerts", at=format_hour(4))["total"] == 2
    assert server.get_job("flow")["open_alert_count"] == 1


def run_with_client(test, token=""):
    """Await `test(client, job_state)` against a server in this process."""
    job_state = JobState(find_job("flow"), max_bytes=None)
    state = DashboardState("topics", "city", {"flow": job_state})

    async def run():
        app = create_dashboard_application(state, AccessPolicy("127.0.0.1", token))
        async with TestClient(TestServer(app, shutdown_timeout=0)) as client:
            await test(client, job_state)

    asyncio.run(run())


def test_token_guards_every_endpoint_but_not_the_probes():
    async def check(client, job_state):
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "api.city.test"}
        document = await (await client.get("/api/v1/openapi.json", headers=headers)).json()
        assert len(document["paths"]) > 10
        for path in document["paths"]:
            for wrong_headers in ({}, {"Authorization": f"Bearer {TOKEN[:-1]}é"}):
                assert (await client.get(path, headers=wrong_headers)).status == 401
        statuses = [(await client.get(path)).status for path in ("/", "/healthz", "/metrics", "/readyz")]
        assert statuses == [200, 200, 200, 503]

    run_with_client(check, TOKEN)
    with pytest.raises(CityaheadError, match="at least 16"):
        AccessPolicy("127.0.0.1", "short")


def test_subscriber_that_overflows_its_buffer_is_disconnected(monkeypatch):
    monkeypatch.setattr(events, "MAX_BUFFERED_BYTES", 2000)

    async def check(client, job_state):
        job_state.phase = "ready"
        everything, filtered = [await client.get(f"/api/v1/flow/events{q}") for q in ("", "?entity=s7")]
        job_state.add_messages("predictions", [encode_forecast(f"s{index}", 0) for index in range(20)])
        with pytest.raises(ClientPayloadError):
            await everything.read()
        await filtered.content.readuntil(b"event: predictions\n")
        assert await filtered.content.readline() == b"data: %s\n" % encode_forecast("s7", 0)

    run_with_client(check)
