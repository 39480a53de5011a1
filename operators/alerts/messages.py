"""The messages of the outputs `alerts` and `alert-scores`."""

from typing import Literal

import msgspec

Kind = Literal["threshold", "anomaly", "quality", "conflict"]
Outcome = Literal["hit", "false_alarm", "miss"]


class Alert(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    """Of the episode: its `raised` and its `cleared` message have the same one."""
    job: str
    rule: str
    kind: Kind
    entity: str
    time: str
    state: Literal["raised", "cleared"]
    message: str
    probability: float | None = None
    prediction: str | None = None
    channel: str | None = None
    value: float | None = None
    """The newest observed value."""
    limit: float | None = None
    scene: str | None = None
    other: str | None = None
    """The second road user of a conflict."""
    time_to_conflict: float | None = None
    """Seconds."""
    position: tuple[float, float] | None = None


class AlertScore(msgspec.Struct, omit_defaults=True):
    """The outcome of a threshold alert, or of an exceedance that had none."""

    job: str
    rule: str
    entity: str
    time: str
    outcome: Outcome
    alert: str | None = None
    lead_time: float | None = None
    """Seconds, for a hit."""


ALERT_OUTPUTS = {"alerts": Alert, "alert-scores": AlertScore}
"""The message type by output name."""
ALERT_JOBS = ("flow", "sensor", "motion")
