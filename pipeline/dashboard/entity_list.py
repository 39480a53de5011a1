"""Lists a job's stations or sensors, now or at an earlier time."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.timeseries.messages import QualityFlag
from cityahead.pipeline.dashboard.message_log import MIN_TIME_MS
from cityahead.pipeline.dashboard.timeseries import EntityState, TimeSeriesView, decode_forecast
from cityahead.pipeline.dashboard.view import format_time
from cityahead.pipeline.http.errors import RequestError

SortKey = Literal["entity", "forecast", "deviation", "age"]
MAX_LOOKBACK_MESSAGES = 48
MAX_RECENT_VALUES = 5000
"""In one response, because each is decoded from a stored message."""


class EntitySummary(msgspec.Struct, gc=False):
    entity: str
    time: str
    """Of its latest forecast."""
    observed: dict[str, float | None]
    age: float | None
    """Seconds from its last observation to the job's latest forecast. Null if none was seen."""
    quality: list[QualityFlag]
    forecast: float | None
    usual: float | None
    deviation: float | None
    """`forecast` minus `usual`."""
    recent: list[float | None]
    """Its last observations of the channel, oldest first."""


class EntityPage(msgspec.Struct):
    total: int
    channel: str | None
    channels: list[str]
    max_horizon: int
    entities: list[EntitySummary]


@dataclass(frozen=True, kw_only=True)
class EntityQuery:
    """The parameters of `Api.list_entities`."""

    at_ms: int | None = None
    channel: str | None = None
    horizon: int = 1
    search: str = ""
    is_faulty: bool = False
    sort: SortKey = "entity"
    rows: slice = field(default_factory=lambda: slice(None))
    recent_count: int = 0


def _restore_state(view: TimeSeriesView, name: str, at_ms: int) -> EntityState | None:
    """Return the state of `name` at `at_ms`, or None if no forecast up to then is retained."""
    state = None
    for _, message in view.predictions.read_messages(name, MIN_TIME_MS, at_ms, MAX_LOOKBACK_MESSAGES):
        earlier, forecast = EntityState(usual=view.entities[name].usual), decode_forecast(message)
        earlier.set_forecast(forecast, parse_epoch_ms(forecast.time))
        state = state or earlier
        if earlier.observed_time_ms is not None:
            state.observed_time_ms = earlier.observed_time_ms
            break
    return state


def _summarize_entity(
    name: str, state: EntityState, channel: str, horizon: int, now_ms: int
) -> EntitySummary:
    values = state.forecast.get(channel, ())
    forecast = values[horizon - 1] if horizon <= len(values) else None
    usual = state.get_usual(channel, state.time_ms + horizon * state.step_ms)
    age = None if state.observed_time_ms is None else (now_ms - state.observed_time_ms) / SECOND_MS
    deviation = None if forecast is None or usual is None else forecast - usual
    return EntitySummary(name, "", state.observed, age, state.quality, forecast, usual, deviation, [])


def _get_rank(summary: EntitySummary, sort: SortKey) -> float:
    """An unknown value ranks lowest, except an unknown age, which is longer than any other."""
    value: float | None = getattr(summary, sort)
    if value is None:
        return float("inf" if sort == "age" else "-inf")
    return abs(value) if sort == "deviation" else value


def list_entities(view: TimeSeriesView, query: EntityQuery) -> EntityPage:
    if query.channel not in (None, *view.channels):
        raise RequestError(
            404, f"there is no channel {query.channel!r}: choose from {view.channels}", "channel"
        )
    channel, search = query.channel or next(iter(view.channels), ""), query.search.casefold()
    now_ms = view.latest_time_ms or 0
    states = {name: view.entities[name] for name in sorted(view.entities) if search in name.casefold()}
    if query.at_ms is not None and query.at_ms < now_ms:
        states = {name: state for name in states if (state := _restore_state(view, name, query.at_ms))}
        now_ms = max((state.time_ms for state in states.values()), default=0)
    summaries = [
        _summarize_entity(name, state, channel, query.horizon, now_ms)
        for name, state in states.items()
        if not query.is_faulty or state.quality or state.time_ms + state.step_ms < now_ms
    ]
    if query.sort != "entity":
        summaries.sort(key=lambda summary: _get_rank(summary, query.sort), reverse=True)
    if len(page := summaries[query.rows]) * query.recent_count > MAX_RECENT_VALUES:
        raise RequestError(400, f"recent times limit must be at most {MAX_RECENT_VALUES}", "recent")
    for summary in page:
        time_ms = states[summary.entity].time_ms
        summary.time = format_time(time_ms)
        messages = view.predictions.read_messages(summary.entity, MIN_TIME_MS, time_ms, query.recent_count)
        summary.recent = [decode_forecast(message).observed.get(channel) for _, message in messages][::-1]
    max_horizon = max((len(state.forecast.get(channel, ())) for state in states.values()), default=0)
    return EntityPage(len(summaries), channel or None, view.channels, max_horizon, page)
