"""The CPU time of a worker over that of each sink that copies its output. Above 1, the sink keeps up.

PostgreSQL's own CPU time counts towards its sink. Start-up does not count.
"""

import os
import resource
import sys
import tempfile
import time
import uuid
from importlib import import_module
from pathlib import Path

import psutil

from cityahead.operators.registry import find_job
from tests.driver import cli, simulation
from tests.live import KafkaTestEnvironment
from tests.services.postgres import start_postgres


def measure_sink(city, job, *flags):
    """Runs in this process. The server's backend has exited by the end, so its time is its parent's."""

    def get_cpu_seconds():
        servers = [child for child in psutil.Process().children() if child.name() == "postgres"]
        return sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) + sum(
            sum(s.cpu_times()[:4]) for s in servers
        )

    start_s = get_cpu_seconds()
    cli("sink", job, "--stop-at-end", *flags, *["--cards"] * find_job(job).supports_tombstones, *city.flags)
    time.sleep(1)
    return get_cpu_seconds() - start_s


def measure_job(brokers, directory, url, job):
    with KafkaTestEnvironment(brokers, f"b{uuid.uuid4().hex[:8]}", directory) as city:
        worker = city.start_worker(job)
        process = psutil.Process(worker.child.pid)
        start_s = sum(process.cpu_times()[:2])
        city.publish(job, simulation(job).events)
        worker.wait_until(lambda: city.get_lag(job) == 0, "the worker", seconds=600, pause=1)
        worker_s = sum(process.cpu_times()[:2]) - start_s
        worker.terminate()
        sinks = {
            "postgres": ["--to", url],
            "parquet": ["--to", directory / job],
            "inputs": ["--to", directory / job, "--inputs"],
        }
        return {
            f"{job} worker / {name} sink": worker_s / measure_sink(city, job, *flags)
            for name, flags in sinks.items()
        }


def ratios(brokers, directory, _triton=None, jobs=("flow", "sensor", "destination", "motion")):
    import_module("cityahead.pipeline.sinks.process")
    import_module("cityahead.pipeline.sinks.postgres")
    with start_postgres() as url, tempfile.TemporaryDirectory(dir=directory) as name:
        return {
            key: value for job in jobs for key, value in measure_job(brokers, Path(name), url, job).items()
        }


if __name__ == "__main__":
    print(ratios(os.environ["TEST_BROKERS"], None, jobs=sys.argv[1:]))
