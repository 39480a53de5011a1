"""Measures `conflict` alerts: their lead time on simulated collisions, and their rate in real driving.

python -m benchmarks.conflicts RECORDING [LANES]
"""

import argparse
from pathlib import Path

from cityahead.operators.alerts.messages import Alert
from cityahead.operators.alerts.rules import ConflictRule
from cityahead.operators.events import SECOND_MS, Array, EventBatch
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.motion.settings import TICKS_PER_SECOND
from cityahead.operators.registry import find_job
from cityahead.pipeline.recordings.read import LANES, read_columns, read_events
from tests.alerts.collisions import INTRUDER, simulate_collisions
from tests.driver import load_bundled_model, run_operator


def find_conflicts(events: EventBatch, lanes: dict[str, Array] | None) -> list[Alert]:
    """Return the alerts that a rule with the default settings raises."""
    rules = (ConflictRule(name="conflict", job="motion"),)
    output = run_operator(load_bundled_model("motion"), [events], lanes=lanes, alert_rules=rules)
    return [alert for alert in output.alerts if alert.state == "raised"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("lanes", type=Path, nargs="?")
    parser.add_argument("--collisions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    events, lanes, collisions = simulate_collisions(arguments.collisions, arguments.seed)
    warned_scenes = {
        alert.scene
        for alert in find_conflicts(events, lanes)
        for victim, contact_ms in [collisions[str(alert.scene)]]
        if {alert.entity, alert.other} == {victim, INTRUDER}
        and parse_epoch_ms(alert.time) <= contact_ms - SECOND_MS
    }
    print(f"raised at least 1 s before contact: {len(warned_scenes)} of {len(collisions)} collisions")
    job = find_job("motion")
    events = read_events([arguments.recording], job, job.schema)
    alerts = find_conflicts(events, arguments.lanes and read_columns(arguments.lanes, LANES))
    print(f"{arguments.recording.name}: {len(alerts)} in {len(events) / TICKS_PER_SECOND:,.0f} agent-seconds")


if __name__ == "__main__":
    main()
