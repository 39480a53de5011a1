"""The dashboard on a replay directory."""

import json
import shutil
import socket
import subprocess

import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.messages import Score, format_rfc3339
from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.dashboard.conftest import CARD_PREFIX, MARKUP
from tests.dashboard.process import start_dashboard
from tests.doc_examples import read_code_blocks
from tests.driver import assert_close, cli, get_cli_error, read_jsonl
from tests.services.process import find_free_port


@pytest.mark.parametrize("job", JOB_NAMES)
def test_metrics_match_the_replay_summary(dashboard, replays, job):
    summary = json.loads((replays / job / "summary.json").read_text())
    assert {
        name: count for name, count in dashboard.get_job(job)["message_counts"].items() if name != "alerts"
    } == {name: count for name, count in summary["messages"].items() if count}
    totals = combine_scores([Score(**score) for score in summary["scores"]], by_horizon=False)
    assert totals
    for total in totals:
        [version] = dashboard.get_json(job, "scores", **{"channel": total.channel} if total.channel else {})
        assert_close(
            version["total"], {"count": total.count, "model": total.model, "baseline": total.baseline}
        )
        assert sum(point["count"] for point in version["points"]) == total.count


def test_no_response_contains_a_card_id(dashboard, replays):
    card = read_jsonl(replays / "destination/predictions.jsonl")[0]["entity"]
    [dead_letter] = read_jsonl(replays / "destination/dead-letters.jsonl")
    paths = [("origins",), ("origins", MARKUP, "arrivals"), ("scores",)]
    responses = json.dumps(
        [dashboard.get_json("status"), *(dashboard.get_json("destination", *p) for p in paths)]
    )
    assert card.startswith(CARD_PREFIX)
    for text in (CARD_PREFIX, dead_letter["value"][:16], dead_letter["detail"][:16]):
        assert text not in responses
    entity_paths = [("entities", card, part) for part in ("forecast", "history", "scores", "explanations")]
    for path in (("entities",), ("events",), ("alerts",), *entity_paths):
        status, body = dashboard.get_response("destination", *path)
        assert status == 404 and body["error"].endswith("no card-level data is served")


@pytest.mark.parametrize("job", ["flow", "sensor", "motion"])
def test_first_and_last_forecast_equal_the_replays_messages(dashboard, replays, job):
    predictions = read_jsonl(replays / job / "predictions.jsonl")
    for expected, query in ((predictions[0], {"at": predictions[0]["time"]}), (predictions[-1], {})):
        query |= {"scene": expected["scene"]} if job == "motion" else {}
        assert dashboard.get_json(job, "entities", expected["entity"], "forecast", **query) == expected


def test_entity_scores_add_up_to_the_published_scores(dashboard, replays):
    names = [summary["entity"] for summary in dashboard.get_json("flow", "entities")["entities"]]
    scores = [
        Score(**score | {"version": 1})
        for name in names
        for score in dashboard.get_json("flow", "entities", name, "scores")
    ]
    published = [Score(**score) for score in read_jsonl(replays / "flow/scores.jsonl")]
    for actual, expected in zip(combine_scores(scores), combine_scores(published), strict=True):
        assert (actual.channel, actual.horizon, actual.count) == (
            expected.channel,
            expected.horizon,
            expected.count,
        )
        assert_close([actual.model, actual.baseline], [expected.model, expected.baseline], tolerance=0.02)


def test_next_times_lead_through_every_frame_of_a_scene(dashboard, replays):
    expected, actual = {}, {}
    for prediction in read_jsonl(replays / "motion/predictions.jsonl"):
        if prediction["scene"] == "Riverside":
            expected.setdefault(prediction["time"], {})[prediction["entity"]] = prediction["x"]
    [time] = [
        s["start"] for s in dashboard.get_json("motion", "scenes")["scenes"] if s["scene"] == "Riverside"
    ]
    while time:
        frame = dashboard.get_json("motion", "scenes", "Riverside", "frame", at=time)
        actual[time] = {agent["entity"]: agent["x"] for agent in frame["agents"]}
        assert all(explanation["time"] <= time for explanation in frame["explanations"])
        time = frame["next"]
    assert actual == expected and frame["explanations"]
    assert dashboard.get_json("motion", "scenes", "Riverside", "lanes")
    assert dashboard.get_response("motion", "scenes", "Nowhere", "lanes")[0] == 404


def test_curl_examples_in_the_docs_run(dashboard):
    [script] = read_code_blocks("api", "sh")
    script = script.replace("http://127.0.0.1:8050/", dashboard.url)
    output = subprocess.run(["bash", "-ec", script], check=True, capture_output=True, text=True).stdout
    assert '"entity":"Opera"' in output and '"entity":"Old Town","horizon":2' in output


def test_parquet_replay_gives_the_same_forecasts(dashboard, replays, tmp_path):
    flags = ["--repo", BUNDLED_REPOSITORY, "--out", tmp_path / "out", "--parquet", "--explain", "none"]
    cli("replay", "sensor", replays / "sensor.jsonl", "--from", format_rfc3339([DEMO_START])[0], *flags)
    with start_dashboard(tmp_path, "dashboard", "--replay", tmp_path / "out") as server:
        server.wait_until_ready()
        for path in (("entities",), ("entities", MARKUP, "history"), ("scores",)):
            assert server.get_json("sensor", *path) == dashboard.get_json("sensor", *path)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:1", 200), ("city.test", 403), ("127.0.0.1.city.test", 403), ("a:b", 403)],
)
def test_only_loopback_names_are_served(dashboard, host, status):
    assert [dashboard.send_request(path, Host=host)[0] for path in ("/healthz", "/api/v1/status")] == [
        200,
        status,
    ]


def test_stalled_client_does_not_block_other_requests(dashboard):
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", dashboard.port))
        stalled.sendall(
            b"GET /api/v1/motion/scenes/Riverside/lanes HTTP/1.1\r\nHost: localhost\r\n\r\n" * 600
        )
        assert dashboard.get_json("flow", "entities")["entities"]


def test_replay_in_a_directory_of_any_name_opens_and_a_truncated_line_is_counted(replays, tmp_path):
    shutil.copytree(replays / "sensor", tmp_path / "run")
    with (tmp_path / "run/predictions.jsonl").open("ab") as file:
        file.write(b'{"id": "\xff')
    with start_dashboard(tmp_path, "dashboard", "--replay", tmp_path) as server:
        server.wait_until_ready()
        assert server.get_job("sensor")["message_counts"]["unreadable"] == 1
        assert [job["name"] for job in server.get_json("status")["jobs"]] == ["sensor"]
        assert server.get_json("sensor", "entities")["entities"]
        assert server.process.terminate() == 0


def test_invalid_usage_gives_a_one_line_error(dashboard, replays, tmp_path):
    closed_address = f"127.0.0.1:{find_free_port()}"
    assert "summary.json" in get_cli_error("dashboard", "--replay", tmp_path)
    assert "--brokers" in get_cli_error("dashboard", "--replay", replays, "--brokers", closed_address)
    assert "--port" in get_cli_error("dashboard", "--replay", replays, "--port", dashboard.port)
    assert f"Kafka at {closed_address}" in get_cli_error(
        "dashboard", "--brokers", closed_address, "--port", 0
    )
    shutil.copy(replays / "flow/summary.json", tmp_path)
    assert "predictions.jsonl" in get_cli_error("dashboard", "--replay", tmp_path)
    assert "CITYAHEAD_API_TOKEN" in get_cli_error("dashboard", "--replay", replays, "--host", "0.0.0.0")
