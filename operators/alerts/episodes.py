"""The open episodes of a task, and the messages that raise, clear and score them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from cityahead.operators.alerts.messages import Alert, AlertScore
from cityahead.operators.alerts.rules import Rule
from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.state.store import StateManager

EPISODE_STORE = "alert-episodes"


class EpisodeKey(NamedTuple):
    rule: str
    entity: str
    scene: str | None = None
    other: str | None = None


class Episode(msgspec.Struct):
    alert: Alert
    """The message that raised it."""
    is_outcome_pending: bool
    confirmed_ms: int
    """When it was raised, or the time of the last `confirm_episode`."""


@dataclass
class AlertOutput:
    alerts: list[Alert] = field(default_factory=list)
    scores: list[AlertScore] = field(default_factory=list)
    explained_ids: list[str] = field(default_factory=list)
    """The predictions that raised an alert, and so require an explanation."""


class EpisodeStore:
    """An entry per open episode. Each method takes the event time of its message in epoch milliseconds."""

    def __init__(self, job: str, state: StateManager) -> None:
        self._job, self._store, self._output = job, state.open_store(EPISODE_STORE), AlertOutput()
        self._episodes = {
            msgspec.json.decode(key, type=EpisodeKey): msgspec.json.decode(value, type=Episode)
            for key, value in self._store.values.items()
        }

    def __iter__(self) -> Iterator[EpisodeKey]:
        return iter(self._episodes)

    def __contains__(self, key: EpisodeKey) -> bool:
        return key in self._episodes

    def take_output(self) -> AlertOutput:
        """Return the messages since the previous call."""
        output, self._output = self._output, AlertOutput()
        return output

    def raise_episode(
        self, rule: Rule, key: EpisodeKey, time_ms: int, is_outcome_pending: bool = False, **fields: Any
    ) -> None:
        """Open an episode whose `Alert` has `fields`. It gets a score only if `is_outcome_pending`."""
        alert = Alert(
            id=blake2b(msgspec.json.encode((self._job, key, time_ms)), digest_size=12).hexdigest(),
            job=self._job,
            kind=rule.kind,
            time=format_rfc3339([time_ms])[0],
            state="raised",
            **key._asdict(),
            **fields,
        )
        self._put_episode(key, Episode(alert, is_outcome_pending, time_ms))
        self._output.alerts.append(alert)
        if alert.probability is not None and alert.prediction:
            self._output.explained_ids.append(alert.prediction)

    def confirm_episode(self, key: EpisodeKey, time_ms: int) -> None:
        """Record that the condition of an open episode still holds."""
        self._put_episode(key, replace(self._episodes[key], confirmed_ms=time_ms))

    def find_unconfirmed(self, scene: str, max_confirmed_ms: int) -> list[tuple[int, EpisodeKey]]:
        """Return the episodes of `scene` that were last confirmed by that time, each after its own time."""
        return sorted(
            (episode.confirmed_ms, key)
            for key, episode in self._episodes.items()
            if key.scene == scene and episode.confirmed_ms <= max_confirmed_ms
        )

    def clear_episode(self, key: EpisodeKey, time_ms: int, **fields: Any) -> None:
        """Close an episode with an `Alert` that has `fields`. A pending outcome is a false alarm."""
        episode, [time] = self._episodes.pop(key), format_rfc3339([time_ms])
        self._store.pop(msgspec.json.encode(key).decode())
        raised = episode.alert
        header: dict[str, Any] = {
            "id": raised.id,
            "job": self._job,
            "kind": raised.kind,
            "channel": raised.channel,
        }
        self._output.alerts.append(Alert(time=time, state="cleared", **key._asdict(), **header | fields))
        if episode.is_outcome_pending:
            self._output.scores.append(
                AlertScore(self._job, key.rule, key.entity, time, "false_alarm", raised.id)
            )

    def clear_removed_rules(self, rule_names: set[str], time_ms: int) -> None:
        """Clear the episodes whose rule is not in `rule_names`, without a score."""
        for key in sorted(key for key in self._episodes if key.rule not in rule_names):
            self._episodes[key].is_outcome_pending = False
            self.clear_episode(key, time_ms, message=f"The rule {key.rule} was removed.")

    def score_exceedance(self, key: EpisodeKey, time_ms: int) -> None:
        """Score an exceedance's start: a miss without an episode, and a hit if it is an episode's first."""
        episode, [time] = self._episodes.get(key), format_rfc3339([time_ms])
        if episode is None:
            self._output.scores.append(AlertScore(self._job, key.rule, key.entity, time, "miss"))
        elif episode.is_outcome_pending:
            lead_time = (time_ms - parse_epoch_ms(episode.alert.time)) / SECOND_MS
            self._output.scores.append(
                AlertScore(self._job, key.rule, key.entity, time, "hit", episode.alert.id, lead_time)
            )
            self._put_episode(key, replace(episode, is_outcome_pending=False))

    def _put_episode(self, key: EpisodeKey, episode: Episode) -> None:
        self._episodes[key] = episode
        self._store.put(msgspec.json.encode(key).decode(), msgspec.json.encode(episode))
