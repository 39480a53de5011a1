"""The messages that every job publishes. A job adds its own fields to `Prediction` and `Factor`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import msgspec
import numpy as np

from cityahead.operators.events import Array

Cause = Literal["malformed", "invalid", "wrong_key", "limit", "time_jump", "wrong_rate", "model_rejected"]


class _ModelField(msgspec.Struct, kw_only=True, gc=False):
    """A keyword-only field follows those of all subclasses, so it can have a default."""

    model: Literal["trained", "pretrained"] = "trained"


class Prediction(_ModelField):
    id: str
    job: str
    entity: str
    time: str
    version: int
    coverage: float


class Factor(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    kind: str
    label: str
    effect: float
    weight: float | None = None


class Explanation(msgspec.Struct, omit_defaults=True, gc=False):
    prediction: str
    job: str
    entity: str
    time: str
    method: str
    factors: Sequence[Factor]
    scene: str | None = None


class Score(msgspec.Struct, omit_defaults=True):
    job: str
    version: int
    start: str
    end: str
    count: int
    model: dict[str, float]
    baseline: dict[str, float]
    channel: str | None = None
    horizon: int | None = None


class DeadLetter(msgspec.Struct, omit_defaults=True):
    cause: Cause
    detail: str
    source: dict[str, str | int]
    record_key: bytes | None = msgspec.field(default=None, name="key")
    value: bytes | None = None
    truncated: bool = False


def format_rfc3339(times: Array | Sequence[int]) -> list[str]:
    """Format `times`, in epoch milliseconds, as RFC 3339 strings in UTC."""
    texts: list[str] = np.datetime_as_string(np.asarray(times, "datetime64[ms]"), timezone="UTC").tolist()
    return texts


def parse_epoch_ms(time: str) -> int:
    """Convert the RFC 3339 string `time` to epoch milliseconds."""
    return round(datetime.fromisoformat(time).timestamp() * 1000)
