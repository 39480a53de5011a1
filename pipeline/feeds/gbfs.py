"""Reads the station status of a bike-share system from its GBFS feed, versions 1 to 3."""

import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Any

import msgspec
from yarl import URL

from cityahead.operators.events import DAY_MS, SECOND_MS
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.feeds.client import FeedClient, FeedError, redact_url
from cityahead.pipeline.feeds.interfaces import Readings

MAX_TTL_S = 3600


class _Response(msgspec.Struct):
    last_updated: float | Annotated[datetime, msgspec.Meta(tz=True)]
    data: dict[str, Any]
    ttl: float = 0


def _find_status_url(discovery: dict[str, Any]) -> str | None:
    """Before version 3, the feeds are listed for each language."""
    for section in (discovery, *discovery.values()):
        feeds = section.get("feeds") if isinstance(section, dict) else None
        for feed in feeds if isinstance(feeds, list) else ():
            if isinstance(feed, dict) and feed.get("name") == "station_status":
                return str(feed.get("url"))
    return None


def _build_reading(station: Any, time_ms: int) -> dict[str, Any] | None:
    """Return None for a station that is not on the street, or has no count."""
    if (
        not isinstance(station, dict)
        or station.get("station_id") is None
        or not station.get("is_installed", True)
    ):
        return None
    counts = {
        "bikes": station.get("num_vehicles_available", station.get("num_bikes_available")),
        "docks": station.get("num_docks_available"),
    }
    counts = {channel: count for channel, count in counts.items() if count is not None}
    return {"sensor": str(station["station_id"]), "time": time_ms, **counts} if counts else None


class GbfsFeed:
    """Each update is a reading of every station, since one that did not report has not changed."""

    def __init__(self, url: URL) -> None:
        """`url` is that of gbfs.json or of station_status.json."""
        self.url, self.ttl_s = url, 0.0
        self._status_url: URL | None = None

    async def _fetch_status(self, client: FeedClient) -> _Response:
        url, self._status_url = self._status_url or self.url, None  # After an error, discovery starts again.
        response: _Response = await client.fetch_json(url, _Response)
        if link := _find_status_url(response.data):
            response = await client.fetch_json(url := url.join(URL(link)), _Response)
        if not isinstance(response.data.get("stations"), list):
            raise FeedError(f"{redact_url(url)} neither is nor lists a GBFS station_status feed")
        self._status_url = url
        return response

    async def read_pages(self, client: FeedClient, state: StateManager) -> AsyncIterator[Readings]:
        status, cursor = await self._fetch_status(client), state.open_store("cursor")
        self.ttl_s, updated = min(status.ttl, MAX_TTL_S), status.last_updated
        time_ms = round((updated.timestamp() if isinstance(updated, datetime) else updated) * SECOND_MS)
        if not time_ms < time.time() * SECOND_MS + DAY_MS:  # As the cursor, it would hide all later updates.
            raise FeedError(f"{redact_url(self.url)}: last_updated={updated} is over a day in the future")
        if time_ms <= int(cursor.values.get("time", b"-1")):
            return
        readings = [r for station in status.data["stations"] if (r := _build_reading(station, time_ms))]
        if status.data["stations"] and not readings:
            raise FeedError(f"{redact_url(self.url)} has no installed station with num_bikes_available")
        cursor.put("time", str(time_ms).encode())
        yield readings
