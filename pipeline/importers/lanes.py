"""Converts the lanes of a map to a table of points. Each lane counts as a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array
from cityahead.pipeline.importers.geometry import project
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.rows import Rows

MAX_ORIGIN_DISTANCE_M = 100_000
NO_LINE = np.zeros(0, complex)
_REVERSED_TURNS = {"left": "right", "right": "left", "none": "none"}


class Lane(NamedTuple):
    id: str
    line: Array
    """Points as x + iy, in driving order."""
    intersection: bool
    turn: str
    control: float = np.nan
    two_way: bool = False
    footway: bool = False


def is_valid_line(line: Array) -> bool:
    return len(line) > 1 and bool(np.isfinite(line).all())


def project_map(latitude: Array, longitude: Array, origin: tuple[float, float] | None) -> Array:
    """Return the points of a map as x + iy, in metres from `origin`."""
    x, y = project(latitude, longitude, origin or (0, 0))
    if len(x) and not np.hypot(x, y).min() < MAX_ORIGIN_DISTANCE_M:
        raise CityaheadError(
            f"the map lies near {latitude[0]:.4f},{longitude[0]:.4f}: "
            "pass --origin LATITUDE,LONGITUDE, the point where the agents' x and y are 0"
        )
    return np.asarray(x + 1j * y)


def build_lane_batch(scene: str, lanes: Sequence[Lane]) -> ParsedBatch:
    if not lanes:
        raise CityaheadError("the map has no lanes")
    rows = Rows(pa.table({"lane": [lane.id for lane in lanes]}), np.arange(1, len(lanes) + 1))
    rows.reject(np.array([lane.footway for lane in lanes]), "the lanelet is a footway", "filtered")
    rows.reject(
        np.array([not is_valid_line(lane.line) for lane in lanes]), "the lane lacks a line, or its points"
    )
    kept = [lane for lane, is_kept in zip(lanes, rows.kept, strict=True) if is_kept]
    kept += [
        lane._replace(id=f"{lane.id}-back", line=lane.line[::-1], turn=_REVERSED_TURNS[lane.turn])
        for lane in kept
        if lane.two_way
    ]
    points, lengths = (
        np.concatenate([NO_LINE, *(lane.line for lane in kept)]),
        [len(lane.line) for lane in kept],
    )

    def repeat_attribute(name: str, dtype: type) -> Array:
        return np.repeat(np.array([getattr(lane, name) for lane in kept], dtype), lengths)

    columns = {"scene": pa.repeat(scene, len(points)), "lane": repeat_attribute("id", object)}
    columns |= {
        "x": points.real.round(3),
        "y": points.imag.round(3),
        "turn": repeat_attribute("turn", object),
    }
    columns |= {name: repeat_attribute(name, float) for name in ("intersection", "control")}
    return ParsedBatch(rows, pa.table(columns))
