"""Forecast requests per CPU-second of the server with 10,000 stations, over aiohttp returning a constant."""

import asyncio
import random
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil

from tests.dashboard.messages import encode_forecast
from tests.dashboard.process import DashboardProcess, start_dashboard
from tests.services.process import Process

STATION_COUNT, STEP_COUNT, REQUEST_COUNT, CONNECTION_COUNT = 10_000, 4, 20_000, 16
CONSTANT_SERVER = """
import asyncio
import uvloop
from aiohttp import web

async def get_constant(request):
    return web.Response(body=b"{}", content_type="application/json")

async def serve():
    app = web.Application()
    app.router.add_get("/{path:.*}", get_constant)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/", flush=True)
    await asyncio.Future()

uvloop.run(serve())
"""


def measure_request_rate(server):
    async def send_requests(session):
        for _ in range(REQUEST_COUNT // CONNECTION_COUNT):
            path = f"/api/v1/flow/entities/s{random.randrange(STATION_COUNT)}/forecast"
            async with session.get(path) as response:
                await response.read()

    async def run():
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            await asyncio.gather(*(send_requests(session) for _ in range(CONNECTION_COUNT)))

    process = psutil.Process(server.process.child.pid)
    start_s = sum(process.cpu_times()[:2])
    asyncio.run(run())
    return REQUEST_COUNT / (sum(process.cpu_times()[:2]) - start_s)


def ratios():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "summary.json").write_text('{"job": "flow", "messages": {}}')
        (directory / "predictions.jsonl").write_bytes(
            b"\n".join(
                encode_forecast(f"s{index}", hour, forecast=[44.25] * 24)
                for hour in range(STEP_COUNT)
                for index in range(STATION_COUNT)
            )
        )
        baseline = Process([sys.executable, "-c", CONSTANT_SERVER], directory / "constant.log")
        try:
            constant_rate = measure_request_rate(DashboardProcess(baseline))
        finally:
            baseline.kill()
        with start_dashboard(directory, "dashboard", "--replay", directory) as server:
            server.wait_until_ready()
            return {"forecast requests / constant": measure_request_rate(server) / constant_rate}


if __name__ == "__main__":
    print(ratios())
