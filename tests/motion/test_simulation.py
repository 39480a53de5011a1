"""The simulated road users and tracking errors, and the bundled model's accuracy on them."""

import numpy as np
import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.motion.road_users import SCENE_TICKS, simulate_road_users
from cityahead.operators.motion.settings import HISTORY, HORIZON, TICK_MS, TICKS_PER_SECOND
from cityahead.operators.motion.tracking_errors import add_tracking_errors
from tests.driver import load_bundled_model, run_operator


def simulate_scenes(scene_count):
    return simulate_road_users(scene_count, DEMO_START, np.random.default_rng(1))


def test_speeds_depend_on_the_type_and_some_agents_stop():
    events, _ = simulate_scenes(20)
    positions = (events["x"] + 1j * events["y"]).reshape(SCENE_TICKS, -1)
    speeds, types = (
        np.abs(np.diff(positions, axis=0)) * TICKS_PER_SECOND,
        events["type"][: positions.shape[1]],
    )
    assert 0.7 < np.median(speeds[:, types == "pedestrian"]) < 1.6
    assert 25 < speeds[:, types == "vehicle"].max() < 50
    assert 0.02 < (speeds == 0).mean() < 0.3


def test_only_some_scenes_have_lanes():
    events, lanes = simulate_scenes(20)
    assert set() < set(lanes["scene"]) < set(events["scene"])


def test_tracking_errors_move_drop_and_rename_states():
    exact, _ = simulate_scenes(5)
    tracked = add_tracking_errors(exact, np.random.default_rng(0))
    matching = exact.take(tracked.record)
    errors = np.hypot(tracked["x"] - matching["x"], tracked["y"] - matching["y"])
    assert 0.03 < np.median(errors) < 0.5
    assert 0.9 * len(exact) < len(tracked) < len(exact)
    assert len(set(tracked["agent"])) > len(set(exact["agent"]))
    assert set(tracked["type"]) == {"", *exact["type"]}


@pytest.mark.parametrize(("agent_type", "max_ratio"), [("vehicle", 0.85), ("", 0.85), ("pedestrian", 1.15)])
def test_bundled_model_error_over_baseline_on_noisy_tracks_without_lanes(agent_type, max_ratio):
    events = add_tracking_errors(simulate_scenes(20)[0], np.random.default_rng(0))
    start_ms = DEMO_START + HISTORY * TICK_MS
    events = events.take((events["type"] == agent_type) & (events["time"] <= start_ms + HORIZON * TICK_MS))
    output = run_operator(load_bundled_model("motion"), [events], prediction_start_ms=start_ms)
    [score] = combine_scores(output.scores)
    assert score.model["min_fde"] < max_ratio * score.baseline["min_fde"]
