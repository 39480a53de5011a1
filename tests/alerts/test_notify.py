"""`cityahead notify`, from a real topic to a local server."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from cityahead.operators.alerts.messages import Alert
from tests.driver import cli, get_cli_error

FIELDS = {"id": "e1", "job": "flow", "rule": "crowding", "kind": "threshold", "entity": "<!channel>"}
ALERTS = [
    Alert(**FIELDS, time="2027-01-04T08:00:00.000Z", state=state, message="<!channel> & *co*", limit=5.0)
    for state in ("raised", "cleared")
]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.payloads.append(payload)
        if status:
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Answers with `statuses`, in which None closes the connection, and then accepts."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.payloads, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture
def notify_command(city, monkeypatch):
    monkeypatch.setattr("cityahead.pipeline.logs.configure_logs", lambda level: None)
    city.create_topic("flow.alerts", 1)
    values = [msgspec.json.encode(ALERTS[0]), b"{}", msgspec.json.encode(ALERTS[1])]
    city.produce("flow.alerts", [(b"x", value) for value in values])
    return "notify", *city.flags, "--stop-at-end", "--webhook"


def test_delivery_retries_and_continues_after_a_refusal_with_nothing_lost(notify_command, server):
    command = *notify_command, f"{server.url}/services/SECRET"
    server.statuses += [503, None, 429, 200, 404]
    refused = cli(*command, check=False)
    assert "HTTP status 404" in refused.err and "SECRET" not in refused.err + refused.out
    for _ in range(2):
        cli(*command)
        assert [payload["state"] for payload in server.payloads] == ["raised", "cleared"]
    assert server.payloads[0]["text"] == "[raised] crowding: &lt;!channel&gt; &amp; *co*"
    assert server.payloads[0]["mrkdwn"] is False


def test_each_url_gets_every_alert_and_alertmanager_gets_its_own_form(notify_command, server):
    cli(*notify_command, server.url)
    cli(*notify_command, f"{server.url}/api/v2/alerts")
    _, _, [raised], [cleared] = server.payloads
    assert raised["labels"] == cleared["labels"] and raised["labels"]["alertname"] == "crowding"
    assert all(isinstance(value, str) for value in raised["annotations"].values())
    raised_end, cleared_end = (datetime.fromisoformat(alert["endsAt"]) for alert in (raised, cleared))
    assert cleared_end <= datetime.now(UTC) < raised_end


def test_binary_alert_stops_the_delivery_instead_of_being_skipped(notify_command, city, server):
    city.produce("flow.alerts", [(b"x", b"\0\0\0\0\1avro")])
    assert "set schema_registry" in get_cli_error(*notify_command, server.url)


def test_invalid_url_and_missing_topic_are_errors(city, server, monkeypatch):
    monkeypatch.setattr("cityahead.pipeline.logs.configure_logs", lambda level: None)
    assert "starts with https://" in get_cli_error("notify", "--webhook", "SECRET")
    assert "add [[alerts]] rules" in get_cli_error("notify", "--webhook", server.url, *city.flags)
