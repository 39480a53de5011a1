"""`Client`: the methods of `AsyncClient`, for code without an event loop."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Generator, Sequence
from datetime import datetime
from threading import Thread
from typing import Any, TypeVar

from cityahead.client.asynchronous import AsyncClient
from cityahead.client.encoding import Events
from cityahead.pipeline.event_loop import cancel_tasks, run_coroutine

Item = TypeVar("Item")


def _iterate_in_thread(items: AsyncGenerator[list[Item], None]) -> Generator[Item, None, None]:
    """The event loop has its own thread, so that group heartbeats continue while the caller works."""
    read_task: asyncio.Task[Any] | None = None

    async def read_next() -> list[Item] | None:
        nonlocal read_task
        read_task = asyncio.current_task()
        return await anext(items, None)

    async def close() -> None:
        await cancel_tasks([read_task] if read_task else [])  # It still runs after a KeyboardInterrupt.
        await items.aclose()

    loop = asyncio.new_event_loop()
    (thread := Thread(target=loop.run_forever, daemon=True)).start()
    try:
        while (batch := asyncio.run_coroutine_threadsafe(read_next(), loop).result()) is not None:
            yield from batch
    finally:
        if not sys.is_finalizing():  # By then a daemon thread no longer runs.
            asyncio.run_coroutine_threadsafe(close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Client:
    """Each method blocks, and is described by the one of `AsyncClient`."""

    def __init__(self, **settings: Any) -> None:
        self._client = AsyncClient(**settings)

    def subscribe(
        self,
        job: str,
        output: str = "predictions",
        *,
        entity: str | None = None,
        group: str | None = None,
        from_start: bool = False,
        stop_at_end: bool = False,
    ) -> Generator[Any, None, None]:
        return _iterate_in_thread(
            self._client.read_batches(job, output, entity, group, from_start, stop_at_end)
        )

    def publish(self, job: str, events: Events) -> int:
        return run_coroutine(self._client.publish(job, events))

    def get_forecast(
        self, job: str, entity: str, *, at: datetime | str | None = None, scene: str | None = None
    ) -> Any:
        return run_coroutine(self._client.get_forecast(job, entity, at=at, scene=scene))

    def explain(
        self,
        job: str,
        entity: str,
        *,
        at: datetime | str | None = None,
        channel: str | None = None,
        scene: str | None = None,
    ) -> Any:
        return run_coroutine(self._client.explain(job, entity, at=at, channel=channel, scene=scene))

    def erase(self, cards: Sequence[str], *, timeout_s: float = 60) -> None:
        run_coroutine(self._client.erase(cards, timeout_s=timeout_s))
