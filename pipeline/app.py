"""The Faust app, which runs the agents of each task.

Faust's own consumer, tables and web server stay off: its tables apply some events twice after a crash.
"""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import faust
from faust.agents import Agent
from faust.app.base import BootStrategy

from cityahead.pipeline.agents import publish_results, read_source, run_inference, update_windows
from cityahead.pipeline.event_loop import cancel_tasks
from cityahead.pipeline.task import StreamTask


class _AgentsOnly(BootStrategy):
    enable_kafka = False
    enable_web = False
    enable_sensors = False


class App(faust.App):
    BootStrategy = _AgentsOnly

    async def on_first_start(self) -> None:
        """There are no tables, so there is no data directory to create."""

    async def run_task(self, task: StreamTask) -> None:
        """Return when the source has ended or stopped and its last batch is committed. Raise any error."""
        source_batches, window_batches = self.channel(maxsize=1), self.channel(maxsize=1)
        pending_batches = self.channel(maxsize=task.max_in_flight)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(cancel_tasks, task.in_flight)
            for function, channel, *arguments in (
                (publish_results, pending_batches, task),
                (run_inference, window_batches, task, pending_batches),
                (update_windows, source_batches, task, window_batches),
            ):
                agent = self._create_agent(function, channel, arguments)
                # Faust's service tree would keep the stopped agent, and with it the task's state.
                stack.callback(self.agents.beacon.discard, agent.beacon)
                await stack.enter_async_context(agent)
            stack.push_async_callback(cancel_tasks, [asyncio.create_task(read_source(task, source_batches))])
            await task.finished

    def _create_agent(self, function: Callable[..., Any], channel: Any, arguments: list[Any]) -> Agent:
        def consume_stream(stream: Any) -> Any:
            return function(stream, *arguments)

        return Agent(consume_stream, app=self, channel=channel, name=function.__name__)


@asynccontextmanager
async def start_app() -> AsyncIterator[App]:
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 50, 100)  # A batch creates many objects and no cycles.
    app = App("cityahead", store="memory://", web_enabled=False, loop=asyncio.get_running_loop())
    await app.start()
    app.flow_control.resume()
    try:
        yield app
    finally:
        await app.stop()
        gc.set_threshold(*thresholds)
