"""The streaming counts, against `SwipeCounter` on the sorted swipes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cityahead.errors import CityaheadError
from cityahead.operators.city import DEMO_START
from cityahead.operators.counting import SwipeCounter
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS, EventBatch
from cityahead.operators.swipe_windows import SwipeWindows
from tests.driver import restore_state

STEP_MS = 15 * MINUTE_MS


def make_swipes(offsets_ms, station=None):
    """Swipes at `offsets_ms` after 08:00 UTC. Their card, station and action follow from the offset."""
    offsets_ms = np.asarray(offsets_ms, np.int64)
    return EventBatch.from_columns(
        card=np.array([f"card-{offset % 97}" for offset in offsets_ms], object),
        time=DEMO_START // DAY_MS * DAY_MS + 8 * HOUR_MS + offsets_ms,
        station=np.array([station or f"s{offset % 3}" for offset in offsets_ms], object),
        action=np.array([("enter", "exit")[offset % 2] for offset in offsets_ms], object),
    )


def make_offsets(first_step, end_step):
    return np.arange(first_step * STEP_MS, end_step * STEP_MS, 20_011)


class CountHarness:
    """The operator is restored from its changelog before every call."""

    def __init__(self):
        self.changelog, self.rows, self.rejected, self.dead_letters = {}, [], [], []

    def call_operator(self, method, *arguments, step_ms=STEP_MS):
        state = restore_state(self.changelog)
        output = method(SwipeWindows(step_ms, "UTC", state), *arguments)
        self.changelog |= state.drain_changelog()
        self.rows += [row for table in output.flows for row in table.to_pylist()]
        self.rejected += output.rejected
        self.dead_letters += output.dead_letters
        return self

    def send_swipes(self, *arguments):
        return self.call_operator(SwipeWindows.process_batch, make_swipes(*arguments))

    def end_input(self):
        return self.call_operator(SwipeWindows.flush_windows, True)

    def get_idle_timeout_ms(self):
        return SwipeWindows(STEP_MS, "UTC", restore_state(self.changelog)).get_idle_timeout_ms()


def get_final_counts(rows):
    return {(row["station"], row["time"]): (row["entries"], row["exits"]) for row in rows}


def count_sorted_swipes(offsets_ms):
    tables = SwipeCounter(STEP_MS, "UTC").count_steps(pa.table(make_swipes(np.sort(offsets_ms)).columns))
    return get_final_counts(pa.concat_tables(tables).to_pylist())


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), cuts=st.lists(st.integers(0, 500), max_size=8))
def test_late_and_repeated_swipes_give_the_sorted_counts_under_any_split(seed, cuts):
    rng, offsets = np.random.default_rng(seed), make_offsets(0, 10)
    offsets = np.append(offsets, rng.choice(offsets, 50))
    delays = rng.exponential(HOUR_MS, len(offsets)) * (rng.random(len(offsets)) < 0.1)
    offsets, split = offsets[np.argsort(offsets + delays)], CountHarness()
    for part in np.split(offsets, sorted(cuts)):
        split.send_swipes(part)
    assert split.end_input().rows == CountHarness().send_swipes(offsets).end_input().rows
    assert len(split.rows) > len(expected := count_sorted_swipes(offsets))
    assert get_final_counts(split.rows) == expected


def test_outage_has_no_rows_and_an_idle_station_has_zeros():
    harness = CountHarness().send_swipes(make_offsets(0, 2)).send_swipes(make_offsets(5, 6), "s0").end_input()
    first_time = harness.rows[0]["time"]
    assert sorted({(row["time"] - first_time) // STEP_MS for row in harness.rows}) == [0, 1, 5]
    assert get_final_counts(harness.rows)["s1", first_time + 5 * STEP_MS] == (0, 0)


def test_future_swipes_close_no_step_and_become_a_dead_letter():
    harness = CountHarness().send_swipes(make_offsets(0, 2)).send_swipes(400 * DAY_MS + np.arange(20))
    harness.send_swipes(make_offsets(2, 5)).end_input()
    assert get_final_counts(harness.rows) == count_sorted_swipes(make_offsets(0, 5))
    assert [(letter.cause, letter.source["count"]) for letter in harness.dead_letters] == [("time_jump", 20)]


@pytest.mark.parametrize("lag_ms", [0, 30 * DAY_MS], ids=["live", "history"])
def test_long_upload_that_is_dated_after_its_kafka_timestamps_is_rejected(lag_ms):
    harness, upload = (
        CountHarness().send_swipes(make_offsets(0, 2)),
        make_swipes(400 * DAY_MS + make_offsets(0, 3)),
    )
    upload = replace(
        upload, record_timestamps=np.full(len(upload), make_swipes([2 * STEP_MS + lag_ms])["time"][0])
    )
    harness.call_operator(SwipeWindows.process_batch, upload).send_swipes(make_offsets(2, 4)).end_input()
    assert get_final_counts(harness.rows) == count_sorted_swipes(
        np.append(make_offsets(0, 2), make_offsets(2, 4))
    )
    assert [row.cause for row in harness.rejected] == ["time_jump"] * len(upload)


def test_counting_resumes_after_a_season_and_rejects_a_swipe_from_before_it():
    offsets = np.append(make_offsets(0, 2), 100 * DAY_MS + make_offsets(0, 2))
    harness = CountHarness().send_swipes(offsets).send_swipes([5]).end_input()
    assert get_final_counts(harness.rows) == count_sorted_swipes(offsets)
    assert [row.cause for row in harness.rejected] == ["limit"] and not harness.dead_letters


def test_idle_stream_closes_a_step_at_its_end_but_not_one_in_the_far_future():
    harness = CountHarness().send_swipes(np.arange(0, 10 * MINUTE_MS + 1, 10_000))
    assert harness.get_idle_timeout_ms() == 5 * MINUTE_MS
    assert len(harness.call_operator(SwipeWindows.flush_windows).rows) == 3
    assert harness.send_swipes([400 * DAY_MS]).get_idle_timeout_ms() is None
    assert harness.send_swipes([1]).get_idle_timeout_ms() == 1
    assert len(harness.call_operator(SwipeWindows.flush_windows).rows) == 4


def test_state_holds_no_card_and_refuses_another_step():
    harness = CountHarness().send_swipes(make_offsets(0, 2))
    assert harness.changelog and b"card-" not in b"".join([*harness.changelog, *harness.changelog.values()])
    with pytest.raises(CityaheadError, match="step=15min and timezone=UTC"):
        harness.call_operator(SwipeWindows.flush_windows, step_ms=HOUR_MS)
