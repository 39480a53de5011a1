import json

import numpy as np
import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.destination.simulation import swipes
from cityahead.operators.events import DAY_MS, HOUR_MS, EventBatch
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.motion.simulation import simulate_traffic
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.write import write_columns
from tests.dashboard.process import start_dashboard
from tests.driver import cli, read_jsonl, simulation

MARKUP = "<img src=x onerror=alert(1)>"
CARD_PREFIX = "card-of-"


def map_columns(events, **functions):
    columns = {
        name: np.array([function(v) for v in events[name]], object) for name, function in functions.items()
    }
    return EventBatch.from_columns(**events.columns | columns)


def replace_with_markup(name):
    return lambda value: MARKUP if value == name else value


@pytest.fixture(scope="session")
def replays(tmp_path_factory):
    """A replay of each job, in which a station, a sensor, a scene and every agent are named in markup."""
    directory = tmp_path_factory.mktemp("replays")
    taps = swipes(DEMO_START - 7 * DAY_MS, days=8, riders=300)
    stations = np.where(
        np.isin(taps["station"], ["Central", "Opera", "Airport", "Stadium"]), MARKUP, "Old Town"
    )
    agents, lanes = simulate_traffic([MARKUP, "Riverside"], agents=5, seconds=8)
    write_columns(directory / "lanes.parquet", lanes)
    events_by_job = {
        "destination": map_columns(
            EventBatch.from_columns(**taps.columns | {"station": stations}), card=CARD_PREFIX.__add__
        ),
        "flow": map_columns(simulation("flow").events, station=replace_with_markup("Central")),
        "sensor": map_columns(simulation("sensor").events, sensor=replace_with_markup("Foundry")),
        "motion": map_columns(agents, agent=MARKUP.__add__),
    }
    for job, events in events_by_job.items():
        available_time = events.available_time
        events = events.take(
            (available_time > DEMO_START - 7 * DAY_MS) & (available_time < DEMO_START + 16 * HOUR_MS)
        )
        rows = to_event_dicts(events)
        if job == "destination":
            rows.append(rows[-1] | {"action": f"{CARD_PREFIX}7"})
        recording = directory / f"{job}.jsonl"
        recording.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        flags = ["--from", format_rfc3339([DEMO_START])[0], "--explain", 1 if job == "destination" else 0.3]
        flags += ["--lanes", directory / "lanes.parquet"] * (job == "motion")
        cli("replay", job, recording, "--repo", BUNDLED_REPOSITORY, "--out", directory / job, *flags)
    write_columns(directory / "sites.parquet", simulation("sensor").sites)
    header = {"id": "1", "state": "raised", "time": format_rfc3339([DEMO_START])[0], "message": MARKUP}
    crowding = {
        "job": "flow",
        "rule": "crowding",
        "kind": "threshold",
        "entity": "Opera",
        "channel": "pickups",
        "limit": 90,
    }
    [first, *_] = (p for p in read_jsonl(directory / "motion/predictions.jsonl") if p["scene"] == "Riverside")
    conflict = {
        "rule": "near miss",
        "kind": "conflict",
        "position": [first["x"], first["y"]],
        "message": "Two paths cross",
    }
    for alert in (crowding, conflict | {name: first[name] for name in ("job", "entity", "scene", "time")}):
        (directory / alert["job"] / "alerts.jsonl").write_text(json.dumps(header | alert))
    return directory


@pytest.fixture(scope="session")
def dashboard(replays):
    with start_dashboard(replays, "dashboard", "--replay", replays) as server:
        server.wait_until_ready()
        yield server
