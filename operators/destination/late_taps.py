"""Inserts a tap that arrives out of order, or again. This path handles one tap at a time."""

from bisect import insort
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from cityahead.operators.destination.batches import TapIn
from cityahead.operators.destination.card_store import (
    MAX_TAPS,
    MAX_TRIP_DURATION_MS,
    MAX_TRIPS,
    TAP,
    TRIP,
)
from cityahead.operators.events import SECOND_MS, Array

TRIPS_SIZE, TAPS_SIZE = MAX_TRIPS * TRIP.size, MAX_TAPS * TAP.size
Trip = tuple[int, ...]
"""The fields of `TRIP`."""


class Tap(NamedTuple):
    time: int
    station: int
    is_entry: bool


class TapOut(NamedTuple):
    """One row of a `TapOutBatch`."""

    entry: TapIn
    time: int = 0
    destination: int = 0


def insert_late_tap(row: Array, card: str, tap: Tap) -> tuple[TapIn, list[TapOut]] | None:
    """Insert `tap` into `row`, a view [1] of `CARD_DTYPE`, and pair the stored taps again.

    Return the tap as a sample, with the labels of the card's entries; or None if the tap is a repeat.
    """
    stored = row.tobytes()
    trips = [trip for trip in TRIP.iter_unpack(stored[:TRIPS_SIZE]) if trip[1]]
    taps = [Tap(*fields) for fields in TAP.iter_unpack(stored[TRIPS_SIZE:]) if fields[1]]
    if _is_repeat(tap, taps, trips):
        return None
    if len(taps) == MAX_TAPS and taps[0].time - tap.time > MAX_TRIP_DURATION_MS:
        del taps[0]  # The stored taps may be dated in the future, and must not block those of the present.
    entry_times = [other.time for other in (*taps, tap) if other.is_entry]
    labels = []
    if len(taps) < MAX_TAPS or tap.time >= taps[0].time:
        taps = sorted([*taps, tap], key=lambda other: other.time)
        entry_seconds = {time // SECOND_MS for time in entry_times}
        trips = [trip for trip in trips if trip[0] not in entry_seconds]
        for start, end in pairwise(taps):
            if start.is_entry and not end.is_entry and end.time - start.time <= MAX_TRIP_DURATION_MS:
                labels.append(TapOut(_build_tap_in(card, start, trips), end.time, end.station))
                insort(trips, (start.time // SECOND_MS, start.station, end.station))
        packed_trips = b"".join(starmap(TRIP.pack, trips[-MAX_TRIPS:])).rjust(TRIPS_SIZE, b"\0")
        packed_taps = b"".join(starmap(TAP.pack, taps[-MAX_TAPS:])).rjust(TAPS_SIZE, b"\0")
        row.view(np.uint8)[:] = np.frombuffer(packed_trips + packed_taps, np.uint8)
    open_entry_time = taps[-1].time if taps[-1].is_entry else None
    labels += [TapOut(TapIn(card, time)) for time in entry_times if time != open_entry_time]
    return _build_tap_in(card, tap, trips), labels


def _is_repeat(tap: Tap, taps: list[Tap], trips: list[Trip]) -> bool:
    if any((other.time, other.is_entry) == (tap.time, tap.is_entry) for other in taps):
        return True
    return tap.is_entry and (tap.time // SECOND_MS, tap.station) in (trip[:2] for trip in trips)


def _build_tap_in(card: str, tap: Tap, trips: list[Trip]) -> TapIn:
    earlier_trips = [trip for trip in trips if trip[0] < tap.time // SECOND_MS]
    return TapIn(card, tap.time, tap.station, b"".join(starmap(TRIP.pack, earlier_trips)))
