"""The errors that a real tracker adds to simulated tracks."""

import numpy as np
from numpy.random import Generator

from cityahead.operators.events import Array, EventBatch

MEAN_TRACK_TICKS = 300
MAX_SPEED_METRES_PER_TICK = 5.0
UNTYPED_FRACTION = 0.4
PEDESTRIAN_ERROR_FACTOR = 0.3


def add_tracking_errors(events: EventBatch, rng: Generator) -> EventBatch:
    """Return `events` with position errors, missed detections, new ids, and some types removed.

    Every tick of `events` must have the same number of states, with each agent at a constant index.
    """
    agent_count = int(np.searchsorted(events["time"], events["time"][0], side="right"))
    positions = (events["x"] + 1j * events["y"]).reshape(-1, agent_count)
    shape = positions.shape

    def draw_log_uniform(low: float, high: float) -> Array:
        return np.exp(rng.uniform(np.log(low), np.log(high), agent_count))

    def draw_noise() -> Array:
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)

    # Some tracks are nearly exact, and errors are largest along the direction of travel.
    deviation = np.where(
        rng.random(agent_count) < 0.75, draw_log_uniform(0.06, 0.45), draw_log_uniform(0.002, 0.06)
    )
    deviation *= np.where(events["type"][:agent_count] == "pedestrian", PEDESTRIAN_ERROR_FACTOR, 1)
    displacements = np.asarray(np.gradient(positions, axis=0))
    displacements *= np.abs(displacements) < MAX_SPEED_METRES_PER_TICK  # A new vehicle reuses an index.
    burstiness = np.exp(rng.uniform(0.1, 0.8, agent_count) * _smooth_noise(draw_noise(), 10).real)
    jitter = draw_log_uniform(0.2, 1) * draw_noise()
    is_jump = rng.random(shape) < draw_log_uniform(0.003, 0.1)
    drift = draw_log_uniform(0.3, 2.5) * _smooth_noise(
        draw_noise() * (1 + 5 * is_jump), draw_log_uniform(2, 25)
    )
    errors = deviation * burstiness * (jitter + drift)
    errors = (errors.real + 1j * errors.imag * rng.uniform(0.15, 0.9, agent_count)) * np.exp(
        1j * np.angle(_smooth_noise(displacements, 5))
    )
    timing_errors = rng.standard_normal(shape) * deviation * draw_log_uniform(0.1, 1.5)
    positions = positions + errors + timing_errors * displacements

    track_numbers = (rng.random(shape) < 1 / MEAN_TRACK_TICKS).cumsum(0).ravel()
    suffixes = np.array([f".{number}" for number in range(track_numbers.max() + 1)], object)
    is_untyped = np.tile(rng.random(agent_count) < UNTYPED_FRACTION, len(positions))
    columns = events.columns | {
        "agent": events["agent"] + suffixes[track_numbers],
        "x": positions.real.ravel(),
        "y": positions.imag.ravel(),
        "type": np.where(is_untyped, "", events["type"]),
    }
    is_detected = rng.random(shape) > draw_log_uniform(0.0005, 0.1)
    return EventBatch.from_columns(**columns).take(is_detected.ravel())


def _smooth_noise(noise: Array, correlation_ticks: Array | float) -> Array:
    """Return a first-order autoregression of `noise` [ticks, agents] that keeps its variance."""
    retention = np.exp(-1 / correlation_ticks)
    smoothed = noise.copy()
    for tick in range(1, len(noise)):
        smoothed[tick] = retention * smoothed[tick - 1] + np.sqrt(1 - retention**2) * noise[tick]
    return smoothed
