import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.operators.destination.expiry import WATERMARK_EVENTS
from cityahead.operators.destination.windows import CardWindows
from cityahead.operators.interfaces import Options
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.batch import InputBatch, Tombstone
from tests.destination.taps import commute, taps, trip
from tests.driver import CRASH, assert_close, get_entries, get_score_totals, load_bundled_model, run_operator

LATER_ENTRY = (24 * 30, "A", "enter")


def create_operator():
    return CardWindows(ModelMetadata(job="destination"), StateManager(), Options())


def process_taps(*rows):
    [output] = create_operator().process_batch(taps(*rows))
    return output


def get_last_history(samples):
    """Return the (origin, destination) of each trip in the last sample's history."""
    names = samples.stations.to_pylist()
    return [(names[origin], names[end]) for _, origin, end in samples.histories[-1].tolist() if origin]


def build_history(*rows):
    """Return the trips that an entry after `rows` sees."""
    return get_last_history(process_taps(*rows, LATER_ENTRY).samples)


def run_job(*steps, changelog):
    return run_operator(
        load_bundled_model("destination"), steps, changelog=changelog, prediction_start_ms=2**62
    )


def test_unpaired_taps_make_no_trip():
    rows = [(1, "X", "exit"), (2, "Y", "enter"), *trip(3, "A", "B"), (4, "Z", "exit")]
    assert build_history(*rows, (5, "Y", "enter"), (30, "Z", "exit")) == [("A", "B")]


def test_history_keeps_last_80_trips():
    rows = [tap for hour in range(90) for tap in trip(hour, "A", f"S{hour}")]
    assert build_history(*rows) == [("A", f"S{hour}") for hour in range(10, 90)]


@given(st.permutations([*trip(5, "A", "B"), *trip(6, "B", "C"), *trip(7, "C", "A")]))
def test_order_of_recent_taps_does_not_matter(rows):
    assert build_history(*trip(1, "P", "Q"), *rows) == [("P", "Q"), ("A", "B"), ("B", "C"), ("C", "A")]


@given(st.lists(st.sampled_from(commute("A", "B", 3)), max_size=8))
def test_repeats_are_counted_and_change_nothing(repeated):
    rows = commute("A", "B", 3)
    assert build_history(*rows, *repeated) == build_history(*rows)
    output = process_taps(*rows, *repeated)
    assert len(output.samples) == 6
    assert output.repeats + output.late == len(repeated)


def test_late_entry_sees_only_earlier_trips():
    output = process_taps(*trip(1, "A", "B"), *trip(9, "B", "C"), (5, "B", "enter"))
    assert (output.late, get_last_history(output.samples)) == (1, [("A", "B")])


def test_card_expires_after_gap_of_180_days():
    samples = process_taps(*trip(0, "A", "B"), (24 * 181, "A", "enter")).samples
    assert (len(samples), get_last_history(samples)) == (2, [])


def test_later_events_do_not_change_earlier_samples():
    operator = create_operator()
    [output] = operator.process_batch(taps(*trip(1, "A", "B"), (2, "B", "enter")))
    list(operator.process_batch(taps((2.5, "C", "exit"), *((3, "D", "enter", f"c{i}") for i in range(500)))))
    list(operator.delete_entity("c1"))
    assert (output.samples.keys.tolist(), get_last_history(output.samples)) == (["c1", "c1"], [("A", "B")])


def make_single_use_cards(first_day, day_count):
    hours = 24 * first_day + np.arange(0, 24 * day_count, 0.5)
    return taps(*((hour, "A", "enter", f"card{hour}") for hour in hours))


def test_restored_cards_expire():
    changelog = {}
    run_job(make_single_use_cards(0, 100), CRASH, make_single_use_cards(100, 400), changelog=changelog)
    cards = get_entries(changelog, "cards")
    assert "card0.0" not in cards
    assert 180 * 48 <= len(cards) < 300 * 48


def test_expiry_does_not_depend_on_batch_boundaries():
    events, expected, actual = make_single_use_cards(0, 400), {}, {}
    run_job(events, changelog=expected)
    run_job(
        *(events.take(slice(start, start + 777)) for start in range(0, len(events), 777)), changelog=actual
    )
    assert actual == expected
    assert len(get_entries(actual, "cards")) < len(events)


def test_expiry_deletes_pending_predictions():
    changelog, events = {}, make_single_use_cards(0, 300)
    run_operator(load_bundled_model("destination"), [events], changelog=changelog)
    pending_cards = {key.partition(":")[2] for key in get_entries(changelog, "pending")}
    assert pending_cards == get_entries(changelog, "cards").keys() < set(events["card"])


def test_gate_with_clock_skew_expires_no_card():
    changelog = {}
    skewed = [(24 * 365 * 72 + n / 100, "A", "enter", f"skewed{n}") for n in range(3 * WATERMARK_EVENTS)]
    run_job(taps(*commute("A", "B"), *skewed), changelog=changelog)
    assert "c1" in get_entries(changelog, "cards")


@pytest.mark.parametrize("next_card", ["c1", "c2"])
def test_tombstone_leaves_no_state(next_card):
    changelog, model = {}, load_bundled_model("destination")
    steps = [taps(*commute("Opera", "Central"), LATER_ENTRY), InputBatch([Tombstone("c1")], None)]
    run_operator(model, steps, changelog=changelog)
    assert not [key for key in changelog if b"c1" in key]
    assert (
        run_operator(model, [*steps, taps((24 * 31, "Opera", "enter", next_card))]).predictions[-1].coverage
        == 0
    )


arbitrary_taps = st.lists(
    st.tuples(
        st.integers(0, 30) | st.sampled_from([24 * 200, 24 * 200 + 1, 24 * 365 * 6]),
        st.sampled_from(["Opera", "Central", "New"]),
        st.sampled_from(["enter", "exit"]),
        st.sampled_from(["c1", "c1", "c2"]),
    ),
    min_size=1,
    max_size=25,
)


@given(arbitrary_taps)
def test_single_taps_with_crashes_equal_one_batch(rows):
    model, expected_changelog, changelog = load_bundled_model("destination"), {}, {}
    expected = run_operator(model, [taps(*rows)], changelog=expected_changelog)
    actual = run_operator(model, [step for row in rows for step in (taps(row), CRASH)], changelog=changelog)
    assert_close(actual.predictions, expected.predictions)
    assert_close(get_score_totals(actual.scores), get_score_totals(expected.scores))
    assert get_entries(changelog, "cards") == get_entries(expected_changelog, "cards")
    pending_cards = [key.partition(":")[2] for key in get_entries(expected_changelog, "pending")]
    assert len(pending_cards) == len(set(pending_cards))


@pytest.mark.parametrize(("origin", "destination_count"), [("Opera", 5), ("Unknown station", 0)])
def test_first_tap_gets_simulated_destinations_only_in_the_simulated_city(origin, destination_count):
    [prediction] = run_operator(load_bundled_model("destination"), [taps((8, origin, "enter"))]).predictions
    assert (prediction.origin, prediction.coverage) == (origin, 0)
    assert len(prediction.destinations) == destination_count


def test_stations_unknown_to_model_are_predicted():
    last = run_operator(
        load_bundled_model("destination"), [taps(*commute("体育西路", "珠江新城"))]
    ).predictions[-1]
    assert [destination.station for destination in last.destinations] == ["体育西路", "珠江新城"]
