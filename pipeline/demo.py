"""Runs the simulated city through the Faust app: paced for the dashboard, or unpaced into a directory."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.events import DAY_MS, SECOND_MS
from cityahead.operators.interfaces import Job, Options, Simulation
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.app import App, start_app
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.codecs.json_encoder import encode_records
from cityahead.pipeline.dashboard.lanes import Lanes
from cityahead.pipeline.dashboard.replays import LANES_FILE, SIMULATED_FILE, SITES_FILE
from cityahead.pipeline.dashboard.sites import build_sites
from cityahead.pipeline.dashboard.state import OUTPUTS, DashboardState, JobState
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.interfaces import Outputs, SourceBatch
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.write import write_columns
from cityahead.pipeline.replay import FileSource, Summary, UnloggedSink, open_file_sink, run_replay
from cityahead.pipeline.replay_source import ReplaySource, write_source
from cityahead.pipeline.settings import Settings

NOTICE = "This city is simulated: its riders, stations, air and traffic are made up."
INTERVAL_S = 0.1
MAX_RETAINED_BYTES = 128 * 1024 * 1024


class PlaybackConfig(NamedTuple):
    speed: float = 1800
    """Event time per unit of wall-clock time."""
    backfill_ms: int = DAY_MS
    """Event time that is predicted without pacing, so that the dashboard starts with history and scores."""
    live_explanation_rate: float = 1
    headless_explanation_rate: float = 0.1


PLAYBACK_CONFIGS = defaultdict(PlaybackConfig, motion=PlaybackConfig(1, 0, 0.03, 0.01))


class PacedSource:
    """Emits the history of `simulation` immediately, and the rest at `speed` times real time.

    If processing falls more than 1 s behind, the schedule is delayed.
    """

    def __init__(self, simulation: Simulation, speed: float) -> None:
        self._events, interval_ms = simulation.events, INTERVAL_S * speed * SECOND_MS
        times = simulation.events.available_time
        self._end_rows = times.searchsorted(
            np.arange(simulation.live_from, times[-1] + interval_ms + 1, interval_ms)
        )
        self._interval = 0
        self._start_time: float | None = None
        self._batches = self._generate_batches()

    def _generate_batches(self) -> Iterator[InputBatch]:
        yield from split_into_batches(self._events.take(slice(self._end_rows[0])), "simulation")
        self._start_time = time.monotonic()
        for self._interval in range(1, len(self._end_rows)):  # noqa: B020
            rows = slice(*self._end_rows[self._interval - 1 : self._interval + 1])
            yield from split_into_batches(self._events.take(rows), "simulation")

    @property
    def live_event_count(self) -> int:
        """The events read since the history."""
        return int(self._end_rows[self._interval] - self._end_rows[0])

    @property
    def lag(self) -> int:
        """The events that are due and have not been read."""
        if self._start_time is None:
            return 0
        due_interval = min(
            int((time.monotonic() - self._start_time) / INTERVAL_S) + 1, len(self._end_rows) - 1
        )
        return max(0, int(self._end_rows[due_interval] - self._end_rows[self._interval]))

    async def read_batch(self, idle_timeout_ms: int | None) -> SourceBatch:
        if self._start_time is not None:
            next_interval = int(self._end_rows.searchsorted(self._end_rows[self._interval], "right"))
            delay_s = self._start_time + (next_interval - 1) * INTERVAL_S - time.monotonic()
            self._start_time += max(0, -delay_s - 1)
            await asyncio.sleep(max(0, delay_s))
        batch = next(self._batches, None)
        return SourceBatch(batch, "end" if batch is None else "data")


class DashboardSink(UnloggedSink):
    def __init__(self, job_state: JobState, source: PacedSource, earlier_event_count: int) -> None:
        self._job_state, self._source, self._earlier_event_count = job_state, source, earlier_event_count

    def buffer_outputs(self, batch: SourceBatch, outputs: Outputs) -> None:
        for name, messages in outputs:
            if name in OUTPUTS:
                self._job_state.add_messages(name, encode_records(messages))
        if event_count := self._source.live_event_count:
            self._job_state.record_progress(self._earlier_event_count + event_count, self._source.lag)


async def _load_model_and_simulation(job: Job, repository: Repository) -> tuple[Model, Simulation]:
    model = await Model.load(job, repository.list_versions(job.name)[-1], repository, OnnxRuntimeBackend())
    return model, await asyncio.to_thread(job.simulate, "demo")


def create_demo_state() -> DashboardState:
    """Return an empty dashboard state with every job."""
    jobs = {name: JobState(find_job(name), MAX_RETAINED_BYTES) for name in JOB_NAMES}
    return DashboardState("demo", "", jobs, simulated=True)


async def _replay_forever(
    app: App, state: DashboardState, job_state: JobState, repository: Repository
) -> None:
    job, config = job_state.job, PLAYBACK_CONFIGS[job_state.job.name]
    model, simulation = await _load_model_and_simulation(job, repository)
    if simulation.lanes:
        state.lanes = Lanes(simulation.lanes)
    if simulation.sites:
        state.sites += build_sites(simulation.sites)
    options = Options(simulation.live_from - config.backfill_ms, simulation.lanes)
    sampler, earlier_event_count = ExplanationSampler(config.live_explanation_rate), 0
    job_state.phase = "ready"
    while True:
        source = PacedSource(simulation, config.speed)
        sink = DashboardSink(job_state, source, earlier_event_count)
        job_state.explanations.explainer = samples = RetainedSamples(MAX_RETAINED_BYTES)
        await run_replay(
            app, model, source, sink, options, sampler, samples if config.live_explanation_rate < 1 else None
        )
        earlier_event_count += source.live_event_count
        job_state.clear()  # The next pass repeats the events, which must not be scored twice.


async def run_live_demo(state: DashboardState, repository: Repository) -> None:
    """Feed the dashboard with the models in `repository`. Each job restarts when its simulation ends."""
    async with start_app() as app:
        tasks = [
            asyncio.create_task(_replay_forever(app, state, job_state, repository))
            for name, job_state in state.jobs.items()
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def run_headless_demo(output_directory: Path, repository: Repository) -> AsyncIterator[Summary]:
    """Replay each job's simulation into `output_directory`, and yield its summary."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / SIMULATED_FILE).write_text(f"{NOTICE}\n")
    async with start_app() as app:
        for job in map(find_job, JOB_NAMES):
            model, simulation = await _load_model_and_simulation(job, repository)
            if simulation.lanes:
                write_columns(output_directory / LANES_FILE, simulation.lanes)
            if simulation.sites:
                write_columns(output_directory / SITES_FILE, simulation.sites)
            batches, options = (
                split_into_batches(simulation.events, "simulation"),
                Options(simulation.live_from, simulation.lanes),
            )
            sampler = ExplanationSampler(
                max(job.explanation_rate, PLAYBACK_CONFIGS[job.name].headless_explanation_rate)
            )
            with open_file_sink(output_directory / job.name, model) as sink:
                await run_replay(app, model, FileSource(batches), sink, options, sampler)
            lanes = str(output_directory / LANES_FILE) if simulation.lanes else None
            source = ReplaySource(recording=None, lanes=lanes, start_ms=simulation.live_from)
            write_source(
                output_directory / job.name, source, model, Settings.model_construct(repo=repository.name)
            )
            yield sink.summary
