"""A PostgreSQL server on loopback, installed on first use."""

import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.services.install import get_cached_directory, install_conda_packages
from tests.services.kafka import find_fixed_port
from tests.services.process import Process
from tests.services.tools import run


def _is_accepting(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


@contextmanager
def start_postgres():
    """Yield the URL of an empty database."""
    prefix = get_cached_directory("postgresql-17", lambda path: install_conda_packages(path, "postgresql=17"))
    with tempfile.TemporaryDirectory() as name:
        directory, launcher, port = Path(name), [], find_fixed_port()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            launcher = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
        data = f"-D{directory / 'data'}"
        run(
            *launcher,
            prefix / "bin/initdb",
            data,
            "--username=city",
            "--auth=trust",
            "-EUTF8",
            "--no-locale",
            "--no-sync",
        )
        command = [*launcher, prefix / "bin/postgres", data, "-h127.0.0.1", f"-p{port}", "-k", ""]
        process, url = Process(command, directory / "log"), f"postgresql://city@127.0.0.1:{port}/postgres"
        try:
            process.wait_until(lambda: _is_accepting(url), "PostgreSQL to start")
            yield url
        finally:
            process.child.send_signal(signal.SIGQUIT)  # It ends its backends, which have their own sessions.
            process.child.wait(60)
