"""Which rows an erasure covers. That does not depend on whether the row or the erasure was read first."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.pipeline.erasures import compute_digest

CARD_COLUMNS = {"destinations": "card", "inputs": "key"}
"""By table name."""


class CardErasure(NamedTuple):
    """A null value in the input topic, with its Kafka timestamp and position."""

    card: bytes
    time_ms: int
    partition: int = -1
    offset: int = -1

    def is_covering(self, row: Mapping[str, Any]) -> bool:
        """`row` is of `inputs` or of `destinations`."""
        if "offset" in row:
            is_earlier = row["partition"] == self.partition and row["offset"] <= self.offset
            return bool(is_earlier or row["timestamp"] <= self.time_ms)
        return bool(round(min(row["time"], row["published_time"]).timestamp() * 1000) <= self.time_ms)


def find_card_rows(cards: pa.ChunkedArray, erased_cards: Iterable[bytes]) -> list[int]:
    is_erased = pc.is_in(cards.cast(pa.binary()), pa.array(erased_cards, pa.binary()))
    rows: list[int] = np.flatnonzero(is_erased.to_numpy()).tolist()
    return rows


def drop_erased_rows(name: str, table: pa.Table, erasures: Iterable[CardErasure]) -> pa.Table:
    """Return the table `name` without the rows that `erasures` cover."""
    erasures_by_card = defaultdict(list)
    for erasure in erasures:
        erasures_by_card[erasure.card].append(erasure)
    cards, is_kept = table[CARD_COLUMNS[name]].cast(pa.binary()), np.ones(len(table), bool)
    for index in find_card_rows(cards, erasures_by_card):
        [row] = table.slice(index, 1).to_pylist()
        is_kept[index] = not any(
            erasure.is_covering(row) for erasure in erasures_by_card[cards[index].as_py()]
        )
    return table.filter(is_kept)


def find_earlier_erasures(name: str, table: pa.Table, erasure_times: Mapping[str, int]) -> list[CardErasure]:
    """Return those of `erasure_times`, which are by digest, whose card is in the table `name`."""
    cards = (
        table[CARD_COLUMNS[name]].cast(pa.binary()).drop_null().unique().to_pylist() if erasure_times else []
    )
    return [
        CardErasure(card, erasure_times[digest])
        for card in cards
        if (digest := compute_digest(card)) in erasure_times
    ]
