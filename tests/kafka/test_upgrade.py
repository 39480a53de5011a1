"""A worker of release 0.1.0 is stopped mid-stream, and a current one takes over its topics."""

import msgspec
import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.registry import JOB_NAMES
from tests.chaos.checker import compare
from tests.driver import load_model, run_operator, simulation
from tests.release import build_release_command, get_release_repository

EVENT_COUNTS = {"destination": 6000, "flow": 3000, "sensor": 1500, "motion": 1500}


@pytest.fixture(scope="module")
def repo():
    return get_release_repository()


@pytest.mark.parametrize("job", JOB_NAMES)
def test_output_across_the_upgrade_equals_an_undisturbed_run(job, city, repo):
    events = simulation(job).events
    if job == "flow":  # The release drops a version's profiles if the events overlap its training data.
        events = events.take(events["time"] >= DEMO_START)
    events = events.take(slice(EVENT_COUNTS[job]))
    middle, settings = len(events) // 2 + 7, {"explain": "none", "quiet_flush": False}
    city.publish(job, events.take(slice(middle)))
    old_worker = city.start("run", job, "--repo", repo, program=build_release_command(), **settings)
    old_worker.wait_until(lambda: city.get_lag(job) == 0, "the first half")
    old_worker.kill()
    assert city.read_messages(f"{job}.predictions")

    city.publish(job, events.take(slice(middle, None)))
    worker = city.start_worker(job, repo=repo, calibrate=False, **settings)
    worker.wait_until(lambda: city.get_lag(job) == 0, "the second half")
    expected = msgspec.to_builtins(
        run_operator(load_model(job, repo), [events], flush=False).get_messages_by_output()
    )
    assert expected["scores"]
    predictions = city.read_predictions(job)
    for prediction in (*predictions, *expected["predictions"]):
        prediction.pop("quality", None)  # The release does not publish it.
    assert not +compare("predictions", predictions, expected["predictions"])

    def compare_scores():
        """The release has another baseline."""
        sides = city.read_messages(f"{job}.scores"), expected["scores"]
        return +compare("scores", *([score | {"baseline": {}} for score in side] for side in sides))

    worker.wait_until(lambda: not compare_scores(), "scores")
