"""Swipes to counts, forecasts and alerts, on the run's brokers, by a worker that is killed repeatedly."""

import json
import random
import threading
from collections import Counter
from contextlib import chdir, suppress

import msgspec
import numpy as np
import pyarrow.parquet

from cityahead.operators.events import HOUR_MS
from cityahead.operators.messages import format_rfc3339
from cityahead.pipeline.recordings.batches import to_event_dicts
from tests.alerts.support import make_rule, write_settings
from tests.chaos.checker import compare_identities
from tests.chaos.load import Record
from tests.driver import cli, read_jsonl, simulation, write_recording
from tests.services.process import wait_until

STATION_COUNT = 6
STEP = "1h"
RULES = [
    make_rule("threshold", channel="entries", above=30, within="2h"),
    make_rule("anomaly", channel="exits"),
]
IDENTITY_FIELDS = {
    "station-flows": ("station", "time", "entries", "exits"),
    "flow.predictions": ("id",),
    "flow.alerts": ("id", "state", "time"),
    "flow.alert-scores": ("rule", "entity", "time", "outcome"),
}


class Chain:
    """`city` has a prefix of its own. With one swipe partition, the order of the swipes is fixed."""

    def __init__(self, city, slice_count, seed):
        events = simulation("destination").events
        events = events.take(np.isin(events["station"], sorted(set(events["station"]))[:STATION_COUNT]))
        events = events.take(events["time"] > events["time"][-1] - 7 * 24 * HOUR_MS)
        hours = events["time"] // HOUR_MS
        # No slice ends within a step, which an idle flush would publish incomplete.
        starts = hours.searchsorted(hours[np.arange(1, slice_count) * len(hours) // slice_count])
        self.slices = [
            [
                Record(event["card"].encode(), msgspec.json.encode(event))
                for event in to_event_dicts(events.take(rows))
            ]
            for rows in np.split(np.arange(len(events)), starts)
        ]
        self.topic, self.stopping = city.create_topic("card-swipes", 1), threading.Event()
        [self._open_time] = format_rfc3339([hours[-1] * HOUR_MS])
        self._city, self._rng = city, random.Random(seed)
        self._expected = self._replay_swipes(events)

    def _replay_swipes(self, events):
        (directory := self._city.folder).mkdir()
        with chdir(directory):
            write_settings(directory, RULES)
            recording = write_recording(events, directory / "swipes.parquet")
            cli(
                "import",
                "table",
                recording,
                "--job",
                "destination",
                "--count",
                STEP,
                "--out",
                "flows.parquet",
            )
            cli("replay", "flow", recording, "--count", STEP, "--out", "out")
        flows = pyarrow.parquet.read_table(directory / "flows.parquet")
        times = format_rfc3339(flows["time"].cast("int64").to_numpy())
        return {
            "station-flows": [
                row | {"time": time} for row, time in zip(flows.to_pylist(), times, strict=True)
            ],
            **{f"flow.{path.stem}": read_jsonl(path) for path in (directory / "out").glob("*.jsonl")},
        }

    def kill_workers(self):
        """Kill and replace the worker until `stopping` is set. The last one keeps running."""
        while True:
            worker = self._city.start(
                "run", "counts", "flow", "--step", STEP,
                alerts=json.dumps(RULES), grace_ms=1000, connect_timeout_ms=120_000,
            )  # fmt: skip
            worker.wait_until(
                lambda w=worker: w.output().count("unit restored") >= 2, "the chain", seconds=300
            )
            if self.stopping.wait(self._rng.uniform(1, 40)):
                return
            worker.kill()

    def count_errors(self):
        """Wait until the worker has caught up. Compare all steps but the last, which stays open."""
        with suppress(TimeoutError):
            wait_until(lambda: not self._compare_topics()["lost"], "the chain's last step", 120, 2)
        print(f"chain: {dict(errors := self._compare_topics())}", flush=True)
        return errors

    def _compare_topics(self):
        errors = Counter(lost=0, doubled=0, wrong=0)
        for name, fields in IDENTITY_FIELDS.items():
            expected = [message for message in self._expected[name] if message["time"] < self._open_time]
            assert expected, name
            actual = [m for m in self._city.read_messages(name) if m["time"] < self._open_time]
            errors.update(compare_identities(actual, expected, fields))
        return errors
