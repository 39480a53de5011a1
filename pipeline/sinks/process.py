"""The process of a sink: its store, its probes, and a last commit on SIGTERM."""

import asyncio
import signal
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Job
from cityahead.pipeline.http.application import serve_probes
from cityahead.pipeline.settings import Settings
from cityahead.pipeline.sinks.parquet import ParquetStore
from cityahead.pipeline.sinks.runner import SinkOptions, SinkRunner
from cityahead.pipeline.sinks.store import Store


def _open_store(destination: str, settings: Settings, job: Job, options: SinkOptions) -> Store:
    if not destination.startswith(("postgresql://", "postgres://")):
        if "://" in destination or not destination:
            raise CityaheadError("--to takes a postgresql:// URL or a local directory")
        return ParquetStore(Path(destination), job.name, options.is_archive)
    if options.is_archive:
        raise CityaheadError("--inputs writes a recording, so --to must be a directory")
    if not find_spec("psycopg"):
        raise CityaheadError("this needs the postgres extra: in a checkout, run pip install '.[postgres]'")
    from cityahead.pipeline.sinks.postgres import PostgresStore

    return PostgresStore(destination, settings.prefix, job.name)


async def run_sink(settings: Settings, job: Job, destination: str, options: SinkOptions) -> Counter[str]:
    """Copy the topics of `job` to `destination` until SIGTERM or SIGINT. Return the row counts by table."""
    if options.includes_cards and not job.supports_tombstones:
        raise CityaheadError(f"--cards is for destination, not for {job.name}")
    if options.is_archive and job.supports_tombstones and not options.includes_cards:
        raise CityaheadError(f"the inputs of {job.name} hold card ids: add --cards to archive them")
    with closing(_open_store(destination, settings, job, options)) as store:
        runner, stopping = SinkRunner(settings, job, store, options), asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
        async with serve_probes(settings):
            await runner.run(stopping)
    return runner.row_counts
