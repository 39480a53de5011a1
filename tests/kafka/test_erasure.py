"""An erasure takes effect wherever its card is stored, and in every rebuild."""

import asyncio
import json
import subprocess
import sys

import pytest
from aiokafka.admin import NewPartitions

from cityahead.errors import CityaheadError
from cityahead.pipeline.kafka.erase import erase_cards
from tests.driver import cli, get_cli_error
from tests.kafka.swipes import get_trip_count, make_trips, produce_by_hash, read_stored_cards

CARDS = [f"rider{index}" for index in range(24)]


def produce_erasures(city, cards, partitioner, partition_count):
    produce_by_hash(city, [(card.encode(), None) for card in cards], lambda _: partitioner, partition_count)


def get_stored_cards(city):
    return {card for _, card in read_stored_cards(city)}


def test_null_value_with_another_hash_erases_the_card(city):
    city.create_topic("card-swipes", partitions=3)
    produce_by_hash(city, make_trips(CARDS, 0), lambda _: "crc32", 3)
    worker = city.start_worker("destination", partitioner="crc32")
    worker.wait_until(lambda: get_stored_cards(city) == set(CARDS), "the cards")
    assert "reading all partitions" not in worker.output()
    produce_erasures(city, CARDS[1:], "murmur2", 3)
    worker.wait_until(lambda: get_stored_cards(city) == {CARDS[0]}, "the erasures")


def test_rebuild_on_more_partitions_keeps_histories_and_publishes_nothing_erased(city):
    erased, returning, retained = CARDS[:8], CARDS[8:16], CARDS[16:]
    city.create_topic("card-swipes", partitions=2)
    produce_by_hash(city, make_trips(CARDS, 0) + make_trips(CARDS, 1), lambda _: "murmur2", 2)
    worker = city.start_worker("destination", log_level="debug")
    city.read_messages("destination.predictions", 2 * len(CARDS))
    assert cli("erase", *returning, *city.flags).out == "Erased 8 card(s): 2 of 2 tasks confirmed.\n"
    assert get_stored_cards(city) == {*erased, *retained}
    assert worker.terminate() == 0
    assert "rider" not in worker.output()

    topic = city.settings.get_topic("card-swipes")
    city.call_admin(lambda admin: admin.create_partitions({topic: NewPartitions(3)}))
    cli("reset", "destination", *city.flags)
    produce_erasures(city, erased, "murmur2", 3)
    produce_by_hash(city, make_trips(returning + retained, 2), lambda _: "murmur2", 3)
    topics = {
        f"destination.{name}": f"{city.settings.prefix}.{name}" for name in ("predictions", "explanations")
    }
    city.start_worker("destination", topics=json.dumps(topics))
    predictions = city.read_messages("predictions", len(returning) + 3 * len(retained))
    assert sorted((p["entity"], get_trip_count(p)) for p in predictions) == sorted(
        [(card, 0) for card in returning] + [(card, count) for card in retained for count in range(3)]
    )
    assert len(city.read_messages("explanations")) == len(predictions)
    assert get_stored_cards(city) == {*returning, *retained}


def test_erase_reports_tasks_that_do_not_confirm(city):
    assert "no topic" in get_cli_error("erase", "rider", *city.flags)
    city.create_topic("card-swipes", partitions=2)
    error = get_cli_error("erase", "rider", "--timeout", "0.5", *city.flags)
    assert "2 of 2 tasks did not confirm" in error and "rider" not in error
    assert city.read_values("card-swipes") == [None, None]


@pytest.mark.parametrize("cards", ["rider", [], ["rider", ""], ["rider" * 99]])
def test_invalid_cards_are_refused_without_their_ids(city, cards):
    with pytest.raises(CityaheadError, match="card") as error:
        asyncio.run(erase_cards(city.settings, cards))
    assert "rider" not in str(error.value)


def test_erasing_imports_no_faust():
    code = "import sys, cityahead.pipeline.kafka.erase; sys.exit('faust' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
