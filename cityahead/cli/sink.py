from typing import Annotated

from typer import Option

from cityahead.cli.options import Brokers, JobName, Prefix, run_async
from cityahead.operators.registry import find_job


def sink(
    job_name: JobName,
    to: Annotated[
        str, Option(metavar="URL|DIRECTORY", help="A postgresql:// URL, or a directory for Parquet files.")
    ],
    inputs: Annotated[
        bool, Option("--inputs", help="Archive the input events as a recording instead.")
    ] = False,
    cards: Annotated[bool, Option("--cards", help="Write card-level rows, for destination.")] = False,
    flush_seconds: Annotated[
        float | None, Option(min=0, help="The time between commits; by default 1, or 300 for Parquet.")
    ] = None,
    stop_at_end: Annotated[
        bool, Option("--stop-at-end", help="Exit at the current end of the topics.")
    ] = False,
    skip_lost: Annotated[
        bool, Option("--skip-lost", help="Continue although records expired before they were copied.")
    ] = False,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Copy a job's forecasts, scores and alerts into tables, exactly once."""
    from cityahead.pipeline.logs import configure_logs
    from cityahead.pipeline.settings import load_settings
    from cityahead.pipeline.sinks.process import run_sink
    from cityahead.pipeline.sinks.runner import SinkOptions

    job, settings = find_job(job_name), load_settings(brokers=brokers, prefix=prefix)
    configure_logs(settings.log_level)
    row_counts = run_async(
        run_sink(settings, job, to, SinkOptions(inputs, cards, flush_seconds, stop_at_end, skip_lost))
    )
    print(
        f"Wrote {', '.join(f'{count:,} {name}' for name, count in sorted(row_counts.items())) or 'no rows'}."
    )
