"""Each card's last trips and taps. The taps identify a repeat, and pair a tap that arrives out of order."""

import struct
from collections.abc import Sequence

import numpy as np

from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.state.entity_index import RowStore
from cityahead.operators.state.store import StateManager

MAX_TRIPS = 80
MAX_TAPS = 6
MAX_TRIP_DURATION_MS = DAY_MS // 2

TRIP = struct.Struct("<IHH")
TRIP_DTYPE = np.dtype([("second", "<u4"), ("origin", "<u2"), ("destination", "<u2")])
"""`second` is the epoch second of the entry."""
TAP = struct.Struct("<qH?")
TAP_DTYPE = np.dtype([("time", "<i8"), ("station", "<u2"), ("is_entry", "?")])
CARD_DTYPE = np.dtype([("trips", TRIP_DTYPE, MAX_TRIPS), ("taps", TAP_DTYPE, MAX_TAPS)])
"""Both are oldest first, and padded with zeros at the start."""


def get_station_columns(rows: Array) -> tuple[Array, Array, Array]:
    """Return views of the station indices in `rows`: the trips' origins and destinations, and the taps'."""
    return rows["trips"]["origin"], rows["trips"]["destination"], rows["taps"]["station"]


def count_station_uses(rows: Array, station_count: int) -> Array:
    """Return [station_count]: how often `rows` refer to each station index."""
    counts = np.zeros(station_count, np.int64)
    for column in get_station_columns(rows):
        np.add.at(counts, column, 1)
    return counts


def encode_cards(rows: Array) -> list[bytes]:
    """Return the changelog value of each of `rows`: its bytes, without the padding of its trips."""
    padding_sizes = (rows["trips"]["origin"] == 0).sum(1) * TRIP.size
    padded_values = rows.view((np.void, rows.itemsize)).tolist()
    return [value[size:] for value, size in zip(padded_values, padding_sizes.tolist(), strict=True)]


def decode_cards(values: Sequence[bytes]) -> Array:
    """Return read-only rows of `CARD_DTYPE` for the changelog's `values`."""
    return np.frombuffer(b"".join(value.rjust(CARD_DTYPE.itemsize, b"\0") for value in values), CARD_DTYPE)


class CardStore(RowStore):
    def __init__(self, state: StateManager, name: str = "cards") -> None:
        super().__init__(state, name, CARD_DTYPE)

    def encode_rows(self, rows: Array) -> list[bytes]:
        return encode_cards(rows)

    def decode_values(self, values: Sequence[bytes]) -> Array:
        return decode_cards(values)

    def get_last_taps(self) -> Array:
        """Return a view [slots] of `TAP_DTYPE`. The station is 0 for a card without taps."""
        last_taps: Array = self.rows["taps"][:, -1]
        return last_taps

    def find_idle_slots(self, min_time: int) -> Array:
        """Return the slots of the cards whose last tap is before `min_time`."""
        slots = np.flatnonzero(self.get_last_taps()["time"] < min_time)
        occupied_slots: Array = slots[self.keys[slots].astype(bool)]
        return occupied_slots
