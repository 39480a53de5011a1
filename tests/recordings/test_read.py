import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.errors import CityaheadError
from cityahead.operators.events import EventBatch
from cityahead.operators.registry import find_job
from cityahead.pipeline.batch import Tombstone
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.recordings import csv_rows, files, json_rows, sorting
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.capture import CapturedRecord
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.read import LANES, read_batches, read_columns, read_events
from cityahead.pipeline.recordings.sorting import ExternalSorter
from cityahead.pipeline.recordings.write import write_columns
from cityahead.pipeline.validation import MAX_RECORD_BYTES
from tests.recordings.reading import read, save

FIXTURE_DIRECTORY = Path(__file__).parent
STATE = {"scene": "s", "agent": 17, "time": 1_799_049_731_100, "x": 1.5, "y": -2}
CHANGES = [
    {},
    {"agent": 10**30},
    {"agent": ""},
    {"agent": "a" * 257},
    {"agent": "é" * 256},
    {"agent": True},
    {"agent": 1.5},
    {"agent": {"id": 1}},
    {"time": "2027-01-04T08:02:11.5+08:00"},
    {"time": "2027-01-04T08:02:11"},
    {"time": 1_799_049_731},
    {"time": -5},
    {"time": "2200-01-01T00:00:00Z"},
    {"time": [1]},
    {"x": None},
    {"x": 1e300},
    {"x": True},
    {"x": "east"},
    {"x": float("nan")},
    {"type": "bus"},
    {"unknown": [1, {"a": 2}]},
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: str(change)[:30])
@pytest.mark.parametrize("preceding_count", [3, 600])
def test_file_and_topic_validation_agree(tmp_path, change, preceding_count):
    """Covers the first block, which msgspec parses, and a later one, which Arrow parses."""
    job, lines = (
        find_job("motion"),
        [json.dumps(STATE)] * preceding_count + [json.dumps(STATE | change)] + [json.dumps(STATE)] * 2,
    )
    parts = JsonDecoder(job, job.schema).decode([CapturedRecord(b"s", line.encode()) for line in lines])
    expected = EventBatch.concatenate([part for part in parts if isinstance(part, EventBatch)]).sort_by_time()
    events, dead_letters = read(save(tmp_path, "m.jsonl", "\n".join(lines)), "motion")
    assert events == to_event_dicts(expected)
    assert [dead_letter.source["row"] for dead_letter in dead_letters] == [preceding_count + 1] * (
        len(lines) - len(expected)
    )


def test_fraction_among_text_ids_is_rejected(tmp_path):
    lines = [json.dumps(STATE | {"agent": agent}) for agent in ("a", 1.234, "1234e-3", 7)]
    events, [dead_letter] = read(save(tmp_path, "m.jsonl", "\n".join(lines)), "motion")
    assert [event["agent"] for event in events] == ["a", "1234e-3", "7"]
    assert (dead_letter.source["row"], dead_letter.detail) == (2, "`agent` is not text")


def test_invalid_rows_become_dead_letters_with_row_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 200)
    invalid_lines = {
        3: "a,5,x,exit,b",
        40: "secret,5,x,fly",
        41: "a,b,c,d,e",
        42: "a",
        90: ",5,x,exit",
        102: "the end",
    }
    lines = [invalid_lines.get(row, f"c,{row},x,enter" * bool(row % 25)) for row in range(3, 103)]
    path = save(tmp_path, "s.csv", "\n".join(["Title", "card,time,station,action", *lines]))
    events, dead_letters = read(path, "destination", time_format="ms")
    assert [dead_letter.source["row"] for dead_letter in dead_letters] == list(invalid_lines)
    assert (
        dead_letters[0].value == b"a,5,x,exit,b"
        and b"secret" in dead_letters[1].value
        and "secret" not in dead_letters[1].detail
    )
    assert [event["time"] for event in events] == [
        r for r in range(3, 103) if r % 25 and r not in invalid_lines
    ]


@pytest.mark.parametrize("rest", ['b,2,1,"x\n', "b,2,1,x\n"])
def test_unclosed_quote_is_an_error(tmp_path, rest):
    with pytest.raises(CityaheadError, match="row 2: a quote"):
        read(save(tmp_path, "q.csv", f'sensor,time,v,note\na,1,1,"5 inch\n{rest}c,3,1,x\n'))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "sensor,time,pm25", "no rows"),
        ("a.csv", "sensor,when,pm25\na,1,2\n", "no column `time`"),
        ("a.csv", "sensor,time,pm25,pm25\na,1,2,3\n", "two columns"),
        ("a.csv", "sensor,time,o3\na,1,2\n", "none of the model's channels: pm25"),
        ("a.jsonl", '{"time": 1}\n', "row 1: `sensor` is missing"),
        ("a.xlsx", "PK\x03\x04", "zip archive cannot be read"),
        ("a.parquet", "PAR1 and no more", "a.parquet"),
        ("a.csv.gz", "not packed", "a.csv.gz"),
    ],
)
def test_unreadable_file_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(CityaheadError, match=message):
        read(save(tmp_path, name, text), channels=["pm25"], time_format="ms")


@given(st.sampled_from(["f.csv", "f.jsonl"]), st.text('a1,;."\n\r -:/{}[]\0é', max_size=60))
def test_arbitrary_text_raises_only_cityahead_error(tmp_path, name, text):
    start = "sensor,time,v\na,1,1\n" if name == "f.csv" else '{"sensor":"a","time":1,"v":1}\n'
    try:
        assert read(save(tmp_path, name, start + text), time_format="ms")[0]
    except CityaheadError as error:
        assert name in str(error)


def test_read_events_returns_all_numeric_columns_and_reports_invalid_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(json_rows, "FIRST_BLOCK_BYTES", 40)
    lines = ['{"sensor":"a","time":3,"v":1,"zip":"01"}', '{"sensor":"a","time":4,"late":2}', "{"]
    paths = [
        save(tmp_path, "a.jsonl", "\n".join(lines)),
        save(tmp_path, "b.csv", ",sensor,time,issued,V,note\n0,b,9,1,5,dry\n1,b,2,,NA,wet\n"),
    ]
    job = find_job("sensor")
    assert to_event_dicts(read_events(paths, job, job.schema, ParseOptions(time_format="ms"))) == [
        {"sensor": "b", "time": 9, "issued": 1, "v": 5},
        {"sensor": "b", "time": 2},
        {"sensor": "a", "time": 3, "v": 1},
        {"sensor": "a", "time": 4, "late": 2},
    ]
    assert "left out 1" in (stderr := capsys.readouterr().err) and "row 3" in stderr


@given(st.lists(st.lists(st.integers(0, 30), max_size=8), min_size=1, max_size=12))
def test_external_sort_is_stable(runs):
    times, start = [time for run in runs for time in run], 0
    with ExternalSorter() as sorter:
        for run in runs:
            sorter.write_table(pa.table({"time": np.array(run, np.int64), "n": start + np.arange(len(run))}))
            start += len(run)
        actual = [n for table in sorter.read_tables() for n in table["n"].to_pylist()]
    assert actual == sorted(range(len(times)), key=times.__getitem__)


def test_external_sort_buffers_few_rows_of_nearly_sorted_input():
    rng = np.random.default_rng(0)
    with ExternalSorter() as sorter:
        for run in range(50):
            sorter.write_table(pa.table({"time": run * 100 + rng.integers(130, size=100)}))
        sizes = [len(table) for table in sorter.read_tables()]
    assert sum(sizes) == 5000 and max(sizes) < 200


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize("is_shuffled", [True, False])
def test_parquet_text_encoding_does_not_change_events(
    tmp_path, monkeypatch, text_type, use_dictionary, is_shuffled
):
    monkeypatch.setattr(files, "PARQUET_BATCH_ROWS", 300)
    monkeypatch.setattr(sorting, "MAX_IN_MEMORY_BYTES", 1000)
    cards = ["c1", " c1 ", None, "e\u0301", "x" * 257, "c2", "", "c3"] * 250
    actions = ["enter", "EXIT", "exit", "exit", "exit", "board", "exit", "exit"] * 250
    times = np.random.default_rng(0).permutation(2000) if is_shuffled else np.arange(2000)
    texts = {"card": cards, "station": [f"s{row // 700}" for row in range(2000)], "action": actions}
    table = pa.table({name: pa.array(cells, text_type) for name, cells in texts.items()} | {"time": times})
    pa.parquet.write_table(table, tmp_path / "s.parquet", row_group_size=1000, use_dictionary=use_dictionary)
    events, dead_letters = read(tmp_path / "s.parquet", "destination", time_format="ms", allow_invalid=True)
    valid = {0: ("c1", "enter"), 1: ("c1", "exit"), 3: ("é", "exit"), 7: ("c3", "exit")}
    assert [(event["card"], event["action"], event["station"], event["time"]) for event in events] == [
        (*valid[row % 8], f"s{row // 700}", times[row]) for row in times.argsort() if row % 8 in valid
    ]
    details = {
        2: "`card` is missing",
        4: "`card` is over 256 characters",
        5: "`action` must be one of enter, exit",
        6: "`card` is missing",
    }
    assert [(dead_letter.source["row"], dead_letter.detail) for dead_letter in dead_letters] == [
        (row + 1, details[row % 8]) for row in range(2000) if row % 8 in details
    ]
    assert json.loads(dead_letters[2].value)["action"] == "board"


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_recording_round_trip(tmp_path, suffix):
    events = EventBatch.from_columns(
        sensor=np.array(["007", 'a,"b"'], object),
        time=np.array([1_799_049_731_123, 1_799_049_739_000]),
        issued=np.array([-1, 1_799_049_732_000]),
        v=np.array([np.nan, 1.234]),
    )
    write_columns(tmp_path / f"r.{suffix}", events.columns)
    assert read(tmp_path / f"r.{suffix}") == (to_event_dicts(events), [])


def test_invalid_lane_row_fails_the_whole_file(tmp_path):
    text = "scene,lane,x,y,intersection,turn\ns,1,0,0,TRUE,Left\ns,1,2,0,0,\n"
    lanes = read_columns(save(tmp_path, "l.csv", text), LANES)
    assert lanes["intersection"].tolist() == [1, 0] and lanes["turn"].tolist() == ["left", ""]
    with pytest.raises(CityaheadError, match="row 4: `y` is missing"):
        read_columns(save(tmp_path, "l.csv", text + "s,1,4,,0,\n"), LANES)


def test_recordings_of_format_1_still_open():
    swipe = {"card": "c1", "time": 1_799_049_731_000, "station": "Opera", "action": "enter"}
    assert read(FIXTURE_DIRECTORY / "imported-1.parquet", "destination") == ([swipe], [])
    events, [dead_letter] = read(FIXTURE_DIRECTORY / "recorded-1.parquet", "destination")
    assert events == [swipe, swipe | {"card": "c2"}]
    assert (dead_letter.value, dead_letter.source) == (
        b"\xff",
        {"topic": "city.card-swipes", "partition": 1, "offset": 7},
    )
    job = find_job("destination")
    [batch] = read_batches(FIXTURE_DIRECTORY / "recorded-1.parquet", job, job.schema)
    assert [part for part in batch.parts if isinstance(part, Tombstone)] == [Tombstone("c1")]
    assert read_events([FIXTURE_DIRECTORY / "recorded-1.parquet"], job, job.schema)["card"].tolist() == ["c2"]


@pytest.mark.parametrize("name", ["imported-1.parquet", "recorded-1.parquet"])
def test_other_format_or_job_is_rejected(tmp_path, name):
    table = pa.parquet.read_table(FIXTURE_DIRECTORY / name).replace_schema_metadata({"cityahead.format": "2"})
    pa.parquet.write_table(table, tmp_path / name)
    with pytest.raises(CityaheadError, match="format 2, and this release reads 1"):
        read(tmp_path / name, "destination")
    with pytest.raises(CityaheadError, match="recording of destination"):
        read(FIXTURE_DIRECTORY / name, "flow")


@pytest.mark.parametrize("padding_bytes", [MAX_RECORD_BYTES, 4 * MAX_RECORD_BYTES])
@pytest.mark.parametrize("preceding_count", [1, 600])
def test_record_over_the_size_limit_is_a_dead_letter(tmp_path, padding_bytes, preceding_count):
    small, large = (json.dumps(STATE | {"note": "x" * length}) for length in (1, padding_bytes))
    path = save(tmp_path, "m.jsonl", "\n".join([*[small] * preceding_count, large, small]))
    events, [dead_letter] = read(path, "motion")
    assert len(events) == preceding_count + 1
    assert (dead_letter.cause, dead_letter.source["row"]) == ("limit", preceding_count + 1)
