"""Imports lane centre lines from a GeoJSON FeatureCollection."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cityahead.errors import CityaheadError
from cityahead.pipeline.importers.geometry import classify_turn
from cityahead.pipeline.importers.lanes import NO_LINE, Lane, build_lane_batch, project_map
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.files import open_text
from cityahead.pipeline.recordings.json_documents import decode_json, read_document

_Line = list[list[float]]


class _Geometry(msgspec.Struct):
    type: str
    coordinates: msgspec.Raw = msgspec.Raw(b"[]")


class _Feature(msgspec.Struct):
    geometry: _Geometry | None = None
    id: str | int | None = None
    properties: dict[str, Any] | None = None


class _FeatureCollection(msgspec.Struct):
    features: list[_Feature]


def _get_lines(geometry: _Geometry | None) -> list[_Line]:
    """A feature that is no line gets an empty one, which rejects it."""
    if geometry is None or geometry.type not in ("LineString", "MultiLineString"):
        return [[]]
    if geometry.type == "LineString":
        return [decode_json(geometry.coordinates, _Line)]
    return decode_json(geometry.coordinates, list[_Line]) or [[]]


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1", "1.0")


def _build_lane(
    name: str, positions: _Line, properties: dict[str, Any], origin: tuple[float, float] | None
) -> Lane:
    line = NO_LINE
    if positions and min(map(len, positions)) >= 2:
        longitude, latitude = np.array([position[:2] for position in positions]).T
        if np.abs(longitude).max() > 180 or np.abs(latitude).max() > 90:
            raise CityaheadError(
                f"lane {name} is not in degrees: save the file in WGS 84, as GeoJSON requires"
            )
        line = project_map(latitude, longitude, origin)
    turn = str(properties.get("turn", classify_turn(line))).lower()
    turn = turn if turn in ("left", "right") else "none"
    return Lane(
        name,
        line,
        intersection=_is_true(properties.get("intersection", turn != "none")),
        turn=turn,
        control=_is_true(properties["control"]) if "control" in properties else np.nan,
        two_way=not _is_true(properties.get("one_way", True)),
    )


def read_geojson(scene: str | None, origin: tuple[float, float] | None, path: Path) -> Iterator[ParsedBatch]:
    """Read each line as a lane. Lines that share a name are numbered, so that they are not joined."""
    with open_text(path, "utf-8") as stream:
        features = decode_json(read_document(stream), _FeatureCollection).features
    lanes: dict[str, Lane] = {}
    for number, feature in enumerate(features, 1):
        properties = {key: value for key, value in (feature.properties or {}).items() if value is not None}
        name = str(properties.get("lane", number if feature.id is None else feature.id))
        for positions in _get_lines(feature.geometry):
            lane_id = name
            while lane_id in lanes:
                lane_id += f"-{len(lanes) + 1}"
            lanes[lane_id] = _build_lane(lane_id, positions, properties, origin)
    yield build_lane_batch(scene or path.name.partition(".")[0], list(lanes.values()))
