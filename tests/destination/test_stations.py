"""Invalid station names cannot lock real ones out."""

import pytest

from cityahead.operators.destination import windows
from tests.destination.taps import commute, taps, trip
from tests.driver import CRASH, assert_close, get_entries, load_bundled_model, run_operator

MAX_STATIONS = 40


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(windows, "MAX_STATIONS", MAX_STATIONS)


def make_rows():
    junk = [(300 + index, f"junk{index}", "enter", f"j{index}") for index in range(3 * MAX_STATIONS)]
    new_trips = [tap for day in (20, 21) for tap in trip(24 * day, "New", "Newer")]
    return [
        *commute("Home", "Work"),
        *junk,
        *new_trips,
        (24 * 22, "New", "enter"),
        (24 * 22 + 8, "Home", "enter"),
    ]


def test_new_stations_are_accepted_after_junk_and_frequent_ones_are_retained():
    changelog = {}
    output = run_operator(load_bundled_model("destination"), [taps(*make_rows())], changelog=changelog)
    assert not output.dead_letters
    at_new, at_home = output.predictions[-2:]
    assert at_new.coverage == at_home.coverage == 22 / 80
    assert (at_new.destinations[0].station, at_home.destinations[0].station) == ("Newer", "Work")
    assert len(get_entries(changelog, "stations")) == MAX_STATIONS


def test_eviction_does_not_depend_on_batch_boundaries_or_crashes():
    model, rows, expected_changelog, changelog = load_bundled_model("destination"), make_rows(), {}, {}
    expected = run_operator(model, [taps(*rows)], changelog=expected_changelog)
    steps = [step for start in range(0, len(rows), 7) for step in (taps(*rows[start : start + 7]), CRASH)]
    assert_close(run_operator(model, steps, changelog=changelog).predictions, expected.predictions)
    assert changelog == expected_changelog
