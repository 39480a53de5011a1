"""The open alerts, and the most recently cleared ones."""

import sys
from datetime import datetime
from typing import NamedTuple

import msgspec

from cityahead.operators.alerts.messages import Alert
from cityahead.operators.messages import parse_epoch_ms
from cityahead.pipeline.dashboard.view import to_epoch_ms

MAX_ALERT_COUNT = 10_000
_decode_alert = msgspec.json.Decoder(Alert).decode


class AlertPage(msgspec.Struct):
    total: int
    alerts: list[Alert]


class _Episode(NamedTuple):
    """`raised` is None if that message had expired."""

    raised: Alert | None
    start_ms: float
    cleared: Alert | None = None
    end_ms: float = float("inf")


class AlertIndex:
    """Open and cleared alerts have separate limits, so that cleared ones never evict an open one."""

    def __init__(self) -> None:
        self.open_episodes: dict[str, _Episode] = {}
        self._cleared_episodes: dict[str, _Episode] = {}

    def add_alert(self, message: bytes) -> None:
        alert = _decode_alert(message)
        time_ms = parse_epoch_ms(alert.time)
        if alert.state == "raised":
            episodes, episode = self.open_episodes, _Episode(alert, time_ms)
        else:
            start = self.open_episodes.pop(alert.id, _Episode(None, time_ms))
            episodes, episode = self._cleared_episodes, start._replace(cleared=alert, end_ms=time_ms)
        episodes[alert.id] = episode
        if len(episodes) > MAX_ALERT_COUNT:
            del episodes[next(iter(episodes))]

    def list_alerts(self, state: str, at: datetime | None, entity: str | None, rows: slice) -> AlertPage:
        """Return `rows` of the alerts that are in `state` at `at`, of an entity or a scene, newest first."""
        at_ms = to_epoch_ms(at) if at else sys.float_info.max
        episodes = [*self._cleared_episodes.values(), *self.open_episodes.values()]
        if state == "raised":
            candidates = [
                episode.raised for episode in episodes if episode.start_ms <= at_ms < episode.end_ms
            ]
        else:
            candidates = [episode.cleared for episode in episodes if episode.end_ms <= at_ms]
        alerts = [
            alert
            for alert in candidates
            if alert and (entity is None or entity in (alert.entity, alert.scene))
        ]
        alerts.sort(key=lambda alert: alert.time, reverse=True)
        return AlertPage(len(alerts), alerts[rows])
