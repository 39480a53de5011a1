"""Alerts of the bundled flow model: in batches, in a replay, and on Kafka."""

import json
from functools import cache

import msgspec
import numpy as np

from cityahead.operators.messages import format_rfc3339
from cityahead.pipeline.alerts.rules import load_rules
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.alerts.support import get_city_case, write_settings
from tests.driver import (
    CRASH,
    assert_close,
    cli,
    load_bundled_model,
    read_jsonl,
    run_operator,
    write_recording,
)


def run_rules(steps, **arguments):
    _, start_ms, rules = get_city_case()
    options = {"prediction_start_ms": start_ms, "alert_rules": load_rules(rules), **arguments}
    return run_operator(load_bundled_model("flow"), steps, **options)


@cache
def get_reference_output():
    return run_rules([get_city_case()[0]], explain=0.02)


def test_every_kind_is_raised_and_each_threshold_alert_has_one_explanation():
    output = get_reference_output()
    raised = [alert for alert in output.alerts if alert.state == "raised"]
    assert {alert.rule for alert in raised} == {rule["name"] for rule in get_city_case()[2]}
    assert {a.prediction for a in raised if a.kind != "quality"} <= {p.id for p in output.predictions}
    explained_ids = [explanation.prediction for explanation in output.explanations]
    assert all(explained_ids.count(a.prediction) == 1 for a in raised if a.kind == "threshold")


def test_alerts_are_independent_of_batch_boundaries_and_crashes():
    events, expected = get_city_case()[0], get_reference_output()
    parts = np.array_split(np.arange(len(events)), 23)
    actual = run_rules([step for rows in parts for step in (events.take(rows), CRASH)], explain=0.02)
    assert actual.alert_scores == expected.alert_scores
    assert_close(actual.alerts, expected.alerts, tolerance=0.011)
    assert [e.prediction for e in actual.explanations] == [e.prediction for e in expected.explanations]


def test_worker_that_is_killed_publishes_the_alerts_of_a_replay(city, tmp_path, monkeypatch):
    events, start_ms, rules = get_city_case()
    monkeypatch.chdir(tmp_path)
    write_settings(tmp_path, rules)
    start = "--from", format_rfc3339([start_ms])[0]
    recording = write_recording(events, tmp_path / "flows.parquet")
    printed = cli("replay", "flow", recording, "--repo", BUNDLED_REPOSITORY, *start, "--out", "out").out
    expected, scores = (read_jsonl(tmp_path / "out" / f"{name}.jsonl") for name in ("alerts", "alert-scores"))
    totals = json.loads((tmp_path / "out" / "summary.json").read_text())["alert_scores"]["crowding"]
    assert totals["hits"] == sum((s["rule"], s["outcome"]) == ("crowding", "hit") for s in scores) > 0
    assert "false alarms" in printed

    is_early = np.array(format_rfc3339(events["time"])) <= expected[len(expected) // 2]["time"]
    city.publish("flow", events.take(is_early))
    worker = city.start_worker("flow", *start, grace_ms=1000)
    city.read_messages("flow.alerts", at_least=len(expected) // 2)
    worker.kill()
    city.publish("flow", events.take(~is_early))
    city.start_worker("flow", *start, grace_ms=1000)
    assert_close(city.read_messages("flow.alerts", len(expected)), expected, tolerance=0.011)
    assert city.read_messages("flow.alert-scores", len(scores)) == msgspec.to_builtins(scores)
