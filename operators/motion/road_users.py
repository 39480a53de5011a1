"""Simulated vehicles, cyclists and pedestrians that each follow a random path and ignore one another.

Arrays are [agents] or [agents, ...], and points are x + iy.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.motion.junction import LANE_WIDTH_METRES
from cityahead.operators.motion.settings import TICK_MS, TICK_SECONDS

SCENE_TICKS = 120
WARM_UP_TICKS = 40
AGENTS_PER_SCENE = 20
SCENE_RADIUS_METRES = 30.0
PATH_POINT_COUNT = 400
LANE_POINT_STRIDE = 5
BEND_COUNT = 4
MAX_SPEED_FACTOR = 1.3
MAPPED_SCENE_FRACTION = 0.35


class Behaviour(NamedTuple):
    """The ranges from which the parameters of one class of road users are drawn."""

    type: str
    probability: float
    speed: tuple[float, float]
    acceleration: tuple[float, float]
    turn_radius: tuple[float, float]
    turn_probability: float
    """Of each bend. The other bends are gentle curves."""
    stop_probability: float
    """Of each change of the desired speed."""
    sway_metres: float
    lane_changes_per_second: float


BEHAVIOURS = (
    Behaviour("vehicle", 0.52, (5, 16), (0.6, 2.6), (6, 25), 0.3, 0.22, 0.3, 0.025),
    Behaviour("vehicle", 0.08, (15, 36), (0.3, 1.5), (60, 200), 0.03, 0.02, 0.3, 0.03),
    Behaviour("vehicle", 0.1, (1, 5), (0.3, 1.5), (5, 15), 0.12, 0.85, 0.1, 0.0),
    Behaviour("cyclist", 0.08, (2.5, 8), (0.3, 1.3), (3, 15), 0.25, 0.12, 0.4, 0.01),
    Behaviour("pedestrian", 0.22, (0.8, 1.9), (0.4, 1.5), (0.5, 5), 0.15, 0.15, 0.2, 0.0),
)


class Paths(NamedTuple):
    """The agents' centre lines, which start at 0."""

    points: Array
    """[agents, PATH_POINT_COUNT]."""
    spacing: Array
    bend_starts: Array
    """[agents, BEND_COUNT], in metres along the path, like `bend_ends`."""
    bend_ends: Array
    bend_speeds: Array

    def compute_speed_limits(self, distance: Array) -> Array:
        """Return the speed at `distance` from which each agent can brake gently for its bends."""
        remaining = np.maximum(self.bend_starts - distance[:, None], 0)
        limits = np.sqrt(self.bend_speeds**2 + 2.4 * remaining)
        result: Array = np.where(distance[:, None] < self.bend_ends - 3, limits, np.inf).min(1)
        return result

    def compute_positions(self, distance: Array, lateral_offset: Array) -> Array:
        """Return the points at `distance` along the paths and `lateral_offset` to their left."""
        grid_position = np.minimum(distance / self.spacing, PATH_POINT_COUNT - 2)
        rows, indices = np.arange(len(distance)), grid_position.astype(np.int64)
        start = self.points[rows, indices]
        segment = self.points[rows, indices + 1] - start
        result: Array = start + segment * (grid_position - indices + 1j * lateral_offset / self.spacing)
        return result


def simulate_road_users(scene_count: int, start: int, rng: Generator) -> tuple[EventBatch, dict[str, Array]]:
    """Return the events of `scene_count` scenes of SCENE_TICKS from `start`, and lanes for some scenes."""
    agent_count = scene_count * AGENTS_PER_SCENE
    choices = rng.choice(len(BEHAVIOURS), agent_count, p=[behaviour.probability for behaviour in BEHAVIOURS])
    parameters = {
        field: np.array(values)[choices]
        for field, values in zip(Behaviour._fields, zip(*BEHAVIOURS, strict=True), strict=True)
    }
    cruise_speed = rng.uniform(*parameters["speed"].T)
    paths = _draw_paths(parameters, cruise_speed, rng)
    positions = _follow_paths(paths, parameters, cruise_speed, rng)
    # The agents of a scene are near one another halfway through it.
    origins = SCENE_RADIUS_METRES * (rng.uniform(-1, 1, (agent_count, 2)) @ [1, 1j])
    origins -= positions[SCENE_TICKS // 2]
    positions += origins

    scenes = np.array([f"Road {start}-{n}" for n in range(scene_count)], object).repeat(AGENTS_PER_SCENE)
    names = np.tile(np.array([f"agent-{n}" for n in range(AGENTS_PER_SCENE)], object), scene_count)
    events = EventBatch.from_columns(
        scene=np.tile(scenes, SCENE_TICKS),
        agent=np.tile(names, SCENE_TICKS),
        time=(start + np.arange(SCENE_TICKS) * TICK_MS).repeat(agent_count),
        x=positions.real.ravel(),
        y=positions.imag.ravel(),
        type=np.tile(parameters["type"].astype(object), SCENE_TICKS),
    )
    is_mapped = (rng.random(scene_count) < MAPPED_SCENE_FRACTION).repeat(AGENTS_PER_SCENE)
    has_lane = is_mapped & (parameters["type"] == "vehicle")
    lines = (paths.points + origins[:, None])[has_lane, ::LANE_POINT_STRIDE]
    return events, {
        "scene": scenes[has_lane].repeat(lines.shape[1]),
        "lane": names[has_lane].repeat(lines.shape[1]),
        "x": lines.real.ravel(),
        "y": lines.imag.ravel(),
        "intersection": np.zeros(lines.size),
        "turn": np.array(["none"], object).repeat(lines.size),
        "control": np.zeros(lines.size),
    }


def _draw_paths(parameters: dict[str, Array], cruise_speed: Array, rng: Generator) -> Paths:
    length = MAX_SPEED_FACTOR * cruise_speed[:, None] * (WARM_UP_TICKS + SCENE_TICKS) * TICK_SECONDS
    shape = (len(length), BEND_COUNT)
    is_turn = rng.random(shape) < parameters["turn_probability"][:, None]
    turn_radius = rng.uniform(parameters["turn_radius"][:, :1], parameters["turn_radius"][:, 1:], shape)
    radius = np.where(is_turn, turn_radius, turn_radius * rng.uniform(3, 30, shape))
    angle = np.where(is_turn, rng.normal(1.45, 0.3, shape), rng.exponential(0.06, shape))
    starts = rng.uniform(-0.1, 0.9, shape) * length
    bend_lengths = np.maximum(radius * angle, 0.1)
    along = np.linspace(0, 1, PATH_POINT_COUNT) * length
    heading = rng.uniform(0, 2 * np.pi, length.shape)
    for bend, signed_angle in enumerate((angle * rng.choice([-1, 1], shape)).T):
        # The curvature rises and falls smoothly, as a steering wheel turns.
        progress = np.clip((along - starts[:, bend, None]) / (1.3 * bend_lengths[:, bend, None]), 0, 1)
        heading = heading + signed_angle[:, None] * progress**2 * (3 - 2 * progress)
    spacing = along[:, 1]
    bend_speeds = np.sqrt(radius * rng.uniform(1.3, 3.5, length.shape))
    points = (np.exp(1j * heading) * spacing[:, None]).cumsum(1)
    return Paths(points, spacing, starts, starts + bend_lengths, bend_speeds)


def _follow_paths(paths: Paths, parameters: dict[str, Array], cruise_speed: Array, rng: Generator) -> Array:
    """Return the positions [SCENE_TICKS, agents]."""
    agent_count = len(cruise_speed)

    def draw_desired_speeds() -> Array:
        is_moving = rng.random(agent_count) > parameters["stop_probability"]
        speeds: Array = cruise_speed * rng.triangular(0.5, 1, 1.2, agent_count) * is_moving
        return speeds

    def draw_onsets(rate_per_second: Array | float) -> Array:
        return rng.random(agent_count) < rate_per_second * TICK_SECONDS

    max_acceleration = rng.uniform(*parameters["acceleration"].T)
    response_seconds = rng.uniform(0.5, 1.3, agent_count) * np.sqrt(cruise_speed)
    jerk_deviation = max_acceleration * rng.uniform(0.05, 0.6, agent_count)
    sway = parameters["sway_metres"] * rng.uniform(0.2, 2, agent_count)
    speed, desired_speed = draw_desired_speeds(), draw_desired_speeds()
    distance, acceleration, lane_offset, offset, lateral_speed = np.zeros((5, agent_count))
    positions = []
    for _ in range(WARM_UP_TICKS + SCENE_TICKS):
        desired_speed = np.where(draw_onsets(0.14), draw_desired_speeds(), desired_speed)
        # A negative target speed makes an agent stop in finite time.
        target_speed = np.where(desired_speed > 0, desired_speed, -0.25 * cruise_speed)
        bend_demand = paths.compute_speed_limits(distance) - speed
        demand = np.minimum((target_speed - speed) / response_seconds, bend_demand)
        demand = np.clip(demand, -1.4 * max_acceleration, max_acceleration)
        acceleration += (demand - acceleration) * TICK_SECONDS / 0.7
        acceleration += jerk_deviation * rng.standard_normal(agent_count) * TICK_SECONDS**0.5
        speed = np.clip(speed + acceleration * TICK_SECONDS, 0, MAX_SPEED_FACTOR * cruise_speed)
        acceleration *= (speed > 0) | (desired_speed > 0)
        distance += speed * TICK_SECONDS

        lane_change = LANE_WIDTH_METRES * rng.choice([-1, 1], agent_count)
        lane_offset += lane_change * draw_onsets(parameters["lane_changes_per_second"])
        # A damped spring pulls the agent towards its lane. It is slower below the cruise speed.
        seconds = TICK_SECONDS * np.minimum(speed / cruise_speed, 1)
        lateral_speed += (0.5 * (lane_offset - offset) - 1.2 * lateral_speed) * seconds
        lateral_speed += sway * rng.standard_normal(agent_count) * np.sqrt(seconds)
        offset += lateral_speed * seconds
        positions.append(paths.compute_positions(distance, offset))
    return np.array(positions[WARM_UP_TICKS:])
