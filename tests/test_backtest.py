"""`backtest`: its figures, its errors, and its report in a browser."""

import numpy as np
import pytest

import cityahead
from cityahead.backtesting.api import backtest
from cityahead.errors import CityaheadError
from cityahead.operators.events import DAY_MS
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.alerts.support import make_rule, write_settings
from tests.dashboard.test_page import browser  # noqa: F401
from tests.driver import simulation, write_recording
from tests.pretrained.series import make_series

MARKUP = "<img src=x onerror=alert(1)>"
EVENTS = make_series(hours=5 * 24, names=[MARKUP])


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(EVENTS, tmp_path_factory.mktemp("backtest") / "events.parquet")


@pytest.fixture(scope="module")
def summary(recording):
    return backtest("flow", recording, recording.parent, minutes=0, horizon=2)


def test_errors_equal_the_replays_and_those_computed_from_the_recording(summary, recording, tmp_path):
    scores = cityahead.replay("flow", recording, tmp_path, start=summary.fold_bounds[0], horizon=2).scores
    expected = {(score.channel, str(score.horizon)): score for score in scores}
    assert len(summary.breakdowns["horizon"]) == len(expected) == 4
    for row in summary.breakdowns["horizon"]:
        score, values, horizon = expected[row.channel, row.key], EVENTS[row.channel], int(row.key)
        assert (row.count, row.mae["pretrained"], row.covered["pretrained"]) == pytest.approx(
            (score.count, score.model["mae"], score.model["covered"]), rel=1e-5
        )
        targets = np.arange(4 * 24 + horizon, 5 * 24)
        for name, lag in (("newest value", horizon), ("seasonal value", 24)):
            assert row.mae[name] == pytest.approx(np.abs(values[targets] - values[targets - lag]).mean())


def test_threshold_rules_score_as_in_a_replay(recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    channel = list(EVENTS.columns)[-1]
    write_settings(tmp_path, [make_rule("threshold", channel=channel, above=float(EVENTS[channel].mean()))])
    summary = backtest("flow", recording, "backtest", minutes=0, horizon=2)
    replayed = cityahead.replay("flow", recording, "replay", start=summary.fold_bounds[0], horizon=2)
    assert replayed.alert_scores and summary.alert_scores == {"pretrained": replayed.alert_scores}


def test_the_report_shows_the_verdict_charts_and_names_as_text(summary, recording, browser):  # noqa: F811
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := (recording.parent / "report.html").as_uri())
    assert page.locator("strong").inner_text() == summary.verdict
    assert page.get_by_role("cell", name=MARKUP).count() == page.locator("svg .median").count() == 2
    assert page.locator("svg .actual").first.bounding_box()["width"] > 500
    assert (page.locator("img").count(), requests) == (0, [url])


def test_a_version_is_compared_only_after_its_training_period(tmp_path):
    events = simulation("flow").events.take(np.arange(500))
    path = write_recording(events, tmp_path / "events.parquet")
    with pytest.raises(CityaheadError, match=r"version 1 was trained until .*: pass a later --from"):
        backtest("flow", path, tmp_path, repo=BUNDLED_REPOSITORY, minutes=0)
    events["time"][:] += 28 * DAY_MS
    summary = backtest("flow", write_recording(events, path), tmp_path, repo=BUNDLED_REPOSITORY, minutes=0)
    assert [list(row.covered) for row in summary.channels] == [["pretrained", "version 1"]] * 2


@pytest.mark.parametrize(
    ("job", "arguments", "expected"),
    [
        ("motion", {}, "takes flow or sensor"),
        ("flow", {"folds": 0}, "at least 1"),
        ("flow", {"start": "2030-01-01T00:00:00Z"}, "has 0 steps"),
    ],
)
def test_invalid_arguments_name_the_cause(job, arguments, expected, recording, tmp_path):
    with pytest.raises(CityaheadError, match=expected):
        backtest(job, recording, tmp_path, **arguments)
