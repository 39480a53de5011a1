"""The path and query parameters of the HTTP API, with their limits and descriptions."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.dashboard.entity_list import SortKey

Job = Annotated[str, Meta(extra_json_schema={"enum": list(JOB_NAMES)})]
Entity = Annotated[str, Meta(min_length=1, description="A station, sensor or agent, percent-encoded.")]
Scene = Annotated[str, Meta(min_length=1, description="A scene of the motion job.")]
Origin = Annotated[str, Meta(min_length=1, description="The station of the tap-in.")]
Channel = Annotated[str, Meta(min_length=1, description="A forecast channel.")]
At = Annotated[datetime, Meta(tz=True, description="A time with an offset. By default the latest.")]
Horizon = Annotated[int, Meta(ge=1, le=100_000, description="The number of steps ahead.")]
Search = Annotated[str, Meta(description="Only ids that contain this text, in any case.")]
Sort = Annotated[SortKey, Meta(description="Ids ascend. The others descend, `deviation` by magnitude.")]
Limit = Annotated[int, Meta(ge=1, le=10_000, description="The page size.")]
Offset = Annotated[int, Meta(ge=0, le=1_000_000, description="The number of items to skip.")]
StepCount = Annotated[int, Meta(ge=1, le=336, description="The number of messages to go back.")]
Faulty = Annotated[bool, Meta(description="Only those with a quality flag, or without a current forecast.")]
Recent = Annotated[int, Meta(ge=0, le=48, description="The number of observations in each `recent`.")]
AlertState = Literal["raised", "cleared"]
Output = Literal["predictions", "explanations", "scores", "alerts"]
