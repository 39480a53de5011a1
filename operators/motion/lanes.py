"""Lanes as segments, with a spatial index."""

from functools import lru_cache

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array
from cityahead.operators.motion.degrees import DEGREES_DETAIL, is_in_degrees
from cityahead.operators.motion.messages import MAX_COORDINATE_METRES
from cityahead.operators.motion.nearest import RADIUS_METRES, find_nearest

SEGMENT_METRES = 7.3
CELL_METRES = 8.0
MAX_CACHED_CELLS = 20_000
MAX_SEGMENTS = 10_000
"""Per lane. A lane over 73 km has longer segments."""


class LaneMap:
    """One scene's segments. A code is intersection + 2 * control + 4 * turn (none, left, right)."""

    def __init__(self, columns: dict[str, Array], is_paper: bool) -> None:
        points = columns["x"] + 1j * columns["y"]
        turns = (columns["turn"] == "left") + 2 * (columns["turn"] == "right")
        codes = (columns["intersection"] > 0) + 2 * (columns["control"] > 0) + 4 * turns
        rows = group_rows_by_name(columns["lane"])
        self.names = sorted(rows)
        lines = [
            points[rows[name]] if is_paper else _resample_line(points[rows[name]]) for name in self.names
        ]
        self.lane_indices = np.repeat(np.arange(len(lines)), [len(line) - 1 for line in lines])
        self.codes = codes[[rows[name][0] for name in self.names]][self.lane_indices].astype(np.int32)
        self.starts = np.concatenate([line[:-1] for line in lines])
        self.vectors = np.concatenate([np.diff(line) for line in lines])
        self._max_slots = 2048 if is_paper else 32
        self._anchors = self.starts if is_paper else self.starts + self.vectors / 2
        self._x_order = np.argsort(self._anchors.real)
        self._sorted_anchors = self._anchors[self._x_order]
        self._sorted_x = self._sorted_anchors.real.copy()

    def find_segments(self, points: Array) -> tuple[Array, Array]:
        """Return the indices [points, slots] of the segments nearest to `points`, and their mask."""
        cells = (points / CELL_METRES).round().tolist()
        candidates = list(map(_find_cached_candidates, [self] * len(cells), cells))
        lengths = np.fromiter(map(len, candidates), np.int64)
        is_filled = np.arange(max(1, lengths.max())) < lengths[:, None]
        table = np.zeros(is_filled.shape, np.int64)
        table[is_filled] = np.concatenate(candidates)
        indices, mask = find_nearest(self._anchors.take(table) - points[:, None], is_filled, self._max_slots)
        return table[np.arange(len(points))[:, None], indices], mask

    def find_candidates(self, cell: complex) -> Array:
        """Return the sorted indices of all segments that can be among the nearest to a point in `cell`."""
        centre, cell_radius = cell * CELL_METRES, CELL_METRES * 0.71
        radius = RADIUS_METRES + cell_radius
        start, end = self._sorted_x.searchsorted([centre.real - radius, centre.real + radius])
        distances = np.abs(self._sorted_anchors[start:end] - centre)
        if len(distances) > self._max_slots:
            radius = min(radius, np.partition(distances, self._max_slots)[self._max_slots] + 2 * cell_radius)
        return np.sort(self._x_order[start:end][distances <= radius]).astype(np.int32)


_find_cached_candidates = lru_cache(MAX_CACHED_CELLS)(LaneMap.find_candidates)


def group_rows_by_name(names: Array) -> dict[str, Array]:
    """Return the increasing row indices of each distinct value of `names`."""
    starts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))
    runs: dict[str, list[Array]] = {}
    for name, run in zip(names[starts], np.split(np.arange(len(names)), starts[1:]), strict=True):
        runs.setdefault(name, []).append(run)
    return {name: np.concatenate(parts) for name, parts in runs.items()}


def _resample_line(line: Array) -> Array:
    """Return evenly spaced points, so that the segments do not depend on the map's resolution."""
    distances = np.concatenate([[0], np.abs(np.diff(line)).cumsum()])
    segment_count = min(max(round(distances[-1] / SEGMENT_METRES), 1), MAX_SEGMENTS) if distances[-1] else 0
    return np.asarray(np.interp(np.linspace(0, distances[-1], segment_count + 1), distances, line))


class LaneMapCache:
    """Builds each scene's `LaneMap` from the `--lanes` columns on first use."""

    def __init__(self, columns: dict[str, Array] | None, is_paper: bool) -> None:
        self._columns, self._is_paper = columns or {}, is_paper
        self._unbuilt_rows = group_rows_by_name(columns["scene"]) if columns and len(columns["scene"]) else {}
        self._maps: dict[str, LaneMap | None] = {}
        if columns and not (np.abs([columns["x"], columns["y"]]) <= MAX_COORDINATE_METRES).all():
            raise CityaheadError(
                f"--lanes has an x or y that is not a number within {MAX_COORDINATE_METRES:.0e} metres"
            )
        if self._unbuilt_rows and all(
            is_in_degrees(self._columns["x"][rows] + 1j * self._columns["y"][rows])
            for rows in self._unbuilt_rows.values()
        ):
            raise CityaheadError(f"--lanes: {DEGREES_DETAIL}")

    def get_map(self, scene: str) -> LaneMap | None:
        """Return None if `scene` has no segments."""
        if scene in self._unbuilt_rows:
            rows = self._unbuilt_rows.pop(scene)
            lane_map = LaneMap({name: column[rows] for name, column in self._columns.items()}, self._is_paper)
            self._maps[scene] = lane_map if len(lane_map.starts) else None
        return self._maps.get(scene)
