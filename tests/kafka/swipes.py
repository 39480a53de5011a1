"""Raw card swipe records."""

import json
from collections import defaultdict

from cityahead.operators.city import DEMO_START
from cityahead.operators.destination.card_store import MAX_TRIPS
from cityahead.operators.destination.migration import CardMigration
from cityahead.pipeline.kafka.partitioner import KEY_HASHES


def make_swipe(card, minute=0, action="enter", **fields):
    """Return the key and the value of one record."""
    event = {
        "card": card,
        "time": DEMO_START + minute * 60_000,
        "station": "Opera",
        "action": action,
        **fields,
    }
    return card.encode(), json.dumps(event).encode()


def produce_by_hash(city, records, get_partitioner, partition_count):
    """Write `records` to the card topic. `get_partitioner` returns the name of a record value's key hash."""
    outgoing = defaultdict(list)
    for key, value in records:
        partition = KEY_HASHES[get_partitioner(value)](key) % partition_count
        outgoing["card-swipes", partition].append((key, value))
    city.produce_to_partitions(outgoing)


def get_gate_partitioner(value):
    return "crc32" if b"enter" in value else "murmur2"


def make_trips(cards, trip_index):
    """Return one trip of each of `cards`, `trip_index` hours after the start."""
    minute = 60 * trip_index
    entries = [make_swipe(card, minute) for card in cards]
    return entries + [make_swipe(card, minute + 9, "exit", station=f"Station {card[-1]}") for card in cards]


def get_trip_count(prediction):
    return round(prediction["coverage"] * MAX_TRIPS)


def read_stored_cards(city):
    """Return the state partition and the card of each entry that compaction would keep."""
    entries = {(r.partition, r.key): r.value for r in city.read_records("destination.state")}
    return {
        (partition, card.decode())
        for (partition, key), value in entries.items()
        if value and (card := CardMigration().get_entity(key))
    }
