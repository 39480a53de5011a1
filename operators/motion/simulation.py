"""Traffic at the simulated city's junctions: drivers follow one another, stop at the lights and turn."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cityahead.operators.city import DEMO_START, STATIONS, TRAINING_START
from cityahead.operators.events import HOUR_MS, Array, EventBatch
from cityahead.operators.interfaces import Simulation
from cityahead.operators.motion.junction import GRID_METRES, Junction
from cityahead.operators.motion.road_users import SCENE_TICKS, simulate_road_users
from cityahead.operators.motion.settings import HISTORY, TICK_MS, TICK_SECONDS, TICKS_PER_SECOND
from cityahead.operators.motion.tracking_errors import add_tracking_errors

DEMO_SCENES = ("Market Square", "Riverside")
WARM_UP_TICKS = 150
CYCLE_SECONDS = 34
GREEN_START_SECONDS = np.array([11, 0, 0])
GREEN_SECONDS = np.array([3.5, 8.5, 8.5])
"""By turn. The cross street has the second half of the cycle."""
TURN_PROBABILITIES = (0.22, 0.5, 0.28)
TURN_SPEEDS = np.array([7.0, 30.0, 5.0])
ENTRY_LANES = np.array([2 * arm + (turn > 0) for arm in range(4) for turn in range(3)])
EXIT_LANES = np.array([2 * ((arm - turn) % 4) + (turn > 0) for arm in range(4) for turn in range(3)])
SPACING_METRES = 7.0
NOISE_METRES = 0.015
TRAINING_TICKS = 8 * SCENE_TICKS


class DriverModel:
    """The intelligent driver model (Treiber, Hennecke and Helbing, 2000).

    Arrays are [scenes, agents]. Distances along a route count from its stop line.
    """

    def __init__(self, scenes: int, agents: int, junction: Junction, rng: np.random.Generator) -> None:
        self._rng, self._arm_metres = rng, junction.arm_metres
        self._points, self._crossing_metres = junction.build_routes()
        self._phase = rng.uniform(0, CYCLE_SECONDS, (scenes, 1))
        self.vehicle_ids = np.zeros((scenes, agents), np.int64)
        self._route = np.zeros_like(self.vehicle_ids)
        self._distance: Array = np.full((scenes, agents), np.inf)
        self._speed, self._desired_speed, self._brake_until_seconds = np.zeros((3, scenes, agents))
        for scene, agent in np.ndindex(scenes, agents):
            self._spawn_vehicle(scene, agent, -rng.uniform(10, self._arm_metres / 3))

    def _spawn_vehicle(self, scene: int, agent: int, distance: float) -> None:
        route = 3 * self._rng.integers(4) + self._rng.choice(3, p=TURN_PROBABILITIES)
        queue = self._distance[scene, ENTRY_LANES[self._route[scene]] == ENTRY_LANES[route]]
        index = scene, agent
        self._route[index], self.vehicle_ids[index] = route, self.vehicle_ids[scene].max() + 1
        self._distance[index] = min(distance, queue.min(initial=np.inf) - 2 * SPACING_METRES)
        self._desired_speed[index] = self._rng.uniform(9, 15)
        self._speed[index] = 0.7 * self._desired_speed[index]

    def advance_tick(self, second: float) -> None:
        """Move every vehicle by one tick that starts at `second`."""
        distance, speed = self._distance, self._speed
        (arm, turn), crossing_metres = np.divmod(self._route, 3), self._crossing_metres[self._route]
        phase_seconds = (
            second + self._phase - arm % 2 * CYCLE_SECONDS / 2 - GREEN_START_SECONDS[turn]
        ) % CYCLE_SECONDS
        should_stop = (phase_seconds > GREEN_SECONDS[turn]) & (-distance > speed**2 / 9)
        self._brake_until_seconds[self._rng.random(speed.shape) < 4e-4] = second + 2.5
        curve_speed = np.sqrt(TURN_SPEEDS[turn] ** 2 + 3 * np.maximum(-distance - 6, 0))
        desired_speed = np.where(
            distance < crossing_metres, np.minimum(self._desired_speed, curve_speed), self._desired_speed
        )
        gap, leader_speed = self._find_leaders(crossing_metres)
        braking_term = np.maximum(
            _compute_braking_term(speed, leader_speed, gap),
            should_stop * _compute_braking_term(speed, 0, -distance),
        )
        acceleration = 2.2 * (1 - (speed / desired_speed) ** 4 - braking_term)
        acceleration = np.where(
            second < self._brake_until_seconds, np.minimum(acceleration, -3.5), acceleration
        )
        self._speed = np.maximum(speed + np.maximum(acceleration, -7) * TICK_SECONDS, 0)
        distance += self._speed * TICK_SECONDS
        for scene, agent in np.argwhere(distance > crossing_metres + self._arm_metres - 1):
            self._spawn_vehicle(scene, agent, -self._arm_metres)

    def _find_leaders(self, crossing_metres: Array) -> tuple[Array, Array]:
        """Return the gap to the next vehicle in each one's entry or exit lane, and that vehicle's speed."""
        distance, gaps = self._distance, []
        for lane, along, is_relevant in (
            (ENTRY_LANES[self._route], distance, distance < 8),
            (EXIT_LANES[self._route], distance - crossing_metres, distance > 0),
        ):
            ahead = along[:, None] - along[..., None]
            gaps.append(
                np.where((lane[:, None] == lane[..., None]) & is_relevant[:, None] & (ahead > 0), ahead, 1e3)
            )
        gap = np.minimum(*gaps)
        return gap.min(2) - SPACING_METRES + 2, np.take_along_axis(self._speed, gap.argmin(2), 1)

    def compute_positions(self) -> Array:
        """Return [scenes, agents] of x + iy."""
        grid_position = (self._distance + self._arm_metres) / GRID_METRES
        grid_index = np.maximum(grid_position, 0).astype(np.int64)
        start, end = self._points[self._route, grid_index], self._points[self._route, grid_index + 1]
        position: Array = start + (end - start) * (grid_position - grid_index)
        return position


def _compute_braking_term(speed: Array, leader_speed: Array | float, gap: Array) -> Array:
    desired_gap = 2 + np.maximum(speed * (1.1 + (speed - leader_speed) / 4.5), 0)
    braking_term: Array = (desired_gap / np.maximum(gap, 0.1)) ** 2
    return braking_term


def simulate_traffic(
    scenes: int | Sequence[str], agents: int, seconds: float, start: int = DEMO_START, seed: int = 0
) -> tuple[EventBatch, dict[str, Array]]:
    """Return events and lanes of `scenes` (names or a count), each with `agents` vehicles at every tick."""
    scene_names = (
        [f"Junction {number + 1}" for number in range(scenes)] if isinstance(scenes, int) else scenes
    )
    names, rng = np.array(scene_names, object), np.random.default_rng([seed, start])
    junction = Junction(arm_metres=max(60, 2.5 * agents))
    rotation, curvature = np.exp(2j * np.pi * rng.random((2, len(names), 1)))
    curvature *= rng.uniform(0, 0.16, curvature.shape) / junction.arm_metres

    def transform_points(points: Array) -> Array:
        """Apply each scene's random rotation and curvature."""
        world: Array = (points + curvature * points**2) * rotation
        return world

    drivers, positions, id_frames = DriverModel(len(names), agents, junction, rng), [], []
    for tick in range(-WARM_UP_TICKS, round(seconds * TICKS_PER_SECOND)):
        drivers.advance_tick((tick + WARM_UP_TICKS) * TICK_SECONDS)
        if tick >= 0:
            positions.append(transform_points(drivers.compute_positions()))
            id_frames.append(drivers.vehicle_ids.copy())
    position, vehicle_ids = np.ravel(positions), np.ravel(id_frames)
    events = EventBatch.from_columns(
        scene=np.tile(names.repeat(agents), len(positions)),
        agent=np.array([f"car-{n}" for n in range(vehicle_ids.max() + 1)], object)[vehicle_ids],
        time=(start + np.arange(len(positions)) * TICK_MS).repeat(len(names) * agents),
        x=rng.normal(position.real, NOISE_METRES).round(3),
        y=rng.normal(position.imag, NOISE_METRES).round(3),
        type=np.array(["vehicle"], object).repeat(len(vehicle_ids)),
    )
    lanes = junction.build_lanes()
    points = transform_points(np.concatenate([lane.line for lane in lanes]))

    def repeat_per_point(values: Sequence[object], dtype: type) -> Array:
        return np.tile(np.array(values, dtype).repeat([len(lane.line) for lane in lanes]), len(names))

    return events, {
        "scene": names.repeat(points.shape[1]),
        "lane": repeat_per_point([lane.name for lane in lanes], object),
        "x": points.real.ravel().round(3),
        "y": points.imag.ravel().round(3),
        "intersection": repeat_per_point([lane.is_intersection for lane in lanes], float),
        "turn": repeat_per_point([lane.turn for lane in lanes], object),
        "control": repeat_per_point([lane.has_lights for lane in lanes], float),
    }


def _simulate_training_scenes() -> Simulation:
    """Return the city's junctions, and scenes with tracking errors so that a model transfers to real data."""
    rng = np.random.default_rng(0)
    seconds = TRAINING_TICKS / TICKS_PER_SECOND
    city_events, city_lanes = simulate_traffic(STATIONS, agents=20, seconds=seconds, start=TRAINING_START)
    events, lanes = simulate_traffic(20, agents=14, seconds=seconds, start=TRAINING_START, seed=1)
    event_parts = [city_events, add_tracking_errors(events, rng)]
    # Half of these junctions have no lanes.
    lane_parts = [city_lanes, {name: column[: len(column) // 2] for name, column in lanes.items()}]
    for tick in range(0, TRAINING_TICKS, SCENE_TICKS):
        events, lanes = simulate_road_users(80, TRAINING_START + tick * TICK_MS, rng)
        event_parts.append(add_tracking_errors(events, rng))
        lane_parts.append(lanes)
    lanes = {name: np.concatenate([part[name] for part in lane_parts]) for name in city_lanes}
    events = EventBatch.from_columns(**EventBatch.concatenate(event_parts).sort_by_time().columns)
    return Simulation(events, TRAINING_START, lanes)


def simulate_period(period: Literal["training", "demo"]) -> Simulation:
    """Return the simulated city's traffic and lanes in `period`."""
    if period == "training":
        return _simulate_training_scenes()
    live_from = DEMO_START + 7 * HOUR_MS
    events, lanes = simulate_traffic(DEMO_SCENES, agents=20, seconds=62, start=live_from - HISTORY * TICK_MS)
    return Simulation(events, live_from, lanes)
