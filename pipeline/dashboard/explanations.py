"""Answers a request for an explanation: from the published ones, or else through the job's explainer."""

import asyncio
from datetime import datetime
from statistics import fmean
from typing import Any

import msgspec

from cityahead.pipeline.dashboard.timeseries import TimeSeriesView, decode_forecast
from cityahead.pipeline.dashboard.view import EntityView
from cityahead.pipeline.explanations.messages import Explainer
from cityahead.pipeline.http.errors import RequestError

MAX_PENDING_REQUESTS = 4
MAX_FACTOR_COUNT = 5


def _rank_factors(factors: list[dict[str, Any]], channel: str) -> list[dict[str, Any]]:
    """Return the strongest of `factors` for `channel`, with that channel's `effect`."""
    ranked: list[dict[str, Any]] = [
        factor if factor.get("channel") == channel else factor | {"channel": channel, "effect": effect}
        for factor in factors
        if (effect := (factor.get("effects") or {factor.get("channel"): 0}).get(channel)) is not None
    ]
    return sorted(ranked, key=lambda factor: -abs(factor["effect"]))[:MAX_FACTOR_COUNT]


def _compute_levels(view: TimeSeriesView, prediction: bytes, time_ms: int) -> dict[str, dict[str, Any]]:
    forecast = decode_forecast(prediction)
    state, levels = view.get_entity(forecast.entity), {"forecast": dict[str, Any](), "usual": {}}
    for channel, values in forecast.forecast.items():
        usual = [
            state.get_usual(channel, time_ms + (index + 1) * state.step_ms) for index in range(len(values))
        ]
        known = [value for value in usual if value is not None]
        levels["forecast"][channel] = fmean(values) if values else None
        levels["usual"][channel] = fmean(known) if known and len(known) == len(usual) else None
    return levels


class ExplanationService:
    """Passes one request at a time to `explainer`, and keeps its answers with the published explanations."""

    def __init__(self) -> None:
        self.explainer: Explainer | None = None
        self._lock, self._pending_count = asyncio.Lock(), 0

    async def explain_entity(
        self, view: EntityView, entity: str, scene: str | None, at: datetime | None, channel: str | None
    ) -> dict[str, Any]:
        """Return the fields of an `ExplanationResponse`."""
        key, time_ms, prediction = view.find_prediction(entity, scene, at)
        if channel is not None and channel not in (
            channels := msgspec.json.decode(prediction).get("forecast", ())
        ):
            raise RequestError(
                404, f"there is no channel {channel!r}: choose from {list(channels)}", "channel"
            )
        row = view.explanations.find_message(key, entity, time_ms)
        if row and row[0] == time_ms:
            message = row[1]
        else:
            view.add_explanation(message := await self._request_explanation(prediction))
        explanation: dict[str, Any] = msgspec.json.decode(message)
        if channel is not None:
            explanation["factors"] = _rank_factors(explanation["factors"], channel)
        return explanation | (
            _compute_levels(view, prediction, time_ms) if isinstance(view, TimeSeriesView) else {}
        )

    async def _request_explanation(self, prediction: bytes) -> bytes:
        if self.explainer is None:
            raise RequestError(404, "this prediction was not explained", "at")
        if self._pending_count >= MAX_PENDING_REQUESTS:
            message = f"{MAX_PENDING_REQUESTS} explanations of this job are already being computed"
            raise RequestError(429, message, headers={"Retry-After": "1"})
        self._pending_count += 1
        try:
            async with self._lock:
                return await self.explainer.explain_prediction(prediction)
        finally:
            self._pending_count -= 1
