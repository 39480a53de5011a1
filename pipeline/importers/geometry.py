"""Map projection, wind components and lane centre lines."""

import numpy as np

from cityahead.operators.events import Array

COMPASS = ("N", "NNE", "NE", "ENE", "E", "ESE", "SE", "SSE", "S", "SSW", "SW", "WSW", "W", "WNW", "NW", "NNW")
POINT_SPACING_M = 2
MIN_TURN_RADIANS = np.radians(35)


def _get_central_meridian(latitude: float, longitude: float) -> float:
    """Return that of the point's UTM zone. The zones of south-west Norway and Svalbard are irregular."""
    if 56 <= latitude < 64 and 3 <= longitude < 12:
        return 9
    if 72 <= latitude < 84 and 0 <= longitude < 42:
        return (longitude + 3) // 12 * 12 + 3
    return longitude // 6 * 6 + 3


def project(latitude: Array, longitude: Array, origin: tuple[float, float]) -> tuple[Array, Array]:
    """Return metres east and north of `origin` (latitude, longitude) on its UTM zone's grid, as Lanelet2."""
    from pyproj import Proj  # Loading PROJ takes 0.1 s, and most imports have no coordinates.

    utm = Proj(proj="tmerc", lon_0=_get_central_meridian(*origin), k_0=0.9996, ellps="WGS84")
    x, y = utm(np.append(longitude, origin[1]), np.append(latitude, origin[0]))
    return x[:-1] - x[-1], y[:-1] - y[-1]


def compute_wind_components(degrees: Array, speed: Array) -> tuple[Array, Array]:
    """Return the east and north velocity of a wind that comes from `degrees`, which a calm may lack."""
    angle = np.radians(np.where(speed == 0, 0, degrees))
    with np.errstate(invalid="ignore"):
        return np.round(-speed * np.sin(angle), 4) + 0.0, np.round(-speed * np.cos(angle), 4) + 0.0


def _get_arc_lengths(line: Array) -> Array:
    return np.concatenate([[0], np.abs(np.diff(line)).cumsum()])


def compute_centre_line(left: Array, right: Array) -> Array:
    """Return the points (x + iy) midway between two edges, in the direction that has `left` on the left."""
    if np.abs(left[[0, -1]] - right[[-1, 0]]).sum() < np.abs(left[[0, -1]] - right[[0, -1]]).sum():
        right = right[::-1]
    length = max(_get_arc_lengths(left)[-1], _get_arc_lengths(right)[-1])
    fractions = np.linspace(0, 1, int(np.clip(length / POINT_SPACING_M + 1, 2, 5000)))
    left, right = (
        np.interp(fractions * _get_arc_lengths(edge)[-1], _get_arc_lengths(edge), edge)
        for edge in (left, right)
    )
    centre: Array = (left + right) / 2
    return centre if ((left - right)[:-1] * np.diff(centre).conj()).imag.sum() >= 0 else centre[::-1]


def classify_turn(line: Array) -> str:
    """Return "left", "right" or "none" from the total heading change along `line` (x + iy)."""
    steps = np.diff(line)
    steps = steps[steps != 0]
    heading_change = np.angle(steps[1:] / steps[:-1]).sum()
    return (
        "left"
        if heading_change > MIN_TURN_RADIANS
        else "right"
        if heading_change < -MIN_TURN_RADIANS
        else "none"
    )
