"""Loads replay directories into the dashboard state."""

import asyncio
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.dashboard.api import Api
from cityahead.pipeline.dashboard.state import OUTPUTS, DashboardState, JobState
from cityahead.pipeline.explanations.replay import ReplayExplainer
from cityahead.pipeline.recordings.outputs import find_output_file, read_messages
from cityahead.pipeline.replay_source import SOURCE_FILE, read_source

SIMULATED_FILE = "simulated.txt"
LANES_FILE = "lanes.parquet"
SITES_FILE = "sites.parquet"
"""The demo writes these files into the parent directory of its replays."""
CHUNK_MESSAGE_COUNT = 256


class _Summary(msgspec.Struct):
    job: str
    messages: dict[str, int]


class Replay(NamedTuple):
    directory: Path
    message_count: int


def find_replays(directory: Path) -> dict[str, Replay]:
    """Return the replays by job: `directory` itself, or else its subdirectories that have a summary."""
    paths = list(directory.glob("summary.json")) or sorted(directory.glob("*/summary.json"))
    if not paths:
        raise CityaheadError(
            f"{directory} has no summary.json: pass the --out directory of a finished replay or demo"
        )
    replays: dict[str, list[Replay]] = {job: [] for job in JOB_NAMES}
    for path in paths:
        try:
            summary = msgspec.json.decode(path.read_bytes(), type=_Summary)
            replays[summary.job].append(Replay(path.parent, sum(summary.messages.values())))
        except (ValueError, KeyError) as error:
            raise CityaheadError(f"{path} is not a replay's summary: {error}") from None
        if not find_output_file(path.parent, "predictions"):
            raise CityaheadError(f"{path.parent} has no predictions.jsonl or predictions.parquet")
    return {job: _select_replay(job, candidates) for job, candidates in replays.items() if candidates}


def _select_replay(job: str, candidates: list[Replay]) -> Replay:
    """Of several replays of `job`, return the one in the directory of that name."""
    replay, *others = [replay for replay in candidates if replay.directory.name == job] or candidates
    if others:
        raise CityaheadError(
            f"{replay.directory} and {others[0].directory} are both replays of {job}: pass one of them"
        )
    return replay


def create_replay_state(directory: Path, replays: dict[str, Replay]) -> DashboardState:
    """Return an empty state for `replays`, which were found in `directory`."""
    jobs = {name: JobState(find_job(name), max_bytes=None) for name in replays}
    for name, job_state in jobs.items():
        job_state.explanations.explainer = ReplayExplainer(job_state.job, replays[name].directory)
    return DashboardState(
        "replay", directory.resolve().name, jobs, simulated=(directory / SIMULATED_FILE).exists()
    )


def find_lanes(directory: Path, replays: dict[str, Replay]) -> Path | None:
    """Return the lanes file in `directory`, or else the one that the motion replay ran with, if it exists."""
    paths = [directory / LANES_FILE]
    if "motion" in replays and (replays["motion"].directory / SOURCE_FILE).exists():
        paths += [Path(lanes)] if (lanes := read_source(replays["motion"].directory).lanes) else []
    return next((path for path in paths if path.exists()), None)


async def explain_in_replay(
    directory: Path, job: str, entity: str, scene: str | None, at: datetime | None, channel: str | None
) -> dict[str, Any]:
    """Return what the HTTP API on the replay in `directory` would answer."""
    if not (replays := {name: replay for name, replay in find_replays(directory).items() if name == job}):
        raise CityaheadError(f"{directory} has no replay of {job}")
    await read_replays(state := create_replay_state(directory, replays), replays)
    return await Api(state).explain_forecast(job=job, entity=entity, at=at, channel=channel, scene=scene)


async def read_replays(state: DashboardState, replays: dict[str, Replay]) -> None:
    """Add all messages of `replays` to `state`, yielding to the event loop after each chunk."""
    read_count, total_count = 0, sum(replay.message_count for replay in replays.values())
    for job, replay in replays.items():
        for output in OUTPUTS:
            messages = read_messages(path := find_output_file(replay.directory, output))
            try:
                while chunk := list(islice(messages, CHUNK_MESSAGE_COUNT)):
                    state.jobs[job].add_messages(output, chunk)
                    read_count += len(chunk)
                    state.notice = f"Reading the replay: {read_count / max(read_count, total_count):.0%}"
                    await asyncio.sleep(0)
            except pa.ArrowException as error:
                raise CityaheadError(f"cannot read {path}: {error}") from None
        state.jobs[job].phase = "ready"
    state.notice = ""
