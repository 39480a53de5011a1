"""The dashboard and `subscribe` on a real broker."""

import json
import os
import pty
import subprocess
from urllib.request import urlopen

import pytest

from cityahead.cli.terminal import format_header, format_row
from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.processor import OUTPUTS
from tests.dashboard.conftest import MARKUP
from tests.dashboard.messages import encode_forecast
from tests.dashboard.process import DashboardProcess
from tests.destination.taps import commute, taps
from tests.driver import CITYAHEAD, cli


def test_dashboard_starts_before_the_topics_exist_and_reads_worker_output(city):
    server = DashboardProcess(city.start("dashboard", "--port", 0))
    server.wait_until(lambda: "No output topic" in server.get_json("status")["notice"], "the notice")
    city.publish("destination", taps(*commute("Opera", "Central", 3)))
    city.produce("card-swipes", [(b"secret-card", b"secret-card, and no JSON")])
    server.wait_until(lambda: server.get_job("destination")["lag"] == 13, "the lag of a job with no worker")
    city.start_worker("destination")

    def get_job_if_caught_up():
        job = server.get_job("destination")
        return (
            job["lag"] == 0
            and job["message_counts"].get("predictions") == 6
            and job["dead_letter_counts"]
            and job
        )

    job = server.wait_until(get_job_if_caught_up, "the worker's outputs")
    assert job["dead_letter_counts"] == {"malformed": 1}
    server.wait_until(lambda: any(server.get_job("destination")["rates"]), "throughput")
    assert server.get_json("status")["notice"] == "" and "secret" not in str(server.get_json("status"))
    assert server.get_json("destination", "origins")["origins"] == {}  # One card is below MIN_CARD_COUNT.
    assert server.process.terminate() == 0


def test_restarted_server_reports_catching_up_and_never_serves_an_old_forecast(city):
    city.create_topic("flow.predictions", 1)
    city.produce("flow.predictions", [(b"Opera", encode_forecast("Opera", hour)) for hour in range(5000)])
    server = DashboardProcess(city.start("dashboard", "--port", 0))
    while (response := server.get_response("flow", "entities", "Opera", "forecast"))[0] != 200:
        assert response == (503, {"error": "catching up with the output of flow"})
    assert response[1] == json.loads(encode_forecast("Opera", 4999))

    with urlopen(f"{server.url}api/v1/flow/events?entity=Central", timeout=60) as stream:
        assert stream.readline() == b": keepalive\n"
        messages = [encode_forecast(name, 5000) for name in ("Opera", "Central")]
        city.produce("flow.predictions", [(b"key", message) for message in messages])
        assert next(line for line in stream if line.startswith(b"data:")) == b"data: %s\n" % messages[1]


def test_subscribe_prints_a_table_in_a_terminal_and_json_lines_in_a_pipe(city, replays):
    message = json.loads((replays / "flow/predictions.jsonl").read_text().splitlines()[0])
    message["entity"] = "[red]Opera\x1b[2J"
    city.create_topic("flow.predictions", 1)
    city.produce("flow.predictions", [(b"key", None), (b"key", json.dumps(message).encode())])
    command = ["subscribe", "flow", "--from-start", "--stop-at-end", *city.flags]
    assert [json.loads(line) for line in cli(*command).out.splitlines()] == [message]
    master_fd, slave_fd = pty.openpty()
    subprocess.run([CITYAHEAD, *command], stdout=slave_fd, check=True)
    header, line = os.read(master_fd, 10_000).decode().splitlines()
    os.close(master_fd), os.close(slave_fd)
    assert line.index("[red]Opera\N{REPLACEMENT CHARACTER}[2J") == header.index("entity")
    assert line.index(f"pickups {message['forecast']['pickups'][0]:.3g} (") == header.index("prediction")


def test_subscribe_exits_without_an_error_message_when_its_pipe_closes(city):
    city.create_topic("flow.scores", 1)
    city.produce("flow.scores", [(b"key", b"1" * 1000)] * 300)
    command = [CITYAHEAD, "subscribe", "flow", "--scores", "--from-start", *city.flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    city.processes.append(
        child := subprocess.Popen(command, **pipes, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    )
    child.stdout.readline()
    child.stdout.close()
    child.wait(60)
    assert child.stderr.read() == b""


@pytest.mark.parametrize("job", JOB_NAMES)
def test_every_kind_of_message_has_a_row(replays, job):
    rows = [
        format_row(output, line)
        for output in OUTPUTS
        for line in (replays / job / f"{output}.jsonl").read_bytes().splitlines()[:50]
    ]
    assert len(rows) > 50 and not [text for text in rows if text.startswith("{")]
    assert (
        format_header("scores").endswith("model (baseline)")
        and format_row("scores", MARKUP.encode()) == MARKUP
    )
