"""A card's taps reach one task, whichever partitions the producers choose."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka.key_router import KeyRouter
from cityahead.pipeline.kafka.partitioner import KEY_HASHES
from tests.kafka.swipes import (
    get_gate_partitioner,
    get_trip_count,
    make_swipe,
    make_trips,
    produce_by_hash,
    read_stored_cards,
)
from tests.release import build_release_command, unpack_release

CARDS = [f"rider{index}" for index in range(100)]


def read_trip_counts(city, trip_count):
    """Return, for each card, the number of trips that each of its predictions was made from."""
    trip_counts = {card: [] for card in CARDS}
    for prediction in city.read_messages("destination.predictions", trip_count * len(CARDS)):
        trip_counts[prediction["entity"]].append(get_trip_count(prediction))
    return trip_counts


@pytest.mark.parametrize("partitioner", KEY_HASHES)
@given(st.lists(st.binary(max_size=40)))
def test_router_agrees_with_the_producers_hash(partitioner, keys):
    assert KeyRouter(partitioner, 997).route_keys(keys) == [KEY_HASHES[partitioner](k) % 997 for k in keys]


def test_gates_with_different_hashes_give_whole_histories_across_a_crash(city):
    def produce_trips(trip_indices):
        records = [record for index in trip_indices for record in make_trips(CARDS, index)]
        produce_by_hash(city, records, get_gate_partitioner, 3)

    city.create_topic("card-swipes", partitions=3)
    city.produce("card-swipes", [(card.encode(), b"{") for card in CARDS[:9]], partition=2)
    produce_trips(range(10))
    worker = city.start_worker("destination", "--explain", "none", session_timeout_ms=2000)
    city.read_messages("destination.predictions", 1)
    worker.kill()
    produce_trips(range(10, 20))
    worker = city.start_worker("destination", "--explain", "none")
    assert read_trip_counts(city, 20) == {card: list(range(20)) for card in CARDS}
    sources = [letter["source"] for letter in city.read_messages("destination.dead-letters", 9)]
    assert sorted((s["topic"], s["partition"], s["offset"]) for s in sources) == [
        (city.settings.get_topic("card-swipes"), 2, offset) for offset in range(9)
    ]
    assert worker.terminate() == 0
    assert "rider" not in worker.output()


def test_task_finds_its_taps_when_its_own_partition_has_no_misplaced_record(city):
    def produce_trip(trip_index):
        records = make_trips(CARDS, trip_index)
        produce_by_hash(city, records[: len(CARDS)], lambda _: "murmur2", 2)
        city.produce("card-swipes", records[len(CARDS) :], partition=0)

    city.create_topic("card-swipes", partitions=2)
    produce_trip(0)
    produce_trip(1)
    city.start_worker("destination", "--explain", "none")
    assert read_trip_counts(city, 2) == {card: [0, 1] for card in CARDS}


def test_state_that_the_release_stored_under_crc32_moves_to_the_routed_tasks(city):
    try:
        repo = unpack_release() / "model_repo"
    except subprocess.CalledProcessError:
        pytest.skip("the checkout lacks the release's commit")
    city.create_topic("card-swipes", partitions=2)
    trips = make_trips(CARDS, 1)
    produce_by_hash(city, make_trips(CARDS, 0) + trips[: len(CARDS)], lambda _: "crc32", 2)
    old_worker = city.start("run", "destination", "--repo", repo, program=build_release_command())
    old_worker.wait_until(lambda: city.get_lag("destination") == 0, "the history")
    assert old_worker.terminate() == 0

    entries = [make_swipe(card, 120) for card in CARDS]
    produce_by_hash(city, trips[len(CARDS) :] + entries, lambda _: "crc32", 2)
    worker = city.start_worker("destination", repo=repo)
    assert read_trip_counts(city, 3) == {card: [0, 1, 2] for card in CARDS}
    newest = {p["entity"]: p for p in city.read_messages("destination.predictions")}
    for explanation in city.read_messages("destination.explanations", 3 * len(CARDS)):
        if explanation["prediction"] == newest[card := explanation["entity"]]["id"]:
            routes = [(factor["origin"], factor["destination"]) for factor in explanation["factors"]]
            assert routes == [("Opera", f"Station {card[-1]}")] * 2
    assert read_stored_cards(city) == {(KEY_HASHES["murmur2"](card.encode()) % 2, card) for card in CARDS}
    worker.wait_until(
        lambda: sum(score["count"] for score in city.read_messages("destination.scores")) == 2 * len(CARDS),
        "the scores of the predictions that were pending",
    )


def test_task_returns_to_its_own_partition_and_merges_again(city):
    code = (
        "from cityahead.pipeline.kafka import routed_reader; routed_reader.MERGE_TIMEOUT_S = 0.3; "
        "from cityahead.cli.main import main; main()"
    )
    city.create_topic("card-swipes", partitions=2)
    worker = city.start(
        "run", "destination", "--repo", BUNDLED_REPOSITORY, program=[sys.executable, "-c", code]
    )
    for trip_index in range(2):
        produce_by_hash(city, make_trips(CARDS, trip_index), lambda _: "crc32", 2)
        city.read_messages("destination.predictions", (trip_index + 1) * len(CARDS))
        worker.wait_until(
            lambda count=2 * (trip_index + 1): worker.output().count("only its own partition") >= count,
            "both tasks to stop merging",
        )
    produce_by_hash(city, make_trips(CARDS, 2), lambda _: "murmur2", 2)
    assert read_trip_counts(city, 3) == {card: [0, 1, 2] for card in CARDS}
