"""Recognises longitudes and latitudes that were given as `x` and `y`, which are in metres."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.motion.frames import STATE_DTYPE, Frame
from cityahead.operators.motion.settings import HISTORY

DEGREES_DETAIL = "`x` and `y` look like degrees, but must be metres: project them, for example to UTM"
MAX_DEGREES = 180
MAX_EXTENT = 0.05
"""About 5 km in degrees. In metres, no two agents and no lane fit into it."""
MAX_TRACK_EXTENT = 0.001
"""What a lone agent covers during its context at 200 km/h, in degrees."""


def is_in_degrees(points: Array, max_extent: float = MAX_EXTENT) -> bool:
    """Return whether the complex `points` differ, but only as much as nearby places do in degrees."""
    is_in_range = max(abs(points[0].real), abs(points[0].imag)) <= MAX_DEGREES
    return bool(is_in_range and 0 < np.abs(points - points[0]).max() < max_extent)


def has_degree_positions(frames: list[Frame]) -> bool:
    """Judge by the agents of the last of `frames`, or by the track of a lone agent that keeps moving."""
    positions = np.frombuffer(frames[-1].states, STATE_DTYPE)["position"]
    if len(positions) > 1:
        return is_in_degrees(positions)
    track = np.frombuffer(b"".join(frame.states for frame in frames[-HISTORY:]), STATE_DTYPE)["position"]
    return len(track) > 2 and is_in_degrees(track, MAX_TRACK_EXTENT) and bool(np.diff(track).all())
