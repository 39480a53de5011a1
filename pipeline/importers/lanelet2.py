"""Imports lane centre lines from a Lanelet2 map."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array
from cityahead.pipeline.importers.geometry import classify_turn, compute_centre_line
from cityahead.pipeline.importers.lanes import NO_LINE, Lane, build_lane_batch, is_valid_line, project_map
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.files import open_text

FOOTWAYS = ("crosswalk", "walkway", "stairs")


def _select_centre_line(left: Array, right: Array, explicit: Array) -> Array:
    """The edges set the direction, also of an `explicit` centre line."""
    computed = compute_centre_line(left, right) if is_valid_line(left) and is_valid_line(right) else NO_LINE
    if not is_valid_line(explicit):
        return computed
    ends = explicit[[0, -1]]
    is_reversed = len(computed) and abs(ends - computed[[-1, 0]]).sum() < abs(ends - computed[[0, -1]]).sum()
    return explicit[::-1] if is_reversed else explicit


def _get_tags(element: ElementTree.Element) -> dict[str | None, str]:
    return {tag.get("k"): tag.get("v", "") for tag in element.iterfind("tag")}


def _get_node_positions(
    nodes: Sequence[ElementTree.Element], origin: tuple[float, float] | None
) -> dict[str | None, complex]:
    """Return x + iy by node id: from `local_x` and `local_y` if all nodes have them, else from degrees."""
    try:
        if all("local_x" in _get_tags(node) for node in nodes):
            x, y = (
                np.array([float(_get_tags(node)[name]) for node in nodes]) for name in ("local_x", "local_y")
            )
            points = x + 1j * y
        else:
            latitude, longitude = (
                np.array([float(n.attrib[name]) for n in nodes]) for name in ("lat", "lon")
            )
            points = project_map(latitude, longitude, origin)
    except (KeyError, ValueError) as error:
        raise CityaheadError(f"a node has no usable position: {error}") from None
    return dict(zip((node.get("id") for node in nodes), points, strict=True))


def read_lanelet2(scene: str | None, origin: tuple[float, float] | None, path: Path) -> Iterator[ParsedBatch]:
    try:
        with open_text(path, "utf-8") as stream:
            root = ElementTree.fromstring(stream.read())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise CityaheadError(f"this is no OSM XML: {error}") from None
    nodes, ways, relations = (
        [element for element in root.iterfind(kind) if element.get("action") != "delete"]
        for kind in ("node", "way", "relation")
    )
    positions = _get_node_positions(nodes, origin)
    lines = {
        way.get("id"): np.array([positions.get(nd.get("ref"), np.nan) for nd in way.iterfind("nd")], complex)
        for way in ways
    }
    lanes = []
    for relation in relations:
        if (tags := _get_tags(relation)).get("type") == "lanelet":
            members = {member.get("role"): member.get("ref") for member in relation.iterfind("member")}
            line = _select_centre_line(
                *(lines.get(members.get(role), NO_LINE) for role in ("left", "right", "centerline"))
            )
            tagged = tags.get("turn_direction")
            turn = classify_turn(line) if not tagged else tagged if tagged in ("left", "right") else "none"
            lanes.append(
                Lane(
                    relation.get("id", ""),
                    line,
                    intersection=bool(tagged) or turn != "none",
                    turn=turn,
                    control="regulatory_element" in members,
                    two_way=tags.get("one_way") in ("no", "false"),
                    footway=tags.get("subtype") in FOOTWAYS,
                )
            )
    yield build_lane_batch(scene or path.name.partition(".")[0], lanes)
