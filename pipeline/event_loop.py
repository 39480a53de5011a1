"""Starts coroutines from synchronous code, and cancels tasks."""

import asyncio
from collections.abc import Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import structlog
import uvloop

Result = TypeVar("Result")


def run_coroutine(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run it on a new event loop, which needs its own thread if the caller has a loop, as a notebook does."""
    if not structlog.is_configured():
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    if asyncio._get_running_loop() is None:
        return uvloop.run(coroutine)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(uvloop.run, coroutine).result()


async def cancel_tasks(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` and wait until they have ended. Their errors are discarded."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
