"""Imports the scenes and maps of Argoverse 1 and 2 motion forecasting."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import structs

from cityahead.operators.events import Field
from cityahead.pipeline.importers.geometry import classify_turn, compute_centre_line
from cityahead.pipeline.importers.lanes import Lane, build_lane_batch, is_valid_line
from cityahead.pipeline.importers.mapping import Mapping
from cityahead.pipeline.importers.tables import create_mapper, merge_mappings
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.files import open_text, read_rows
from cityahead.pipeline.recordings.json_documents import decode_json, read_document

FRAME_MS = 100
_ARGOVERSE1 = Mapping(
    job="motion", columns={"agent": "TRACK_ID", "time": "TIMESTAMP", "x": "X", "y": "Y"}, time_format="s"
)
_ARGOVERSE2 = Mapping(
    job="motion",
    columns={
        "scene": "scenario_id",
        "agent": "track_id",
        "time": "start_timestamp",
        "x": "position_x",
        "y": "position_y",
        "type": "object_type",
    },
    time_format="ns",
)


def _replace_times(table: pa.Table, times: object) -> pa.Table:
    return table.set_column(table.column_names.index("time"), "time", pa.array(times, pa.int64()))


def read_argoverse1(user_mapping: Mapping, path: Path) -> Iterator[ParsedBatch]:
    """Read `path` as one scene. Its frames are about 100 ms apart, and are aligned to that grid."""
    mapper = create_mapper(
        merge_mappings(
            structs.replace(_ARGOVERSE1, constants={"scene": path.name.partition(".")[0]}), user_mapping
        )
    )
    batches = [
        ParsedBatch(rows, mapper.map_rows(rows))
        for rows in read_rows(path, user_mapping, mapper.required_columns)
    ]
    frames = np.unique(np.concatenate([[], *(batch.table["time"].to_numpy() for batch in batches)]))
    steps = np.maximum(1, np.round(np.diff(frames) / FRAME_MS))
    grid_times = np.concatenate([np.round(frames[:1] / FRAME_MS), steps]).cumsum().astype(np.int64) * FRAME_MS
    for batch in batches:
        yield ParsedBatch(
            batch.rows,
            _replace_times(batch.table, grid_times[frames.searchsorted(batch.table["time"].to_numpy())]),
        )


def read_argoverse2(user_mapping: Mapping, path: Path) -> Iterator[ParsedBatch]:
    """Read a scenario file. A row's time is `start_timestamp` plus `timestep` frames."""
    mapper = create_mapper(merge_mappings(_ARGOVERSE2, user_mapping))
    for rows in read_rows(path, user_mapping, [*mapper.required_columns, "timestep"]):
        step = mapper.parser.parse_column(
            rows, Field("timestep", "number", largest=1e6), rows.get_column("timestep")
        )
        table = mapper.map_rows(rows)
        frames = np.round(table["time"].to_numpy() / FRAME_MS) + step[rows.kept]
        yield ParsedBatch(rows, _replace_times(table, frames.astype(np.int64) * FRAME_MS))


class _Point(msgspec.Struct):
    x: float
    y: float


class _Segment(msgspec.Struct):
    is_intersection: bool
    centerline: list[_Point] = []
    left_lane_boundary: list[_Point] = []
    right_lane_boundary: list[_Point] = []


class _Archive(msgspec.Struct):
    lane_segments: dict[str, _Segment]


def read_argoverse2_map(scene: str | None, path: Path) -> Iterator[ParsedBatch]:
    with open_text(path, "utf-8") as stream:
        segments = decode_json(read_document(stream), _Archive).lane_segments
    lanes = []
    for name, segment in segments.items():
        line, left, right = (
            np.array([complex(point.x, point.y) for point in points], complex)
            for points in (segment.centerline, segment.left_lane_boundary, segment.right_lane_boundary)
        )
        line = (
            compute_centre_line(left, right)
            if not is_valid_line(line) and is_valid_line(left) and is_valid_line(right)
            else line
        )
        is_intersection = segment.is_intersection
        lanes.append(Lane(name, line, is_intersection, classify_turn(line) if is_intersection else "none"))
    yield build_lane_batch(scene or path.name.partition(".")[0].removeprefix("log_map_archive_"), lanes)
