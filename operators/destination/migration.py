"""Moves cards between the states of two tasks, each of which numbers its stations in its own way."""

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.destination.card_store import (
    CARD_DTYPE,
    count_station_uses,
    decode_cards,
    encode_cards,
    get_station_columns,
)
from cityahead.operators.destination.stations import StationVocabulary
from cityahead.operators.events import Array
from cityahead.operators.state.store import KeyValueStore

CARD_PREFIX, STATION_PREFIX = b"cards:", b"stations:"
PENDING_PREFIXES = (b"pending:", b"shadowed:")
MAX_STATION_INDEX = np.iinfo(np.uint16).max


class CardMigration:
    """The job's `StateMigration`."""

    def get_entity(self, entry_key: bytes) -> bytes | None:
        if entry_key.startswith(CARD_PREFIX):
            return entry_key.removeprefix(CARD_PREFIX)
        return entry_key.split(b":", 2)[2] if entry_key.startswith(PENDING_PREFIXES) else None

    def merge_entries(self, target: dict[bytes, bytes], source: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """A card that both tasks hold gets the newest trips and taps of the two."""
        keys = [key for key in source if key.startswith(CARD_PREFIX)]
        if not keys:
            return {}
        rows, station_store = decode_cards([source[key] for key in keys]).copy(), _open_station_store(target)
        source_names = StationVocabulary(_open_station_store(source)).names
        used = np.flatnonzero(count_station_uses(rows, len(source_names))[1:]) + 1
        indices = np.zeros(len(source_names), np.int64)
        indices[used] = StationVocabulary(station_store).encode_names(source_names.take(used).to_pylist())
        if indices.max() > MAX_STATION_INDEX:
            raise CityaheadError(
                f"one task needs over {MAX_STATION_INDEX} stations: run `cityahead reset destination`"
            )
        for column in get_station_columns(rows):
            column[:] = indices[column]
        for row, key in zip(rows, keys, strict=True):
            if key in target:
                _merge_card(row, decode_cards([target[key]])[0])
        changes = dict(zip(keys, encode_cards(rows), strict=True))
        for index, _ in station_store.drain_changelog():
            changes[STATION_PREFIX + index.encode()] = station_store.values[index]
        return changes | {key: value for key, value in source.items() if key.startswith(PENDING_PREFIXES)}


def _open_station_store(entries: dict[bytes, bytes]) -> KeyValueStore:
    keys = [key for key in entries if key.startswith(STATION_PREFIX)]
    return KeyValueStore({key.removeprefix(STATION_PREFIX).decode(): entries[key] for key in keys}, True)


def _merge_card(row: Array, other: Array) -> None:
    """Update `row`, a view of `CARD_DTYPE`. Both fields sort by time, after their padding."""
    for name in CARD_DTYPE.names or ():
        items = np.unique(np.concatenate([row[name], other[name]]))[-len(row[name]) :]
        row[name][:] = 0
        row[name][-len(items) :] = items
