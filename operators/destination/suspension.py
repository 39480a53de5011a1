"""Sets a card's row aside when a tap is dated far from it, since either clock may be the wrong one."""

import numpy as np

from cityahead.operators.destination.card_store import CardStore
from cityahead.operators.destination.expiry import EXPIRY_MS
from cityahead.operators.events import SECOND_MS, Array


def switch_row(cards: CardStore, suspended: CardStore, slot: int, time: int) -> bool:
    """Give the card at `slot` the row for a tap at `time`, and return whether that replaced its row.

    That is the nearer of its row and its suspended row, or an empty one if both are over `EXPIRY_MS` away.
    Of two rows that are not chosen, the one with more trips is suspended.
    """
    card, row = cards.keys[slot], cards.rows[slot].copy()
    other_row = suspended.rows[suspended.find_slots([card])[0]].copy()
    distance, other_distance = _compute_distance(row, time), _compute_distance(other_row, time)
    if distance <= min(other_distance, EXPIRY_MS):
        return False
    is_resumed = other_distance <= EXPIRY_MS
    cards.rows[slot], cards.is_dirty[slot] = other_row if is_resumed else 0, True
    if is_resumed or _count_trips(row) >= _count_trips(other_row):
        [other_slot] = suspended.find_or_insert_keys([card])
        suspended.rows[other_slot], suspended.is_dirty[other_slot] = row, True
    return True


def resume_rows(cards: CardStore, suspended: CardStore, keys: list[str]) -> None:
    """Move the suspended rows of the cards `keys`, which have no other row, to `cards`."""
    keys = [key for key in keys if key in suspended]
    slots, suspended_slots = cards.find_or_insert_keys(keys), suspended.find_slots(keys)
    cards.rows[slots] = suspended.rows[suspended_slots]
    suspended.delete_slots(suspended_slots)


def _count_trips(row: Array) -> int:
    return int(np.count_nonzero(row["trips"]["origin"]))


def _compute_distance(row: Array, time: int) -> float:
    """Return the milliseconds from `time` to the nearest trip or tap of `row`."""
    trips, taps = row["trips"], row["taps"]
    trip_times = trips["second"][trips["origin"] > 0].astype(np.int64) * SECOND_MS
    times = np.concatenate([trip_times, taps["time"][taps["station"] > 0]])
    return float(np.abs(times - time).min()) if len(times) else np.inf
