"""The probability that two road users' predicted footprints overlap. Points and vectors are x + iy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.motion.settings import TICKS_PER_SECOND

MIN_IMPACT_SPEED = 3.0
"""In m/s. People who walk together and vehicles in a queue touch more slowly."""
MIN_TURNING_SPEED = 2.0
"""In m/s. The direction of a slower agent is its current heading."""
MAX_CHUNK_PAIRS = 512


@dataclass(frozen=True)
class Footprints:
    """Rectangles along each agent's modes."""

    centres: Array
    """[agents, modes, 1 + ticks], from the current position on."""
    headings: Array
    """[agents] unit vectors."""
    sizes: Array
    """[agents, (length, width)]"""
    probabilities: Array
    """[agents, modes]"""


class Collision(NamedTuple):
    """The time and the position are those of the most probable pair of modes that collides."""

    first: int
    second: int
    probability: float
    tick_count: int
    position: complex


def find_collisions(footprints: Footprints) -> list[Collision]:
    """Return the pairs of agents that are apart now and may collide, with `first` < `second`."""
    centres, radii = footprints.centres, np.hypot(*footprints.sizes.T) / 2
    velocities = np.gradient(centres, axis=-1) * TICKS_PER_SECOND
    speeds = np.abs(velocities)
    directions = np.broadcast_to(footprints.headings[:, None, None], centres.shape).copy()
    np.divide(velocities, speeds, out=directions, where=speeds > MIN_TURNING_SPEED)
    pairs, collisions = _find_nearby_pairs(centres, radii, speeds.max((1, 2))), []
    for start in range(0, len(pairs), MAX_CHUNK_PAIRS):
        first, second = pairs[start : start + MAX_CHUNK_PAIRS].T
        # [pairs, modes of the first, modes of the second, ticks]
        offsets = centres[second, None] - centres[first, :, None]
        is_overlap = np.abs(offsets) < (radii[first] + radii[second])[:, None, None, None]
        pair, first_mode, second_mode, tick = np.nonzero(is_overlap)
        is_overlap[is_overlap] = _is_overlapping(
            offsets[is_overlap],
            directions[first[pair], first_mode, tick],
            directions[second[pair], second_mode, tick],
            footprints.sizes[first[pair]],
            footprints.sizes[second[pair]],
        )
        for row in np.flatnonzero(is_overlap.any((1, 2, 3))).tolist():
            if collision := _sum_modes(footprints, velocities, first[row], second[row], is_overlap[row]):
                collisions.append(collision)
    return collisions


def _find_nearby_pairs(centres: Array, radii: Array, max_speeds: Array) -> Array:
    """Return [pairs, 2] agents whose paths' bounding boxes overlap, and that may be fast enough."""
    is_nearby = max_speeds[:, None] + max_speeds >= MIN_IMPACT_SPEED
    for coordinates in (centres.real, centres.imag):
        is_within = (coordinates.min((1, 2)) - radii)[:, None] < coordinates.max((1, 2)) + radii
        is_nearby &= is_within & is_within.T
    return np.argwhere(np.triu(is_nearby, 1))


def _is_overlapping(
    offsets: Array, first: Array, second: Array, first_sizes: Array, second_sizes: Array
) -> Array:
    """The separating axis test, for rectangles along the unit vectors `first` and `second`."""
    rotation = second * first.conj()
    cosine, sine, is_overlapping = np.abs(rotation.real), np.abs(rotation.imag), np.ones(len(offsets), bool)
    for direction, (length, width), (other_length, other_width) in (
        (first, first_sizes.T, second_sizes.T),
        (second, second_sizes.T, first_sizes.T),
    ):
        local = 2 * offsets * direction.conj()
        is_overlapping &= np.abs(local.real) < length + other_length * cosine + other_width * sine
        is_overlapping &= np.abs(local.imag) < width + other_length * sine + other_width * cosine
    return is_overlapping


def _sum_modes(
    footprints: Footprints, velocities: Array, first: int, second: int, is_overlap: Array
) -> Collision | None:
    """`is_overlap` is [modes of `first`, modes of `second`, ticks]. The agents' modes are independent."""
    ticks, modes = is_overlap.argmax(-1), np.arange(len(is_overlap))
    impact_speeds = np.abs(velocities[first, modes[:, None], ticks] - velocities[second, modes, ticks])
    probabilities = np.outer(footprints.probabilities[first], footprints.probabilities[second])
    probabilities *= (ticks > 0) & (impact_speeds >= MIN_IMPACT_SPEED)
    if not probabilities.any():
        return None
    likeliest = np.unravel_index(probabilities.argmax(), probabilities.shape)
    position = footprints.centres[[first, second], likeliest, ticks[likeliest]].mean()
    return Collision(int(first), int(second), float(probabilities.sum()), int(ticks[likeliest]), position)
