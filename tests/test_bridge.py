import csv
import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.operators.registry import find_job
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.bridge import BridgeProcessor
from cityahead.pipeline.importers.mapping import Long, Mapping, Wide, load_mapping
from cityahead.pipeline.interfaces import SourceBatch
from tests.driver import get_cli_error

SHENZHEN = Path(__file__).parents[1] / "examples" / "shenzhen-taps.toml"
TAP = {"card_no": "c1", "deal_date": "2027-01-04 16:00:00", "station": "Opera", "deal_type": "地铁入站"}
START_MS = 1_799_049_600_000


def map_values(job, mapping, *values):
    """Return the output keys and events, and the dead letters."""
    values = [value if isinstance(value, bytes | None) else json.dumps(value).encode() for value in values]
    return map_records(job, mapping, [make_record(None, value) for value in values])


def make_record(key, value, partition=0, timestamp=0):
    return SimpleNamespace(
        topic="t", partition=partition, offset=0, timestamp=timestamp, key=key, value=value
    )


def map_records(job, mapping, records):
    processor = BridgeProcessor(find_job(job), mapping, StateManager(), max_record_bytes=1 << 20)
    assert len(processor.get_event_times(records)) == len(records)
    outputs = dict(processor.update_windows(SourceBatch(records, "data")))
    events = outputs["events"].to_pylist() if "events" in outputs else []
    dead_letters = msgspec.to_builtins(outputs.get("dead-letters", []))
    return [(event["key"], json.loads(event["value"] or "null")) for event in events], dead_letters


def test_records_are_mapped_filtered_or_rejected():
    invalid_values = [
        None,
        b"{",
        b"\0\0\0\0\x01avro",
        5,
        TAP | {"station": ""},
        [TAP, TAP | {"deal_date": "04/01/2027 08:00"}],
    ]
    events, dead_letters = map_values(
        "destination", load_mapping(SHENZHEN), TAP, *invalid_values, TAP | {"deal_type": "巴士"}
    )
    assert events == [(b"c1", {"card": "c1", "time": START_MS, "station": "Opera", "action": "enter"})]
    assert [dead_letter["cause"] for dead_letter in dead_letters] == ["malformed"] * 3 + ["invalid"] * 3
    assert "Avro" in dead_letters[2]["detail"] and "--day-first" in dead_letters[5]["detail"]


@pytest.mark.parametrize("key", [b"c1", b'"c1"', b'{"card_no": "c1"}'])
def test_erasure_is_passed_on_and_no_earlier_tap_follows_it(key):
    taps = [json.dumps(TAP | {"station": station}).encode() for station in "ABC"]
    records = [
        make_record(None, taps[0], partition=1, timestamp=1),
        make_record(key, None, partition=0, timestamp=3),
        make_record(None, taps[1], partition=1, timestamp=2),
        make_record(None, taps[2], partition=1, timestamp=4),
    ]
    events, dead_letters = map_records("destination", load_mapping(SHENZHEN), records)
    assert [(key, event and event["station"]) for key, event in events] == [
        (b"c1", "A"),
        (b"c1", None),
        (b"c1", "C"),
    ]
    assert not dead_letters


@pytest.mark.parametrize("key", [b'{"id": 7}', b"{", b"\xff", b"\0\0\0\0\x01avro"])
def test_null_value_whose_key_names_no_card_is_a_dead_letter(key):
    events, [dead_letter] = map_records("destination", load_mapping(SHENZHEN), [make_record(key, None)])
    assert (events, dead_letter["cause"]) == ([], "malformed")


def test_nested_fields_are_mapped_and_arrays_are_preserved():
    mapping = Mapping(columns={"agent": "id", "x": "at.e", "y": "at.n"}, time_format="s")
    frame = [
        {"scene": scene, "id": 7, "time": START_MS / 1000, "at": {"e": 1, "n": "2.5"}} for scene in "aba"
    ]
    state = {"agent": "7", "time": START_MS, "x": 1, "y": 2.5}
    events, _ = map_values("motion", mapping, frame)
    assert events == [(b"a", [state | {"scene": "a"}] * 2), (b"b", [state | {"scene": "b"}])]


CELLS = st.sampled_from(
    [
        None,
        "",
        "a",
        "1,234",
        "1,5",
        "1.234",
        1.234,
        7,
        10**30,
        True,
        [1],
        {"a": 1},
        START_MS,
        "14/01/2027",
        "04/01/2027",
    ]
)
MAPPINGS = [
    Mapping(timezone="UTC"),
    Mapping(timezone="UTC", decimal=",", columns={"level": "v"}),
    Mapping(timezone="UTC", wide=Wide("n")),
    Mapping(timezone="UTC", long=Long("w", "v")),
]


@pytest.mark.parametrize("mapping", MAPPINGS)
@given(
    st.lists(st.dictionaries(st.sampled_from(["sensor", "time", "v", "w"]), CELLS), min_size=2, max_size=4)
)
def test_records_are_mapped_independently(mapping, changes):
    values = [{"sensor": "s", "time": START_MS} | change for change in changes]
    events, dead_letters = map_values("sensor", mapping, *values)
    single_results = [map_values("sensor", mapping, value) for value in values]
    assert sorted(map(serialize_event, events)) == sorted(
        serialize_event(event) for each, _ in single_results for event in each
    )
    assert len(dead_letters) == sum(len(each) for _, each in single_results)


def serialize_event(event):
    return json.dumps(event[1], sort_keys=True)


def run_bridge_and_worker(city, taps, swipe_count):
    values = [(None, json.dumps(tap).encode()) for tap in taps]
    arguments = "bridge", "destination", "--mapping", SHENZHEN, "--topic", city.settings.get_topic("raw")
    city.create_topic("raw", 3)
    city.create_topic("card-swipes", 2)
    half = len(values) // 2
    for partition in range(3):
        city.produce("raw", values[:half][partition::3], partition)
    first = city.start(*arguments, session_timeout_ms=2000)
    city.start_worker("destination", "--explain", "none")
    city.read_messages("card-swipes", at_least=1)
    for partition in range(3):
        city.produce("raw", values[half:][partition::3], partition)
    first.kill()
    second = city.start(*arguments)
    swipes = city.read_messages("card-swipes", at_least=swipe_count)
    assert second.terminate() == 0
    assert len(city.read_messages("card-swipes")) == swipe_count
    return swipes


def test_unkeyed_taps_are_predicted_exactly_once_after_a_crash(city):
    taps = [
        TAP | {"card_no": f"c{n}", "deal_date": f"2027-01-04 16:{n // 60:02}:{n % 60:02}"} for n in range(600)
    ]
    run_bridge_and_worker(city, [TAP | {"station": None}, *taps], 600)
    predictions = city.read_messages("destination.predictions", at_least=600)
    assert sorted(p["entity"] for p in predictions) == sorted(tap["card_no"] for tap in taps)
    assert [
        dead_letter["detail"] for dead_letter in city.read_messages("destination.bridge.dead-letters")
    ] == ["`station` is missing"]
    assert not city.read_messages("destination.dead-letters")


def test_shenzhen_taps_end_to_end(city, data):
    with gzip.open(data / "exports" / "shenzhen-taps.csv.gz", "rt", encoding="utf-8") as file:
        taps = sorted(csv.DictReader(file), key=lambda tap: tap["deal_date"])
    swipes = run_bridge_and_worker(city, taps, 17_346)
    entered = {swipe["card"] for swipe in swipes if swipe["action"] == "enter"}
    assert {
        p["entity"] for p in city.read_messages("destination.predictions", at_least=len(entered))
    } <= entered
    assert len(city.read_messages("destination.bridge.dead-letters")) == 1535


def test_wrong_topic_or_job_is_an_error(city):
    arguments = "--mapping", SHENZHEN, *city.flags
    assert "--topic" in get_cli_error("bridge", "destination", *arguments)
    assert "no topic typo" in get_cli_error("bridge", "destination", "--topic", "typo", *arguments)
    assert "is for destination" in get_cli_error("bridge", "flow", *arguments)
