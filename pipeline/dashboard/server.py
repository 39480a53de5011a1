"""Serves the HTTP API and the page that uses it."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from aiohttp import web

from cityahead.pipeline.dashboard.api import Api
from cityahead.pipeline.dashboard.state import DashboardState
from cityahead.pipeline.http.access import AccessPolicy
from cityahead.pipeline.http.application import create_application, serve_http

STATIC_DIRECTORY = Path(__file__).with_name("static")


async def _get_index_page(_: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC_DIRECTORY / "index.html")


def create_dashboard_application(state: DashboardState, access: AccessPolicy) -> web.Application:
    """The page's own files hold no data, so they need no token."""
    routes = [
        web.get("/", _get_index_page),
        web.static("/static", STATIC_DIRECTORY),
        *Api(state).create_routes(access),
    ]
    return create_application(find_stuck=list, find_starting=state.find_starting_jobs, routes=routes)


async def serve_dashboard(
    state: DashboardState,
    host: str,
    port: int,
    token: str,
    run_source: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    """Serve `state` on `host`:`port` until SIGINT or SIGTERM, while `run_source` fills it."""
    app = create_dashboard_application(state, AccessPolicy(host, token))
    async with serve_http(app, host, port, "choose another --host or --port") as runner:
        address, port = runner.addresses[0][:2]
        url_host = f"[{address}]" if ":" in address else address
        print(f"The dashboard is at http://{url_host}:{port}/ until Ctrl-C.", flush=True)
        await _run_until_signal(run_source)


async def _run_until_signal(run_source: Callable[[], Coroutine[Any, Any, None]]) -> None:
    async def run_and_wait() -> None:
        await run_source()
        await asyncio.Future()

    task = asyncio.create_task(run_and_wait())
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelling():
        task.result()
