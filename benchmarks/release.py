"""This checkout and release 0.1.0 side by side, on the same model files: `python -m benchmarks.release`."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.rig import (
    REPOSITORIES_DIRECTORY,
    TRAINING_ARGUMENTS,
    create_environment,
    get_trained_repository,
    measure_backlog,
    recording,
)
from cityahead.operators.registry import find_job
from cityahead.pipeline.recordings.read import read_events
from tests.driver import CITYAHEAD
from tests.release import build_release_command
from tests.services.kafka import KafkaCluster
from tests.services.process import find_free_port
from tests.services.triton import Triton

ADDED_LATENCY_S = 0.02
BATCH_RECORDS = 256
SWIPE_COUNT = 150_000


def measure_command(command):
    """Return the CPU seconds and the peak resident megabytes of one run."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def train_with_release(name):
    """Return the job and a repository that both programs can read."""
    return get_trained_repository(name, build_release_command(), REPOSITORIES_DIRECTORY / "release")


def compare_replays(name, directory, round_count):
    """Replay a whole recording with each, in turn, and print how their predictions differ."""
    job, repo = train_with_release(name)
    arguments = ["replay", job, recording(name), "--repo", repo, "--explain", "none"]
    arguments += ["--lanes", recording("ngsim-lanes")] if name == "ngsim" else []
    programs = {"release": build_release_command(), "current": [CITYAHEAD]}
    rounds = [
        [
            measure_command([*program, *arguments, "--out", directory / side])
            for side, program in programs.items()
        ]
        for _ in range(round_count)
    ]
    subprocess.run([CITYAHEAD, "diff", directory / "release", directory / "current"], check=False)
    return {
        "speedup": statistics.median(release[0] / current[0] for release, current in rounds),
        "cpu_seconds": [statistics.median(run[0] for run in side) for side in zip(*rounds, strict=True)],
        "peak_mb": [max(run[1] for run in side) for side in zip(*rounds, strict=True)],
    }


async def run_delay_proxy(port, target_port):
    """Forward TCP on loopback, and deliver each response `ADDED_LATENCY_S` late."""

    async def forward(reader, writer, delay_s):
        queue = asyncio.Queue()

        async def write_chunks():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
            writer.close()

        writing = asyncio.create_task(write_chunks())
        try:
            while chunk := await reader.read(1 << 20):
                queue.put_nowait((time.monotonic() + delay_s, chunk))
        finally:
            queue.put_nowait((0, b""))
        await writing

    async def connect(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target_port)
        directions = (
            forward(client_reader, server_writer, 0),
            forward(server_reader, client_writer, ADDED_LATENCY_S),
        )
        await asyncio.gather(*directions, return_exceptions=True)

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


def compare_throughput_under_latency(directory, round_count):
    """Swipes per second by the wall clock, for one task on a backlog."""
    job, repo = train_with_release("mibici")
    events = read_events([recording("mibici")], find_job(job), find_job(job).schema).take(slice(SWIPE_COUNT))
    current_code = (
        f"from cityahead.pipeline.kafka import reader; reader.MAX_BATCH_RECORDS = {BATCH_RECORDS}; "
        "from cityahead.cli.main import main; main()"
    )
    programs = [
        build_release_command(f"from pipeline.kafka import feed; feed.BATCH_RECORDS = {BATCH_RECORDS}"),
        [sys.executable, "-c", current_code],
    ]
    with KafkaCluster(directory / "kafka") as kafka, Triton(directory / "triton", repo) as triton:
        port = find_free_port()
        threading.Thread(target=asyncio.run, args=[run_delay_proxy(port, triton.port)], daemon=True).start()

        def measure_rate(program):
            with create_environment(kafka.address, directory, partitions=1) as city:
                city.publish(job, events)
                flags = ["--repo", repo, "--triton", f"127.0.0.1:{port}", "--explain", "none"]
                worker = city.start("run", job, *flags, program=program)
                return len(events) / measure_backlog(city, job, [worker], "unit restored")[1]

        rounds = [[measure_rate(program) for program in programs] for _ in range(round_count)]
    return {
        "speedup": statistics.median(current / release for release, current in rounds),
        "swipes_per_second": [statistics.median(side) for side in zip(*rounds, strict=True)],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*TRAINING_ARGUMENTS, "latency"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "latency":
                result = compare_throughput_under_latency(Path(scratch), arguments.rounds)
            else:
                result = compare_replays(part, Path(scratch), arguments.rounds)
        print(json.dumps({part: result}), flush=True)
