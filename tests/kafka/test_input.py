"""Input as real producers write it."""

import asyncio
import base64
import time

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewPartitions

from cityahead.operators.city import DEMO_START
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.validation import MAX_RECORD_BYTES
from tests.driver import cli, get_cli_error
from tests.kafka.swipes import make_swipe
from tests.services.process import wait_until


def read_predicted_cards(city, at_least):
    return [prediction["entity"] for prediction in city.read_messages("destination.predictions", at_least)]


@pytest.fixture
def worker(city):
    city.create_topic("card-swipes", partitions=1)
    return city.start_worker("destination", log_level="debug")


def test_bad_records_become_dead_letters_and_the_next_is_served(city, worker):
    invalid_records = [
        (None, None),
        (b"secret", b"\xff"),
        (b"secret", b"{"),
        (None, make_swipe("secret")[1]),
        make_swipe("secret", action="x"),
    ]
    city.produce("card-swipes", invalid_records)
    dead_letters = sorted(
        city.read_messages("destination.dead-letters", len(invalid_records)),
        key=lambda dead_letter: dead_letter["source"]["offset"],
    )
    assert [dead_letter["cause"] for dead_letter in dead_letters] == ["malformed"] * 3 + [
        "wrong_key",
        "invalid",
    ]
    assert [base64.b64decode(dead_letter["value"]) for dead_letter in dead_letters[1:]] == [
        value for _, value in invalid_records[1:]
    ]
    wait_until(lambda: city.get_lag("destination") == 0, "no lag after bad records alone")
    city.produce("card-swipes", [make_swipe("secret")])
    assert read_predicted_cards(city, 1) == ["secret"]
    assert worker.terminate() == 0
    assert "secret" not in worker.output()


def test_every_codec_is_read_and_aborted_transactions_are_skipped(city, worker):
    topic, codecs = city.settings.get_topic("card-swipes"), ["gzip", "snappy", "lz4", "zstd"]

    async def produce():
        for codec in codecs:
            options = {
                "compression_type": codec,
                "transactional_id": topic,
                "max_request_size": 2 * MAX_RECORD_BYTES,
            }
            async with AIOKafkaProducer(bootstrap_servers=city.settings.brokers, **options) as producer:
                for card, end_transaction in (
                    (codec, producer.commit_transaction),
                    ("aborted", producer.abort_transaction),
                ):
                    await producer.begin_transaction()
                    for key, value in (
                        make_swipe(card, note="x" * 999),
                        make_swipe(card, 1, note="x" * MAX_RECORD_BYTES),
                    ):
                        await producer.send_and_wait(topic, value, key)
                    await end_transaction()

    asyncio.run(produce())
    assert sorted(read_predicted_cards(city, 4)) == sorted(codecs)
    dead_letters = city.read_messages("destination.dead-letters", 4)
    assert [(dead_letter["cause"], dead_letter["truncated"]) for dead_letter in dead_letters] == [
        ("limit", True)
    ] * 4
    wait_until(lambda: city.get_lag("destination") == 0, "no lag past the aborted records")


def test_tombstone_erases_a_card_from_the_state_topic(city):
    def read_card_state():
        return [
            record
            for record in city.read_records("destination.state")
            if b"rider" in record.key and record.value
        ]

    def is_erased():
        # Kafka compacts only closed segments, so more writes must roll the active one.
        city.produce("card-swipes", [make_swipe(f"other{time.monotonic()}")])
        return not read_card_state()

    city.create_topic("card-swipes", partitions=1)
    city.start_worker("destination", erasure_delay_ms=500)
    city.produce(
        "card-swipes", [make_swipe("rider"), make_swipe("rider", 9, "exit"), make_swipe("rider", 60)]
    )
    wait_until(read_card_state, "the card's state")
    city.produce("card-swipes", [(b"rider", None)])
    wait_until(is_erased, "compaction")


def test_added_partitions_are_refused_until_a_reset(city, worker):
    city.produce("card-swipes", [make_swipe("a"), make_swipe("a", 9, "exit")])
    read_predicted_cards(city, 1)
    assert "stop them first" in get_cli_error("reset", "destination", *city.flags)
    assert worker.terminate() == 0
    city.call_admin(
        lambda admin: admin.create_partitions({city.settings.get_topic("card-swipes"): NewPartitions(2)})
    )
    failed_worker = city.start("run", "destination", "--repo", BUNDLED_REPOSITORY)
    assert failed_worker.child.wait(60) == 1
    assert "cityahead reset destination" in failed_worker.output().splitlines()[-1]
    cli("reset", "destination", *city.flags)
    city.start_worker("destination", "--from", str(DEMO_START + 600_000))
    city.produce("card-swipes", [make_swipe("a", 60)])
    assert [p["coverage"] > 0 for p in city.read_messages("destination.predictions", 2)] == [False, True]


def test_a_restart_with_from_now_skips_nothing(city):
    city.create_topic("card-swipes", partitions=1)
    city.produce("card-swipes", [make_swipe("history", time=int(time.time() - 60) * 1000)])
    first = city.start_worker("destination", "--from", "now")
    wait_until(lambda: city.get_lag("destination") == 0, "the history")
    assert first.terminate() == 0
    city.produce("card-swipes", [make_swipe("meanwhile", time=int(time.time() * 1000))])
    city.start_worker("destination", "--from", "now")
    assert read_predicted_cards(city, 1) == ["meanwhile"]


def test_a_state_topic_that_is_not_compacted_is_refused(city):
    city.create_topic("destination.state", partitions=2)
    assert (
        "cleanup.policy"
        in cli("run", "destination", "--repo", BUNDLED_REPOSITORY, *city.flags, check=False).err
    )
