"""The input schema and the output messages."""

import msgspec

from cityahead.operators.events import Field, Schema
from cityahead.operators.messages import Factor, Prediction

NAME = "motion"
MAX_COORDINATE_METRES = 1e8
MAX_SIZE_METRES = 1000
AGENT_STATE = Schema(
    (
        Field("scene", "text"),
        Field("agent", "text"),
        Field("time", "time"),
        Field("x", "number", largest=MAX_COORDINATE_METRES),
        Field("y", "number", largest=MAX_COORDINATE_METRES),
        Field("type", "text", required=False),
        Field("length", "number", required=False, largest=MAX_SIZE_METRES),
        Field("width", "number", required=False, largest=MAX_SIZE_METRES),
    )
)


class Mode(msgspec.Struct, gc=False):
    p: float
    x: list[float]
    y: list[float]
    scale_along: list[float]
    scale_across: list[float]


class MotionPrediction(Prediction):
    scene: str
    step: float
    x: float
    y: float
    heading: float
    """The axis of `scale_along`, in radians from the x axis towards the y axis."""
    modes: list[Mode]


class Influence(Factor, kw_only=True):
    along: float
    """The part of `effect` along the heading: negative if the factor slows the agent."""
    agent: str | None = None
    lane: str | None = None
    ticks_ago: tuple[int, int] | None = None
    """The newest and the oldest tick of a span of history."""
