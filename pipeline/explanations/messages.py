"""The request for an explanation, and the fields that its response adds to an explanation message."""

from typing import Protocol

import msgspec

from cityahead.operators.messages import Explanation


class PredictionKey(msgspec.Struct, frozen=True):
    """Decodes from a prediction message."""

    entity: str
    time: str
    scene: str | None = None


class ExplanationResponse(Explanation, kw_only=True):
    """For a time series, both maps are by channel, and are means over the forecast's steps."""

    forecast: dict[str, float] = msgspec.field(default_factory=dict)
    usual: dict[str, float | None] = msgspec.field(default_factory=dict)


class Explainer(Protocol):
    async def explain_prediction(self, prediction: bytes) -> bytes:
        """Return the explanation message of the published message `prediction`, or raise `RequestError`."""
