"""Input and options that would otherwise be accepted and have no effect, or a wrong one."""

import numpy as np
import pytest
from structlog.testing import capture_logs

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Options
from cityahead.operators.motion.lanes import LaneMapCache
from cityahead.operators.registry import find_job
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.write import write_columns
from cityahead.pipeline.unmatched_names import LIVE_REPORT_BATCHES, UnmatchedNames
from tests.destination.taps import commute, taps
from tests.driver import cli, get_cli_error, load_bundled_model, run_operator, simulation
from tests.motion.scenes import make_convoy
from tests.timeseries.support import replace_values

METRES_PER_DEGREE = 111_000


@pytest.mark.parametrize("agents", ["a", "abc"])
def test_positions_in_degrees_are_dead_letters(agents):
    events = make_convoy(agents, range(8))
    degrees = {"x": -9.14 + events["x"] / METRES_PER_DEGREE, "y": 38.72 + events["y"] / METRES_PER_DEGREE}
    output = run_operator(load_bundled_model("motion"), [replace_values(events, slice(None), **degrees)])
    assert len(output.predictions) == (2 if agents == "a" else 0)
    assert len(output.predictions) + len(output.dead_letters) == len(events)
    assert all("look like degrees" in dead_letter.detail for dead_letter in output.dead_letters)


def test_lanes_in_degrees_are_refused():
    lanes = simulation("motion").lanes
    with pytest.raises(CityaheadError, match="look like degrees"):
        LaneMapCache(lanes | {name: 40 + lanes[name] % 1000 / METRES_PER_DEGREE for name in "xy"}, False)


def test_replay_refuses_lanes_that_match_no_scene(tmp_path):
    write_columns(recording := tmp_path / "in.jsonl", make_convoy("ab", range(3), "elsewhere").columns)
    write_columns(lanes := tmp_path / "lanes.jsonl", simulation("motion").lanes)
    error = get_cli_error("replay", "motion", recording, "--lanes", lanes, "--out", tmp_path / "out")
    assert "--lanes has only scenes that no event has" in error


def test_replay_reports_a_watched_name_that_never_appears(tmp_path, monkeypatch):
    monkeypatch.setenv("CITYAHEAD_WATCH", '["Airport", "Airprot"]')
    write_columns(path := tmp_path / "in.jsonl", simulation("flow").events.take(slice(100)).columns)
    result = cli("replay", "flow", path, "--repo", BUNDLED_REPOSITORY, "--out", tmp_path / "out")
    assert "no event has the `watch` names 'Airprot'" in result.err


def test_a_live_job_logs_unmatched_names_but_no_card():
    names = UnmatchedNames(find_job("destination"), Options(), ["secret"])
    [batch] = split_into_batches(taps(*commute("Opera", "Central")), "test")
    with capture_logs() as logs:
        for _ in range(3 * LIVE_REPORT_BATCHES):
            names.check_live_batch(batch)
    assert [entry["event"] for entry in logs] == ["no event has 1 of the `watch` names"] * 2


def test_train_refuses_a_utc_calendar_for_times_with_another_offset(tmp_path):
    rows = (f"A,2027-01-04T{hour:02}:00:00+08:00,{hour}\n" for hour in np.arange(5))
    (path := tmp_path / "in.csv").write_text("station,time,entries\n" + "".join(rows))
    arguments = "train", "flow", path, "--repo", tmp_path / "repo"
    assert "has times in UTC+08:00" in get_cli_error(*arguments)
    assert "training needs" in get_cli_error(*arguments, "--timezone", "UTC")
