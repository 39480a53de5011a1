"""Simulated junctions, in each of which one more road user collides with a vehicle."""

import numpy as np

from cityahead.operators.city import DEMO_START
from cityahead.operators.events import EventBatch
from cityahead.operators.motion.settings import TICK_MS, TICKS_PER_SECOND
from cityahead.operators.motion.simulation import simulate_traffic

INTRUDER = "intruder"
TICK_COUNT = 50
SIZES = {"vehicle": (4.5, 1.8), "cyclist": (1.9, 0.7), "pedestrian": (0.5, 0.5)}
INTRUSIONS = [
    ("vehicle", 90, 8, 14),
    ("vehicle", 180, 6, 12),
    ("vehicle", 0, 5, 10),
    ("cyclist", -90, 3, 7),
    ("pedestrian", 90, 1, 2),
]
"""The type, the angle to the victim's course, and the range of speeds. From behind, speeds are relative."""


def sample_outline(centres, directions, size):
    """Return [ticks, points] on the outline of a rectangle, at most 15 cm apart."""
    edge = np.linspace(-0.5, 0.5, 31)
    square = np.concatenate([edge + 0.5j, edge - 0.5j, edge * 1j + 0.5, edge * 1j - 0.5])
    return centres[:, None] + directions[:, None] * (square.real * size[0] + 1j * square.imag * size[1])


def simulate_collisions(scene_count, seed):
    """Return events up to each first contact, lanes, and by scene the victim and the time of that contact.

    The intruder keeps its speed and course, and the victim, which drives like any other, does not react.
    """
    traffic, lanes = simulate_traffic(scene_count, agents=6, seconds=TICK_COUNT / TICKS_PER_SECOND, seed=seed)
    rng, ticks, parts, collisions = np.random.default_rng(seed), np.arange(TICK_COUNT), [], {}
    for number, scene in enumerate(dict.fromkeys(traffic["scene"])):
        events = traffic.take(traffic["scene"] == scene)
        positions = events["x"] + 1j * events["y"]
        tracks = {name: positions[events["agent"] == name] for name in dict.fromkeys(events["agent"])}
        speeds = {name: abs(t[-1] - t[-11]) for name, t in tracks.items() if len(t) == TICK_COUNT}
        victim = max(speeds, key=speeds.get)
        track, (agent_type, degrees, *speed_range) = tracks[victim], INTRUSIONS[number % len(INTRUSIONS)]
        headings = np.exp(1j * np.angle(track - track[np.maximum(ticks - 4, 0)]))
        course = headings[-1] * np.exp(1j * np.radians(degrees + rng.uniform(-10, 10)))
        speed = rng.uniform(*speed_range) + speeds[victim] * (degrees == 0)
        path = track[-1] + course * speed * (ticks - ticks[-1]) / TICKS_PER_SECOND
        local = (
            sample_outline(path, np.full(TICK_COUNT, course), SIZES[agent_type]) - track[:, None]
        ) / headings[:, None]
        length, width = SIZES["vehicle"]
        contact_tick = ((abs(local.real) <= length / 2) & (abs(local.imag) <= width / 2)).any(1).argmax()
        collisions[scene] = victim, DEMO_START + int(contact_tick) * TICK_MS
        intruder = EventBatch.from_columns(
            scene=np.full(TICK_COUNT, scene, object),
            agent=np.full(TICK_COUNT, INTRUDER, object),
            time=DEMO_START + ticks * TICK_MS,
            x=rng.normal(path.real, 0.015),
            y=rng.normal(path.imag, 0.015),
            type=np.full(TICK_COUNT, agent_type, object),
        )
        parts += [part.take(part["time"] <= collisions[scene][1]) for part in (events, intruder)]
    return EventBatch.from_columns(**EventBatch.concatenate(parts).sort_by_time().columns), lanes, collisions
