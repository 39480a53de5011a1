import numpy as np
import pytest

from cityahead.operators.events import HOUR_MS
from cityahead.operators.timeseries.history import BLOCK_STEPS
from cityahead.operators.timeseries.pretrained import get_max_history_length
from tests.driver import get_entries
from tests.timeseries.support import WindowHarness, convert_nan, get_time_ms, make_rows

HISTORY_LENGTH = get_max_history_length(HOUR_MS)
for_both_jobs = pytest.mark.parametrize("job", ["flow", "sensor"])


def make_counting_rows(names, hours):
    return [(name, hour, hour) for name, hour in make_rows(names, hours)]


@for_both_jobs
def test_sample_has_the_history_up_to_its_own_step(job):
    harness = WindowHarness(job).send_rows(make_counting_rows("AB", [*range(100), *range(103, 150)]))
    harness.restart_operator().send_rows(make_counting_rows("0AB", range(150, 160))).end_input()
    assert harness.get_history("B", sample=50) == list(range(51))
    assert harness.get_history("B") == [*range(100), None, None, None, *range(103, 160)]
    assert harness.get_history("0") == [None] * 150 + list(range(150, 160))
    batch, row = harness.samples[-3]
    selected = batch.take(np.array([row])).get_history(0, slice(2, 3))
    assert convert_nan(selected[:, 0, 0]) == harness.get_history("B", sample=-3)


def test_history_is_bounded_and_a_step_logs_one_frame():
    end = 2 * HISTORY_LENGTH
    harness = WindowHarness(prediction_start_ms=get_time_ms(end - 1), keeps_history=True)
    harness.send_rows(make_counting_rows("AB", range(end))).restart_operator()
    assert len(get_entries(harness.changelog, "history")) <= HISTORY_LENGTH + 3 * BLOCK_STEPS
    harness.send_rows(make_counting_rows("AB", [end]))
    assert harness.get_history("A") == list(range(end - HISTORY_LENGTH, end))
    assert sum(key.startswith(b"history:") for key in harness.commit_state()) == 1


@for_both_jobs
def test_channels_are_discovered_from_their_first_value(job):
    rows = [(name, hour, 1, 2 if hour >= 6 else None) for name, hour in make_rows("AB", range(9))]
    harness = WindowHarness(job, channels=()).send_rows(rows[:-2]).restart_operator()
    harness.send_rows(rows[-2:]).end_input()
    assert [batch.channels for batch, _ in harness.samples] == [["a"]] * 5 + [["a", "b"]] * 4
    assert harness.get_history("A", "b") == [None] * 6 + [2] * 3
    harness.restart_operator(channels=("b",)).send_rows([("A", 9, 1, 5)]).end_input()
    assert harness.get_context("A", "b") == [2, 2, 2, 5]
