"""What the benchmarks share: the public data, a trained model, and CPU time of a process on a backlog."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests.driver import CITYAHEAD
from tests.live import KafkaTestEnvironment
from tests.services.install import get_cached_directory
from tests.services.process import Process

ROOT = Path(__file__).parent.parent
REPOSITORIES_DIRECTORY = Path(os.environ.get("BENCH_REPOS", "build/repos")).resolve()
TRAINING_ARGUMENTS = {
    "mibici": "destination --timezone America/Mexico_City --until 2016-02-12T02:03:10Z",
    "nyc-taxi": "flow --timezone America/New_York --until 2016-06-12T19:30:00Z",
    "beijing-air": "sensor --timezone Asia/Shanghai --until 2016-05-12T09:00:00Z --set targets=pm25",
    "ngsim": "motion",
}


def recording(name):
    if "TEST_DATA" not in os.environ:
        sys.exit("set TEST_DATA to the folder of public recordings: docs/benchmarks.md lists them")
    return Path(os.environ["TEST_DATA"]) / "recordings" / f"{name}.parquet"


def get_trained_repository(name, program=(CITYAHEAD,), directory=REPOSITORIES_DIRECTORY):
    """The job and a repository for a recording. Speed does not depend on how long it was trained."""
    job, *flags = TRAINING_ARGUMENTS[name].split()
    if not (directory / name / job).exists():
        arguments = ["train", job, recording(name), "--repo", directory / name, "--minutes", "1", *flags]
        subprocess.run([*program, *arguments], check=True)
    return job, directory / name


def install_quix_python():
    def build(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["quixstreams==3.28.1", "msgspec", "numpy", "orjson", "pyarrow", "tritonclient[grpc]"]
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)

    return get_cached_directory("quixstreams-3.28.1-arrow", build) / "bin/python"


def create_environment(brokers, folder, partitions=4):
    prefix = f"b{uuid.uuid4().hex[:8]}"
    (folder / prefix).mkdir()
    city = KafkaTestEnvironment(brokers, prefix, folder / prefix)
    city.settings.partitions = partitions
    return city


def start_module(city, python, module, *words):
    """A benchmark's own worker, which is given the brokers, the prefix and a folder first."""
    command = [python, "-m", module, city.settings.brokers, city.settings.prefix, city.folder, *words]
    city.processes.append(Process(command, city.folder / f"{module}.log", {"PYTHONPATH": str(ROOT)}))
    return city.processes[-1]


def get_cpu_seconds(*processes):
    roots = [psutil.Process(process.child.pid) for process in processes]
    return sum(sum(p.cpu_times()[:2]) for root in roots for p in (root, *root.children(recursive=True)))


def measure_backlog(city, job, workers, ready, group=None, servers=()):
    """CPU and wall seconds from the log line `ready`, which follows the imports, until there is no lag."""
    workers[0].wait_until(lambda: ready in workers[0].output(), "the worker to start", pause=0.005)
    cpu, wall = get_cpu_seconds(*workers, *servers), time.monotonic()
    workers[0].wait_until(lambda: not city.get_lag(job, group), "no lag", seconds=1800, pause=0.5)
    return get_cpu_seconds(*workers, *servers) - cpu, time.monotonic() - wall
