from functools import cache

import msgspec
import numpy as np
import pytest

from cityahead.errors import CityaheadError
from cityahead.operators.alerts.collisions import Footprints, find_collisions
from cityahead.operators.city import DEMO_START
from cityahead.operators.events import EventBatch
from cityahead.operators.motion.frames import STATE_DTYPE, decode_frame
from cityahead.operators.motion.simulation import simulate_traffic
from cityahead.pipeline.alerts.rules import load_rules
from tests.alerts.support import make_rule
from tests.driver import CRASH, assert_close, load_bundled_model, run_operator

SECONDS = np.arange(21) / 10


def find_car_collisions(start, velocities, probabilities=(1,)):
    """A car drives east from the origin at 10 m/s, and another has one mode for each of `velocities`."""
    paths = [[10 * SECONDS + 0j] * len(velocities), [start + velocity * SECONDS for velocity in velocities]]
    sizes, probabilities = np.array([(4.5, 1.8)] * 2), np.array([probabilities] * 2, float)
    return find_collisions(Footprints(np.array(paths), np.ones(2, complex), sizes, probabilities))


@pytest.mark.parametrize(
    ("start", "velocity", "tick_counts"),
    [
        (25, -10, [11]),  # Head-on: the bumpers are 20.5 m apart.
        (25 + 1.7j, -10, [11]),
        (25 + 1.9j, -10, []),  # The next lane.
        (15, 0, [11]),
        (15 - 15j, 10j, [12]),
        (15 - 5j, 10j, []),  # It has crossed before the other arrives.
        (5, 9, []),  # Too slow an impact.
        (2, -10, []),  # They overlap already.
    ],
)
def test_footprints_collide_at_their_first_overlap(start, velocity, tick_counts):
    assert [collision.tick_count for collision in find_car_collisions(start, [velocity])] == tick_counts


def test_probability_sums_the_colliding_modes():
    [collision] = find_car_collisions(15, [10, 0, -5], [0.5, 0.3, 0.2])
    assert (collision.probability, collision.tick_count) == (pytest.approx(0.5), 11)
    assert collision.position == pytest.approx(13)


def make_oncoming_cars(lateral_metres, tick_count=70, **columns):
    """Two cars that meet at x=0 after 4 s."""
    signs, ticks = np.tile([1, -1], tick_count), np.arange(tick_count).repeat(2)
    return EventBatch.from_columns(
        scene=np.full(len(ticks), "street", object),
        agent=np.array(["a", "b"] * tick_count, object),
        time=DEMO_START + 100 * ticks,
        x=signs * (ticks - 40.0),
        y=signs * lateral_metres / 2,
        type=np.full(len(ticks), "vehicle", object),
        **{name: np.full(len(ticks), value, float) for name, value in columns.items()},
    )


def run_rule(steps, lanes=None, **fields):
    rules = load_rules([make_rule("conflict", job="motion", **fields)])
    return run_operator(load_bundled_model("motion"), steps, lanes=lanes, alert_rules=rules)


@cache
def get_head_on_output():
    return run_rule([make_oncoming_cars(0)])


def test_head_on_course_is_one_explained_episode():
    output = get_head_on_output()
    raised, cleared = output.alerts
    assert (raised.state, cleared.state, raised.id) == ("raised", "cleared", cleared.id)
    assert (raised.scene, raised.entity, raised.other) == ("street", "a", "b")
    assert raised.time_to_conflict >= 1 and np.hypot(*raised.position) < 3
    assert [explanation.prediction for explanation in output.explanations] == [raised.prediction]


def test_conflicts_are_independent_of_batch_boundaries_and_crashes():
    events = make_oncoming_cars(0)
    steps = [
        step for rows in np.array_split(np.arange(len(events)), 13) for step in (events.take(rows), CRASH)
    ]
    assert_close(run_rule(steps).alerts, get_head_on_output().alerts, tolerance=0.011)


def test_reported_width_replaces_the_default():
    assert not run_rule([make_oncoming_cars(3, 40, width=np.nan)]).alerts
    assert run_rule([make_oncoming_cars(3, 40, width=6)]).alerts


def test_episode_is_cleared_when_its_scene_expires():
    other = make_oncoming_cars(50, 3200)
    other.columns["scene"][:] = "other"
    rules = load_rules([make_rule("conflict", job="motion")])
    steps = [make_oncoming_cars(0, 31), other]
    output = run_operator(load_bundled_model("motion"), steps, alert_rules=rules, prediction_stride=30)
    assert [(alert.scene, alert.state) for alert in output.alerts] == [
        ("street", "raised"),
        ("street", "cleared"),
    ]


def test_ordinary_traffic_raises_nothing():
    events, lanes = simulate_traffic(1, agents=12, seconds=6)
    output = run_rule([events], lanes)
    assert output.predictions and not output.alerts


def test_within_is_limited_to_the_horizon():
    with pytest.raises(CityaheadError, match="within=4s is longer"):
        run_rule([], within="4s")


def test_stored_frame_without_sizes_is_read_whole():
    states = np.array([(1 + 2j, -3), (4 + 5j, 6)], [("position", "<c16"), ("offset_ms", "i1")])
    frame = decode_frame(msgspec.msgpack.encode([7, ["a", "b"], states.tobytes(), ["", "bus"]]))
    decoded = np.frombuffer(frame.states, STATE_DTYPE)
    assert decoded[["position", "offset_ms"]].tolist() == states.tolist() and not decoded["size"].any()
