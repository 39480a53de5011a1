"""JSON from columns equals JSON from the same messages as objects."""

import msgspec
import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from cityahead.operators.columns import (
    build_lists,
    build_maps,
    build_messages,
    build_prediction_ids,
    build_structs,
    convert_to_objects,
    format_times,
)
from cityahead.operators.events import LATEST_TIME
from cityahead.operators.messages import format_rfc3339
from cityahead.pipeline.codecs.json_encoder import encode_lines, encode_records


class Item(msgspec.Struct):
    name: str
    flag: bool


class Message(msgspec.Struct, omit_defaults=True):
    text: str
    count: int | None
    series: dict[str, list[float]]
    observed: dict[str, float | None]
    items: list[Item]
    note: str | None = None


texts = st.text(st.characters(codec="utf-8"), max_size=4) | st.sampled_from(["a", '",[', "\\", "é"])
numbers = st.floats(allow_nan=False, allow_infinity=False)
messages = st.builds(
    Message,
    texts,
    st.none() | st.integers(-(2**62), 2**62),
    st.dictionaries(texts, st.lists(numbers, max_size=3), max_size=2),
    st.dictionaries(texts, st.none() | numbers, max_size=2),
    st.lists(st.builds(Item, texts, st.booleans()), max_size=2),
    st.none() | texts,
)


def count_items(containers):
    return np.array([len(container) for container in containers], np.int64)


def build_map_column(maps, value_type):
    keys = pa.array([key for entries in maps for key in entries], pa.string())
    return build_maps(
        keys, pa.array([v for entries in maps for v in entries.values()], value_type), count_items(maps)
    )


def build_batch(rows):
    items = [item for row in rows for item in row.items]
    item_structs = build_structs(
        Item,
        name=np.array([item.name for item in items], object),
        flag=np.array([i.flag for i in items], bool),
    )
    return build_messages(
        Message,
        text=np.array([row.text for row in rows], object),
        count=pa.array([row.count for row in rows], pa.int64()),
        series=build_map_column([row.series for row in rows], pa.list_(pa.float64())),
        observed=build_map_column([row.observed for row in rows], pa.float64()),
        items=build_lists(item_structs, count_items([row.items for row in rows])),
        note=pa.array([row.note for row in rows], pa.string()),
    )


@given(st.lists(messages, max_size=6), st.integers(0, 2))
def test_columns_encode_as_their_objects_do(rows, start):
    batch, rows = build_batch(rows)[start:], rows[start:]
    assert list(map(msgspec.json.decode, encode_records(batch))) == msgspec.to_builtins(rows)
    assert bytes(encode_lines(batch)) == b"".join(value + b"\n" for value in encode_records(batch))
    assert convert_to_objects(batch, Message) == rows


@given(st.lists(messages, min_size=1, max_size=3))
def test_small_batch_without_maps_encodes_as_columns_do(rows):
    batch = build_batch(rows).drop_columns(["series", "observed"])
    assert bytes(encode_lines(batch)) == b"".join(value + b"\n" for value in encode_records(batch))


@given(st.lists(st.integers(0, LATEST_TIME), min_size=1))
def test_times_are_formatted_as_rfc_3339(times_ms):
    assert format_times(np.array(times_ms)).to_pylist() == format_rfc3339(times_ms)


def test_prediction_ids_equal_those_of_the_first_release():
    entities, times_ms = pa.array(["Öpera"]), np.array([1_799_049_731_100])
    assert build_prediction_ids("flow", entities, times_ms).to_pylist() == ["8cc0624a4c033d41d228e3ba"]
    assert build_prediction_ids("motion", entities, times_ms, pa.array(["né"])).to_pylist() == [
        "1461fbe36a594580aa5398d6"
    ]
