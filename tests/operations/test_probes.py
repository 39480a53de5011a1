import json
import subprocess
import sys
import time

from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka.topics import ensure_topic
from tests.operations.probes import get, metric
from tests.services.process import find_free_port


def test_not_ready_while_restoring_and_healthy_while_idle(city):
    port, record_count, state_topic = find_free_port(), 60_000, city.settings.get_topic("destination.state")
    city.create_topic("card-swipes", partitions=1)
    city.call_admin(lambda admin: ensure_topic(admin, city.settings, state_topic, 1, compact=True))
    city.produce("destination.state", [(b"filler:%d" % index, b"x") for index in range(record_count)])
    worker = city.start(
        "run", "destination", "--repo", BUNDLED_REPOSITORY, http_port=port, stuck_after_ms=2500
    )
    responses = []
    while not responses or responses[-1][0] != 200:
        assert worker.child.poll() is None, worker.output()
        responses.append(get(port, "/readyz"))
        time.sleep(0.02)
    worker.wait_until(lambda: "unit restored" in worker.output(), "the task to start")
    assert any(status == 503 and "destination.0" in text for status, text in responses)
    time.sleep(3)
    assert metric(port, "state_records") >= record_count
    assert get(port, "/healthz") == (200, "ok\n")


def test_libraries_log_json_and_nothing_below_warning():
    script = """if True:
        import logging, warnings
        from cityahead.pipeline.logs import configure_logs
        configure_logs("debug")
        logging.getLogger("aiokafka.conn").debug("a record")
        logging.getLogger("aiokafka.conn").warning("lost %s", "a broker")
        logging.getLogger("faust.agents").error("crashed", exc_info=ValueError("two\\nlines"))
        warnings.warn("deprecated")
    """
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True
    ).stderr.splitlines()
    kafka, faust, warning = map(json.loads, lines)
    assert (kafka["logger"], kafka["event"]) == ("aiokafka.conn", "lost a broker")
    assert "two\nlines" in faust["exception"]
    assert "deprecated" in warning["event"]
