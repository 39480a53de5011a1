"""Sources, spellings of channels and `issued`, from the bytes of a record to a sample."""

import msgspec
import pytest

from cityahead.operators.events import EventBatch
from cityahead.operators.registry import find_job
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.recordings.capture import CapturedRecord
from tests.timeseries.support import ENTITY_FIELDS, WindowHarness, get_time_ms

for_both_jobs = pytest.mark.parametrize("job", ["flow", "sensor"])


def send_events(harness, *events):
    """Send `events` of the entity A, by default at hour 0, and return the details of those not decoded."""
    job, defaults = find_job(harness.job), {ENTITY_FIELDS[harness.job]: "A", "time": get_time_ms(0)}
    records = [CapturedRecord(None, msgspec.json.encode(defaults | event)) for event in events]
    parts = JsonDecoder(job, job.schema.with_channels(harness.windows.channels)).decode(records)
    for part in parts:
        if isinstance(part, EventBatch):
            harness.outputs += harness.windows.process_batch(part)
    return [part.detail for part in parts if not isinstance(part, EventBatch)]


@pytest.mark.parametrize(("job", "expected"), [("flow", 4353), ("sensor", 2176.5)])
def test_sources_are_combined_and_a_repeat_replaces_its_own_source(job, expected):
    harness = WindowHarness(job)
    send_events(harness, {"source": "north", "a": 2178}, {"source": 7, "a": 2175})
    send_events(harness.restart_operator(), {"source": "north", "a": 2178})
    assert harness.end_input().get_context("A")[-1] == expected
    assert harness.sum_counter("repeats") == 1 and not harness.samples[-1][0].is_conflicting.any()


@for_both_jobs
def test_replacement_by_a_different_value_marks_its_step_and_entity(job):
    harness = WindowHarness(job).send_rows([("A", 0, 5), ("B", 0, 5), ("A", 0, 6), ("B", 0, 5)])
    harness.restart_operator().send_rows([("A", 1), ("B", 1)]).end_input()
    batch, row = harness.samples[-1]
    assert batch.is_conflicting[batch.context_rows[row]].T.tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert (harness.sum_counter("repeats"), harness.sum_counter("conflicts")) == (2, 1)


@for_both_jobs
@pytest.mark.parametrize("channels", [("entries", "exits"), ()])
def test_names_of_channels_and_optional_fields_ignore_case(job, channels):
    harness = WindowHarness(job, channels=channels)
    events = [{"entries": 3, "exits": 1}, {"time": get_time_ms(1), "Entries": 4, " EXITS": 2, "note": "x"}]
    events += [{"time": get_time_ms(2), "entries": 5, "Source": source} for source in "ab"]
    assert send_events(harness, *events) == []
    assert harness.end_input().get_context("A", "entries") == [None, 3, 4, 10 if job == "flow" else 5]
    assert harness.get_context("A", "exits") == [None, 1, 2, None]


@for_both_jobs
def test_event_without_a_known_channel_is_rejected(job):
    harness = WindowHarness(job)
    details = send_events(harness, {"riders": 3}, {}, {"a": None, "riders": 3}, {"b": 1, "riders": 3})
    assert details == ["the event has none of the channels `a`, `b`"] * 2
    assert "$.A" in send_events(harness, {"A": "many"})[0]
    assert send_events(WindowHarness(job, channels=()), {"note": "x"}, {"n": 1}) == ["no field is a number"]


@pytest.mark.parametrize("name", ["issued", "Issued"])
def test_flow_event_with_issued_is_no_observation(name):
    harness = WindowHarness("flow")
    send_events(harness, {"a": 3}, {"a": 900, name: get_time_ms(-1)})
    assert harness.end_input().get_context("A")[-1] == 3
