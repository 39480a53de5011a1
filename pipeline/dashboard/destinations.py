"""Destinations and travel patterns, aggregated so that the dashboard never shows a single rider's."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from cityahead.operators.destination.messages import DestinationExplanation, DestinationPrediction, Pattern
from cityahead.pipeline.dashboard.lru_cache import LruCache
from cityahead.pipeline.dashboard.view import View
from cityahead.pipeline.http.errors import RequestError

MIN_CARD_COUNT = 5
MAX_SUM_COUNT = 100_000


class _PatternExplanation(DestinationExplanation, kw_only=True):
    factors: list[Pattern]


@dataclass(slots=True)
class KAnonymousSum:
    """`count` and `total` change only after `MIN_CARD_COUNT` distinct cards, which hides each rider."""

    count: int = 0
    total: float = 0
    _running_count: int = 0
    _running_total: float = 0
    _pending_cards: list[int] = field(default_factory=list)

    def add(self, card_hash: int, value: float) -> None:
        self._running_count += 1
        self._running_total += value
        if card_hash not in self._pending_cards:
            self._pending_cards.append(card_hash)
            if len(self._pending_cards) == MIN_CARD_COUNT:
                self.count, self.total = self._running_count, self._running_total
                self._pending_cards.clear()


class AggregateRow(msgspec.Struct):
    label: str
    count: int
    mean: float


class Arrivals(msgspec.Struct):
    origin: str
    min_card_count: int
    destinations: list[AggregateRow]
    """Tap-ins by their likeliest destination, with its mean probability."""
    routes: list[AggregateRow]
    """The strongest patterns that start at the origin, by destination, with their mean effect."""
    hours: list[AggregateRow]
    """The same, by time of day."""


class OriginList(msgspec.Struct):
    min_card_count: int
    origins: dict[str, int]
    """Tap-in counts by station."""


Sums = LruCache[tuple[str, str], KAnonymousSum]
"""By origin and label."""


class DestinationView(View):
    kind = "destinations"
    _decode_prediction = msgspec.json.Decoder(DestinationPrediction).decode
    _decode_explanation = msgspec.json.Decoder(_PatternExplanation).decode

    def __init__(self, max_bytes: int | None) -> None:
        self._journeys, self._routes, self._hours = (Sums(MAX_SUM_COUNT, KAnonymousSum) for _ in range(3))

    def add_prediction(self, message: bytes) -> None:
        prediction = self._decode_prediction(message)
        self.version = prediction.version
        for top_destination in prediction.destinations[:1]:
            aggregate = self._journeys.get_or_create((prediction.origin, top_destination.station))
            aggregate.add(hash(prediction.entity), top_destination.p)

    def add_explanation(self, message: bytes) -> None:
        explanation = self._decode_explanation(message)
        card_hash = hash(explanation.entity)
        for pattern in explanation.factors[:1]:
            route = f"{pattern.origin} to {pattern.destination}"
            hour = f"{pattern.days.capitalize()} at {pattern.hour:02}h"
            self._routes.get_or_create((pattern.origin, route)).add(card_hash, pattern.effect)
            self._hours.get_or_create((pattern.origin, hour)).add(card_hash, pattern.effect)

    def list_origins(self) -> OriginList:
        counts: Counter[str] = Counter()
        for (origin, _), aggregate in self._journeys.items():
            if aggregate.count:
                counts[origin] += aggregate.count
        return OriginList(MIN_CARD_COUNT, dict(sorted(counts.items())))

    def get_arrivals(self, origin: str) -> Arrivals:
        destinations, routes, hours = (
            _select_top_rows(sums, origin) for sums in (self._journeys, self._routes, self._hours)
        )
        if not destinations:
            raise RequestError(404, f"no journey from {origin!r} has {MIN_CARD_COUNT} cards", "origin")
        return Arrivals(origin, MIN_CARD_COUNT, destinations, routes, hours)


def _select_top_rows(sums: Sums, origin: str) -> list[AggregateRow]:
    """Ties are ordered by label, because the LRU order would reveal the last rider's journey."""
    rows = [
        AggregateRow(label, aggregate.count, aggregate.total / aggregate.count)
        for (start, label), aggregate in sums.items()
        if start == origin and aggregate.count
    ]
    return sorted(rows, key=lambda row: (-row.count, row.label))
