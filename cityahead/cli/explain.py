import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cityahead.cli.options import JobName, run_async
from cityahead.operators.registry import find_job


def explain(
    job_name: JobName,
    entity: Annotated[str, Argument(help="A station, sensor or agent.")],
    at: Annotated[str | None, Option(metavar="TIME", help="By default, its latest prediction.")] = None,
    channel: Annotated[str | None, Option(help="Rank the factors by their effect on this channel.")] = None,
    scene: Annotated[str | None, Option(help="The agent's scene, for motion.")] = None,
    replay: Annotated[
        Path | None,
        Option(
            exists=True, file_okay=False, help="A replay's directory, instead of the HTTP API at api_url."
        ),
    ] = None,
) -> None:
    """Explain one prediction: a table in a terminal, and JSON in a pipe."""
    import msgspec

    from cityahead.pipeline.options import parse_time

    job, time_ms = find_job(job_name), parse_time(at, "--at")
    time = None if time_ms is None else datetime.fromtimestamp(time_ms / 1000, UTC)
    if replay:
        from cityahead.pipeline.dashboard.replays import explain_in_replay

        explanation = run_async(explain_in_replay(replay, job.name, entity, scene, time, channel))
    else:
        from cityahead.client import Client

        explanation = msgspec.to_builtins(
            Client().explain(job.name, entity, at=time, channel=channel, scene=scene)
        )
    if sys.stdout.isatty():
        _print_explanation(explanation)
    else:
        print(msgspec.json.encode(explanation).decode())


def _print_explanation(explanation: dict[str, Any]) -> None:
    from cityahead.cli.display import make_printable, print_table

    factors = explanation["factors"]
    channel = factors[0].get("channel") if factors else None
    rows = [(factor["label"], f"{factor['effect']:+.4g}") for factor in factors]
    print_table(
        f"{explanation['entity']} at {explanation['time']}",
        ["factor", f"effect on {channel or 'the paths'}"],
        rows,
    )
    if channel:
        forecast, usual = explanation["forecast"][channel], explanation["usual"][channel]
        usual_text = "not known yet" if usual is None else f"{usual:.4g}"
        print(make_printable(f"Mean forecast of {channel}: {forecast:.4g}. Its usual level: {usual_text}."))
