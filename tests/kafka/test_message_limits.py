"""Topics whose `max.message.bytes` is below Kafka's default."""

import base64

import msgspec

from cityahead.operators.events import HOUR_MS
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka.topics import ensure_topic
from cityahead.pipeline.processor import OUTPUTS
from tests.chaos.checker import compare
from tests.driver import cli, load_bundled_model, run_operator, simulation

SMALLEST_LIMIT = 16_384


def create_limited_topics(city, job, max_message_bytes):
    state_topic = city.settings.get_state_topic(job)
    city.call_admin(lambda admin: ensure_topic(admin, city.settings, state_topic, 1, compact=True))
    for output in OUTPUTS:
        city.create_topic(f"{job}.{output}", partitions=1)
    for name in (*OUTPUTS, "state"):
        city.set_topic_config(f"{job}.{name}", {"max.message.bytes": max_message_bytes})


def wait_until_processed(city, worker, job):
    worker.wait_until(lambda: city.get_lag(job) == 0, "no lag")


def test_batches_and_dead_letters_fit_the_topics_limit(city):
    events = simulation("destination").events.take(slice(6000))
    city.create_topic("card-swipes", partitions=1)
    create_limited_topics(city, "destination", 262_144)
    city.publish("destination", events)
    city.produce("card-swipes", [(b"key", b"x" * 250_000)])
    wait_until_processed(city, city.start_worker("destination"), "destination")
    assert len(city.read_records("destination.explanations")) == (events["action"] == "enter").sum()
    [letter] = city.read_messages("destination.dead-letters")
    assert (letter["cause"], letter["truncated"]) == ("malformed", True)
    assert base64.b64decode(letter["value"]).startswith(b"x" * 100_000)


def test_limit_lowered_under_a_running_worker_is_picked_up(city):
    events = simulation("destination").events.take(slice(3000))
    city.create_topic("card-swipes", partitions=1)
    worker = city.start_worker("destination")
    city.set_topic_config("destination.explanations", {"max.message.bytes": SMALLEST_LIMIT})
    city.publish("destination", events)
    wait_until_processed(city, worker, "destination")
    assert len(city.read_records("destination.explanations")) == (events["action"] == "enter").sum()


def test_state_values_above_the_limit_survive_a_restart(city):
    events = simulation("flow").events
    events = events.take(events["time"] < events["time"].min() + 48 * HOUR_MS)
    is_first_day = events["time"] < events["time"].min() + 24 * HOUR_MS
    city.create_topic("station-flows", partitions=1)
    create_limited_topics(city, "flow", SMALLEST_LIMIT)
    for rows in (is_first_day, ~is_first_day):
        city.publish("flow", events.take(rows))
        worker = city.start_worker("flow", explain="none", quiet_flush=False, calibrate=False)
        wait_until_processed(city, worker, "flow")
        assert worker.terminate() == 0
    worker = city.start_worker("flow", explain="none", quiet_flush=False, calibrate=False)
    expected = msgspec.to_builtins(
        run_operator(load_bundled_model("flow"), [events], flush=False).get_messages_by_output()
    )
    assert not +compare("predictions", city.read_predictions("flow"), expected["predictions"])
    worker.wait_until(
        lambda: not +compare("scores", city.read_messages("flow.scores"), expected["scores"]), "scores"
    )


def test_publish_fits_the_input_topics_limit(city):
    events = simulation("destination").events.take(slice(3000))
    city.create_topic("card-swipes", partitions=1)
    city.set_topic_config("card-swipes", {"max.message.bytes": SMALLEST_LIMIT})
    city.publish("destination", events)
    assert len(city.read_records("card-swipes")) == len(events)


def test_limit_too_small_for_a_dead_letter_is_refused_at_the_start(city):
    city.create_topic("card-swipes", partitions=1)
    create_limited_topics(city, "destination", 1000)
    assert (
        "max.message.bytes=1000"
        in cli("doctor", "destination", "--repo", BUNDLED_REPOSITORY, *city.flags, check=False).out
    )
