"""Whether the worker is stuck or still restoring."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Heartbeat:
    """The liveness of an asyncio task and its children. Batches, empty polls and retries update it."""

    name: str
    is_ready: bool = False
    last_time: float = field(default_factory=time.monotonic)


_heartbeats: set[Heartbeat] = set()
_current: ContextVar[Heartbeat | None] = ContextVar("heartbeat", default=None)


@contextmanager
def register_heartbeat(name: str) -> Iterator[Heartbeat]:
    heartbeat = Heartbeat(name)
    _heartbeats.add(heartbeat)
    _current.set(heartbeat)
    try:
        yield heartbeat
    finally:
        _heartbeats.discard(heartbeat)


def record_heartbeat() -> None:
    if heartbeat := _current.get():
        heartbeat.last_time = time.monotonic()


def find_stuck_names(stuck_after_ms: int) -> list[str]:
    min_time = time.monotonic() - stuck_after_ms / 1000
    return [heartbeat.name for heartbeat in _heartbeats if heartbeat.last_time < min_time]


def find_starting_names() -> list[str]:
    if not _heartbeats:
        return ["worker"]
    return [heartbeat.name for heartbeat in _heartbeats if not heartbeat.is_ready]
