from cityahead.operators.destination.migration import CardMigration
from tests.destination.taps import taps, trip
from tests.driver import assert_close, load_bundled_model, run_operator


def test_card_that_two_tasks_stored_gets_the_trips_of_both():
    model, entry = load_bundled_model("destination"), taps((9, "Opera", "enter"))
    trips = [trip(1, "Opera", "Foundry"), trip(2, "Central", "Opera"), trip(3, "Brewery", "Central")]
    target, source = {}, {}
    run_operator(model, [taps(*trips[1])], changelog=target)
    run_operator(model, [taps(*trips[0], *trips[2])], changelog=source)
    target |= CardMigration().merge_entries(target, source)
    expected = run_operator(model, [*(taps(*rows) for rows in trips), entry]).predictions[-1:]
    assert_close(run_operator(model, [entry], changelog=target).predictions, expected)
