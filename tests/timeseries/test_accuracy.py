"""The baseline of live scores, and what a replay reports as accuracy."""

import json
import shutil

import numpy as np

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import DAY_MS, HOUR_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.driver import (
    CRASH,
    assert_close,
    cli,
    get_score_totals,
    read_jsonl,
    run_operator,
    simulation,
    write_recording,
)
from tests.pretrained.series import START_MS, load_pretrained, make_series


def test_the_baseline_is_the_better_of_the_newest_and_last_weeks_value():
    events = make_series(hours=9 * 24, names=["North"])
    events["boardings"][:] = np.resize(np.random.default_rng(0).integers(50, 150, 7 * 24), len(events))
    events["Ausstiege"][:] = np.arange(len(events))
    model, start_ms = load_pretrained(horizon=2), START_MS + 7 * DAY_MS + 12 * HOUR_MS
    output = run_operator(model, [events], prediction_start_ms=start_ms)
    last_day = [score for score in output.scores if parse_epoch_ms(score.start) >= START_MS + 8 * DAY_MS]
    assert {(s.channel, s.horizon): s.baseline["mae"] for s in combine_scores(last_day)} == {
        ("boardings", 1): 0,
        ("boardings", 2): 0,
        ("Ausstiege", 1): 1,
        ("Ausstiege", 2): 2,
    }
    assert all(score.baseline["mae"] > 0 for score in output.scores if score not in last_day)
    steps = [events.take(slice(190)), CRASH, events.take(slice(190, None))]
    restarted = run_operator(model, steps, prediction_start_ms=start_ms)
    assert_close(get_score_totals(restarted.scores), get_score_totals(output.scores))


def test_replay_leaves_the_training_period_out_of_its_accuracy_and_stops_at_until(tmp_path):
    shutil.copytree(BUNDLED_REPOSITORY / "flow", tmp_path / "repo/flow")
    events, card_path = simulation("flow").events, tmp_path / "repo/flow/1/card.json"
    card = json.loads(card_path.read_text())
    trained_until, until = format_rfc3339(events["time"][0] + np.array([20, 60]) * card["step_ms"])
    card_path.write_text(json.dumps(card | {"trained_until": trained_until}))
    path = write_recording(events, tmp_path / "events.parquet")
    report = cli("replay", "flow", path, "--repo", tmp_path / "repo", "--until", until, "--out", tmp_path).out

    times = [prediction["time"] for prediction in read_jsonl(tmp_path / "predictions.jsonl")]
    assert parse_epoch_ms(max(times)) == parse_epoch_ms(until) - card["step_ms"]
    assert f"leaves out {sum(time <= trained_until for time in times)} predictions" in report
    scores = json.loads((tmp_path / "summary.json").read_text())["scores"]
    for score in scores:
        assert parse_epoch_ms(score["start"]) - score["horizon"] * card["step_ms"] > parse_epoch_ms(
            trained_until
        )
    assert f"{scores[-1]['model']['mae']:.4g} ({scores[-1]['baseline']['mae']:.4g})" in report
