from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from cityahead.cli.options import Brokers, Lanes, Prefix, run_async
from cityahead.errors import CityaheadError
from cityahead.operators.registry import JOB_NAMES, find_job

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8050
Host = Annotated[str, Option(help="The address to listen on. Any but loopback requires CITYAHEAD_API_TOKEN.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free port.")]


def dashboard(
    replay: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="The --out directory of a replay or the demo.")
    ] = None,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    lanes: Lanes = None,
    sites: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The coordinates of the stations or sensors.")
    ] = None,
    retention_mb: Annotated[
        int, Option(min=1, help="The disk space for each job's predictions. A replay is retained whole.")
    ] = 512,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Serve the HTTP API and the dashboard, from the output topics or from a replay."""
    from cityahead.pipeline.dashboard.lanes import Lanes as LaneIndex
    from cityahead.pipeline.dashboard.server import serve_dashboard
    from cityahead.pipeline.dashboard.sites import build_sites
    from cityahead.pipeline.dashboard.state import DashboardState, JobState
    from cityahead.pipeline.dashboard.topics import TopicReader
    from cityahead.pipeline.recordings.read import LANES, SITES, read_columns
    from cityahead.pipeline.settings import load_settings

    if replay and (brokers or prefix):
        raise CityaheadError("--replay reads a directory, so it takes neither --brokers nor --prefix")
    settings = load_settings(brokers=brokers, prefix=prefix)
    if replay:
        from cityahead.pipeline.dashboard.replays import (
            SITES_FILE,
            create_replay_state,
            find_lanes,
            find_replays,
            read_replays,
        )

        replays = find_replays(replay)
        state, lanes = create_replay_state(replay, replays), lanes or find_lanes(replay, replays)
        sites = sites or next(replay.glob(SITES_FILE), None)
        run_source = partial(read_replays, state, replays)
    else:
        jobs = {name: JobState(find_job(name), retention_mb * 1024 * 1024) for name in JOB_NAMES}
        state = DashboardState("topics", settings.prefix, jobs)
        run_source = partial(TopicReader(state, settings).run)
    if lanes:
        state.lanes = LaneIndex(read_columns(lanes, LANES))
    if sites:
        state.sites = build_sites(read_columns(sites, SITES))
    run_async(serve_dashboard(state, host, port, settings.api_token.get_secret_value(), run_source))
