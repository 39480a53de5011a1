"""Builds and serves the application: probes, metrics and JSON errors, plus the routes of the command."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cityahead.errors import CityaheadError
from cityahead.pipeline.health import find_starting_names, find_stuck_names
from cityahead.pipeline.http.errors import convert_errors
from cityahead.pipeline.settings import Settings

RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
Probe = Callable[[], list[str]]
"""Returns the names of the failing components."""


def _create_probe_route(path: str, problem: str, find_failing: Probe) -> web.RouteDef:
    async def handle_probe(_: web.Request) -> web.Response:
        if names := find_failing():
            return web.Response(status=503, text=f"{problem}: {', '.join(sorted(names))}\n")
        return web.Response(text="ok\n")

    return web.get(path, handle_probe)


async def _get_metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(RESPONSE_HEADERS)


def create_application(
    find_stuck: Probe, find_starting: Probe, routes: Iterable[web.AbstractRouteDef] = ()
) -> web.Application:
    """Return an application with `routes`, `/healthz` (`find_stuck`), `/readyz` and `/metrics`."""
    app = web.Application(middlewares=[convert_errors])
    app.on_response_prepare.append(_add_headers)
    app.add_routes(
        [
            _create_probe_route("/healthz", "stuck", find_stuck),
            _create_probe_route("/readyz", "starting", find_starting),
            web.get("/metrics", _get_metrics),
            *routes,
        ]
    )
    return app


@asynccontextmanager
async def serve_http(app: web.Application, host: str, port: int, fix: str) -> AsyncIterator[web.AppRunner]:
    """Serve `app` for the duration of the block. `fix` ends the error message if the address is unusable."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise CityaheadError(f"cannot listen on {host}:{port} ({error.strerror}): {fix}") from None
        yield runner
    finally:
        await runner.cleanup()


def serve_probes(settings: Settings) -> AbstractAsyncContextManager[object]:
    """Serve the heartbeats' probes and the metrics for the duration of the block, if `http_port` is set."""
    if settings.http_port is None:
        return nullcontext()
    app = create_application(lambda: find_stuck_names(settings.stuck_after_ms), find_starting_names)
    return serve_http(app, settings.http_host, settings.http_port, "set another http_host or http_port")
