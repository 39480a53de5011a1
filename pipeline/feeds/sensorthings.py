"""Follows the Observations of an OGC SensorThings service."""

import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import structlog
from yarl import URL

from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.state.store import KeyValueStore, StateManager
from cityahead.pipeline.feeds.client import FeedClient, FeedError, redact_url
from cityahead.pipeline.feeds.interfaces import Readings
from cityahead.pipeline.importers.sensorthings import NEXT_LINK, Label, Observation, flatten_observations

log = structlog.get_logger(__name__)
EXPAND = "Datastream($expand=Thing,ObservedProperty)"
_FIELD_NAMES = ("sensor", "time", "issued", "source")


class _Page(msgspec.Struct):
    value: list[dict[str, Any]]
    next_link: str | None = msgspec.field(default=None, name=NEXT_LINK)


def _get_stable_name(names: KeyValueStore, label: Label) -> str:
    """The first Thing or unit that has a name keeps it, so that no series is renamed while it runs."""
    if (name := str(label.name)) not in names.values:
        names.put(name, label.qualifier.encode())
    return name if names.values[name] == label.qualifier.encode() else f"{name} ({label.qualifier})"


def _build_reading(observation: Observation, state: StateManager) -> dict[str, Any] | None:
    """Return None unless `observation` has a Thing, a property, a time and a number."""
    thing, observed_property, time_text, result = observation
    try:
        value = msgspec.convert(result, float, strict=False)
        time_ms = parse_epoch_ms(time_text)
    except (msgspec.ValidationError, TypeError, ValueError):
        return None
    if thing.name is None or observed_property.name in (None, *_FIELD_NAMES):
        return None
    sensor = _get_stable_name(state.open_store("things"), thing)
    return {
        "sensor": sensor,
        "time": time_ms,
        _get_stable_name(state.open_store("units"), observed_property): value,
    }


class SensorThingsFeed:
    """Each poll asks again for `lookback_ms` before the newest time, since Observations may arrive late."""

    def __init__(self, url: URL, start_ms: int, lookback_ms: int) -> None:
        """`url` is the service's root or its Observations. The first poll begins at `start_ms`."""
        self.url, self.ttl_s = url, 0.0
        self._start_ms, self._lookback_ms = start_ms, lookback_ms

    def _build_first_url(self, start_ms: int) -> URL:
        path, query = self.url.path.rstrip("/"), self.url.query
        condition = f"phenomenonTime ge {format_rfc3339([start_ms])[0]}"
        parameters = {
            "$expand": EXPAND,
            "$orderby": "phenomenonTime asc",
            "$filter": f"({query['$filter']}) and {condition}" if "$filter" in query else condition,
        }
        url = self.url.with_path(path if path.endswith("/Observations") else f"{path}/Observations")
        return url.with_query(query).update_query(parameters)

    async def _fetch_pages(self, client: FeedClient, start_ms: int) -> AsyncIterator[list[Observation]]:
        url, visited = self._build_first_url(start_ms), set[URL]()
        while url not in visited:
            visited.add(url)
            page: _Page = await client.fetch_json(url, _Page)
            yield list(flatten_observations(page.value))
            if not page.next_link:
                return
            url = url.join(URL(page.next_link))
        raise FeedError(f"{redact_url(self.url)}: {NEXT_LINK} leads back to an earlier page")

    async def read_pages(self, client: FeedClient, state: StateManager) -> AsyncIterator[Readings]:
        cursor, written = state.open_store("cursor"), state.open_store("written")
        # `written` holds every reading from this time on. Earlier ones could be duplicates.
        min_time_ms = int(cursor.values.get("time", b"0"))
        async for observations in self._fetch_pages(client, min_time_ms or self._start_ms):
            valid = [
                reading for observation in observations if (reading := _build_reading(observation, state))
            ]
            if skipped_count := len(observations) - len(valid):
                log.warning("observations lack a Thing, property, time or number", count=skipped_count)
            new = {msgspec.json.encode(r).decode(): r for r in valid if r["time"] >= min_time_ms}
            new = {key: reading for key, reading in new.items() if key not in written.values}
            for key, reading in new.items():
                written.put(key, str(reading["time"]).encode())
            yield list(new.values())
        if written.values:
            self._advance_cursor(cursor, written, min_time_ms)
            yield []

    def _advance_cursor(self, cursor: KeyValueStore, written: KeyValueStore, min_time_ms: int) -> None:
        """A time in the future, from a wrong clock, does not move the cursor."""
        now_ms, times = time.time() * SECOND_MS, {key: int(value) for key, value in written.values.items()}
        newest_ms = max((time_ms for time_ms in times.values() if time_ms <= now_ms), default=0)
        if newest_ms - self._lookback_ms > min_time_ms:
            cursor.put("time", str(newest_ms - self._lookback_ms).encode())
            for key in (key for key, time_ms in times.items() if time_ms < newest_ms - self._lookback_ms):
                written.pop(key)
