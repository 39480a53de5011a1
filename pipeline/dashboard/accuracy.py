"""A job's scores, aggregated by time and by horizon."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import Score, parse_epoch_ms
from cityahead.pipeline.dashboard.lru_cache import LruCache
from cityahead.pipeline.dashboard.view import format_time

MAX_POINT_COUNT = 120
MAX_VERSION_COUNT = 4
MIN_PREDICTIONS_PER_POINT = 20
"""A time bucket with fewer predictions is too noisy to plot, so it is merged with the next."""

Key = TypeVar("Key", bound=Hashable)
_decode = msgspec.json.Decoder(Score).decode


class Means(msgspec.Struct, omit_defaults=True):
    count: int
    model: dict[str, float]
    baseline: dict[str, float]
    horizon: int | None = None
    start: str | None = None


class VersionScores(msgspec.Struct):
    version: int
    channel: str | None
    total: Means
    horizons: list[Means]
    points: list[Means]
    """Over time."""


def _accumulate(sums_by_key: dict[Key, MetricSums], key: Key, sums: MetricSums) -> None:
    sums_by_key.setdefault(key, MetricSums(sums.version, 0, 0, {}, {})).add_sums(sums)


def _compute_means(
    all_sums: Iterable[MetricSums], horizon: int | None = None, start: str | None = None
) -> Means:
    total = MetricSums(0, 0, 0, {}, {})
    for sums in all_sums:
        total.add_sums(sums)
    score = total.build_score("", "", "")
    return Means(score.count, score.model, score.baseline, horizon, start)


@dataclass
class _VersionSums:
    by_horizon: dict[tuple[str, int], MetricSums] = field(default_factory=dict)
    by_time: dict[str, dict[int, MetricSums]] = field(default_factory=dict)
    """By channel, then by the start of the time bucket."""


class AccuracyHistory:
    """The time buckets double in size when there are over `MAX_POINT_COUNT`, so the whole run is retained."""

    def __init__(self) -> None:
        self._versions: LruCache[int, _VersionSums] = LruCache(MAX_VERSION_COUNT, _VersionSums)
        self._bucket_ms = SECOND_MS

    def add_score(self, message: bytes) -> None:
        """Add one JSON-encoded `Score`."""
        score = _decode(message)
        start, sums, channel = parse_epoch_ms(score.start), MetricSums.from_score(score), score.channel or ""
        if score.count <= 0:
            return
        version = self._versions.get_or_create(score.version)
        _accumulate(version.by_horizon, (channel, score.horizon or 0), sums)
        _accumulate(version.by_time.setdefault(channel, {}), start - start % self._bucket_ms, sums)
        while len(version.by_time[channel]) > MAX_POINT_COUNT:
            self._double_bucket_size()

    def _double_bucket_size(self) -> None:
        self._bucket_ms *= 2
        for version in self._versions.values():
            for channel, points in version.by_time.items():
                version.by_time[channel] = {}
                for start, sums in points.items():
                    _accumulate(version.by_time[channel], start - start % self._bucket_ms, sums)

    def get_totals(self, served_version: int | None) -> dict[str, Score]:
        """Return the total score of `served_version`, by channel."""
        sums_by_key: dict[str, MetricSums] = {}
        if served_version is not None and (version := self._versions.get(served_version)):
            for (channel, _), sums in version.by_horizon.items():
                _accumulate(sums_by_key, channel, sums)
        return {channel: sums.build_score("", "", "") for channel, sums in sums_by_key.items()}

    def get_scores(self, channel: str | None) -> list[VersionScores]:
        """Return one entry per version and channel, or only those of `channel`."""
        entries = []
        for version_number, version in sorted(self._versions.items()):
            for name, by_time in sorted(version.by_time.items()):
                if channel not in (None, name):
                    continue
                horizons = {h: sums for (own, h), sums in sorted(version.by_horizon.items()) if own == name}
                entries.append(
                    VersionScores(
                        version_number,
                        name or None,
                        _compute_means(horizons.values()),
                        [_compute_means([sums], horizon=h) for h, sums in horizons.items() if h],
                        _build_points(by_time),
                    )
                )
        return entries


def _build_points(by_time: dict[int, MetricSums]) -> list[Means]:
    groups: list[list[int]] = []
    prediction_count = MIN_PREDICTIONS_PER_POINT
    for start in sorted(by_time):
        if prediction_count >= MIN_PREDICTIONS_PER_POINT:
            groups.append([])
            prediction_count = 0
        groups[-1].append(start)
        prediction_count += by_time[start].count
    if prediction_count < MIN_PREDICTIONS_PER_POINT and len(groups) > 1:
        groups[-2:] = [groups[-2] + groups[-1]]
    return [
        _compute_means((by_time[start] for start in group), start=format_time(group[0])) for group in groups
    ]
