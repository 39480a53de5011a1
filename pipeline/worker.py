"""The worker process: its topologies, its probes, and a graceful shutdown on SIGTERM."""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import replace

from cityahead.operators.interfaces import Job, Options
from cityahead.operators.registry import DERIVED_NAMES, JOB_NAMES, find_job
from cityahead.pipeline.app import start_app
from cityahead.pipeline.arrivals import build_arrivals_topology
from cityahead.pipeline.counts import build_counts_topology
from cityahead.pipeline.http.application import serve_probes
from cityahead.pipeline.inference.model import InferenceBackend
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.inference.versions import ModelVersionWatcher
from cityahead.pipeline.job_topology import build_job_topology
from cityahead.pipeline.kafka.assignment import run_topology
from cityahead.pipeline.kafka.topology import Topology
from cityahead.pipeline.pretrained_watcher import PretrainedWatcher
from cityahead.pipeline.settings import Settings


def select_jobs(names: Sequence[str], settings: Settings) -> list[Job]:
    """Return the jobs of `names`, or else those that have a model in `repo`, or else all."""
    if not names and settings.repo:
        names = list(filter(Repository(settings.repo).has_model, JOB_NAMES))
    return [find_job(name) for name in dict.fromkeys(names or JOB_NAMES) if name not in DERIVED_NAMES]


def open_backend(settings: Settings) -> InferenceBackend:
    if settings.triton is None:
        return OnnxRuntimeBackend(settings.threads, settings.device)
    from cityahead.pipeline.inference.triton import Triton

    return Triton(settings.triton, settings)


async def run_topologies(topologies: Sequence[Topology], settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, or until one of them fails."""
    stopping = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
    async with start_app() as app, serve_probes(settings):
        try:
            async with asyncio.TaskGroup() as group:
                background = [
                    group.create_task(t.run_in_background()) for t in topologies if t.run_in_background
                ]
                await asyncio.wait(
                    [group.create_task(run_topology(app, t, settings, stopping)) for t in topologies]
                )
                for task in background:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _start_topology(
    name: str, backend: InferenceBackend, settings: Settings, options: Options
) -> Topology:
    if name == "counts":
        return build_counts_topology(settings)
    job = find_job("destination" if name == "arrivals" else name)
    watcher = (
        ModelVersionWatcher(job, Repository(settings.repo), backend, settings)
        if settings.repo
        else PretrainedWatcher(job, backend, settings)
    )
    await watcher.start()
    if name == "arrivals":
        return build_arrivals_topology(watcher, settings, options)
    prepare_task = watcher.prepare_task if isinstance(watcher, PretrainedWatcher) else None
    return replace(build_job_topology(job, watcher, settings, options), prepare_task=prepare_task)


async def run_jobs(
    jobs: Sequence[Job], settings: Settings, options: Options, derived_names: Sequence[str] = ()
) -> None:
    """Serve the versions in the `repo` of `settings`, or without one the pretrained models."""
    backend, names = open_backend(settings), [*derived_names, *(job.name for job in jobs)]
    try:
        await run_topologies(
            [await _start_topology(name, backend, settings, options) for name in names], settings
        )
    finally:
        await backend.close()
