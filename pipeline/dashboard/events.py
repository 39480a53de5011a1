"""Sends new messages to subscribers as server-sent events."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from cityahead.pipeline.entity_filter import has_entity
from cityahead.pipeline.http.errors import RequestError

MAX_SUBSCRIBER_COUNT = 64
MAX_BUFFERED_BYTES = 8 * 1024 * 1024
KEEPALIVE_INTERVAL_S = 5


@dataclass(eq=False)
class _Subscriber:
    request: web.Request
    output: str
    entity: str | None
    events: list[bytes] = field(default_factory=list)
    buffered_bytes: int = 0
    has_events: asyncio.Event = field(default_factory=asyncio.Event)


class EventBroadcaster:
    """Never waits for a subscriber. One whose buffer is full is disconnected, so that none sees a gap."""

    def __init__(self) -> None:
        self._subscribers: set[_Subscriber] = set()

    def send_message(self, output: str, message: bytes) -> None:
        if not (subscribers := [item for item in self._subscribers if item.output == output]):
            return
        # In valid JSON a line break is only whitespace, but it would end the event's data.
        event = b"event: %s\ndata: %s\n\n" % (output.encode(), message.translate(None, b"\r\n"))
        for subscriber in subscribers:
            if has_entity(message, subscriber.entity):
                subscriber.events.append(event)
                subscriber.buffered_bytes += len(event)
                subscriber.has_events.set()
                if subscriber.buffered_bytes > MAX_BUFFERED_BYTES and subscriber.request.transport:
                    subscriber.request.transport.abort()
                    self._subscribers.remove(subscriber)

    async def stream_events(
        self, request: web.Request, output: str, entity: str | None
    ) -> web.StreamResponse:
        """Send the messages of `output`, optionally of one entity or scene, until the client disconnects."""
        if len(self._subscribers) >= MAX_SUBSCRIBER_COUNT:
            message = f"this job already has {MAX_SUBSCRIBER_COUNT} event streams"
            raise RequestError(429, message, headers={"Retry-After": str(2 * KEEPALIVE_INTERVAL_S)})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._subscribers.add(subscriber := _Subscriber(request, output, entity))
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while True:
                    events, subscriber.events, subscriber.buffered_bytes = subscriber.events, [], 0
                    subscriber.has_events.clear()
                    await response.write(b"".join(events) or b": keepalive\n\n")
                    with suppress(TimeoutError):
                        await asyncio.wait_for(subscriber.has_events.wait(), KEEPALIVE_INTERVAL_S)
        finally:
            self._subscribers.discard(subscriber)
        return response
