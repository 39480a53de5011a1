"""Lane centre lines by scene."""

import msgspec

from cityahead.operators.events import Array
from cityahead.operators.motion.lanes import group_rows_by_name


class Lane(msgspec.Struct):
    lane: str
    x: list[float]
    y: list[float]


class Lanes:
    def __init__(self, columns: dict[str, Array] | None = None) -> None:
        self._columns = columns or {}
        self._rows_by_scene = group_rows_by_name(columns["scene"]) if columns else {}

    def get_lanes(self, scene: str) -> list[Lane]:
        if (scene_rows := self._rows_by_scene.get(scene)) is None:
            return []
        names, x, y = (self._columns[name][scene_rows] for name in ("lane", "x", "y"))
        return [
            Lane(name, x[rows].round(2).tolist(), y[rows].round(2).tolist())
            for name, rows in group_rows_by_name(names).items()
        ]
