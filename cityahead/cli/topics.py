from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from cityahead.cli.options import Brokers, JobName, Prefix, Recording, run_async
from cityahead.cli.reading import (
    AllowInvalid,
    DayFirst,
    DecimalMark,
    Encoding,
    LocalZone,
    Repeats,
    TimeFormat,
    dialect,
)
from cityahead.operators.registry import find_job


def publish(
    job_name: JobName,
    recording: Recording,
    speed: Annotated[
        float | None, Option(min=1e-6, help="A multiple of real time; by default unlimited.")
    ] = None,
    since: Annotated[
        str | None, Option("--from", metavar="TIME", help="Earlier events are sent without pacing.")
    ] = None,
    shift: Annotated[
        bool, Option("--shift-to-now", help="Move all times, so that the start, or --from, is now.")
    ] = False,
    brokers: Brokers = None,
    prefix: Prefix = None,
    timezone: LocalZone = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
) -> None:
    """Write a recording to the job's input topic."""
    from cityahead.cli.display import track_batches
    from cityahead.operators.interfaces import RejectedRecord
    from cityahead.pipeline.batch import InputBatch
    from cityahead.pipeline.kafka.publish import publish
    from cityahead.pipeline.options import parse_time
    from cityahead.pipeline.recordings.read import read_batches
    from cityahead.pipeline.settings import load_settings

    job, settings = find_job(job_name), load_settings(brokers=brokers, prefix=prefix)
    reading = dialect(timezone, day_first, time_format, decimal, encoding, repeats, allow_invalid)
    start, rejected_count = parse_time(since, "--from") or 0, 0

    def read_and_count_batches() -> Iterator[InputBatch]:
        nonlocal rejected_count
        for batch in track_batches(read_batches(recording, job, job.schema, reading), "Publishing"):
            rejected_count += sum(isinstance(part, RejectedRecord) for part in batch.parts)
            yield batch

    record_count = run_async(publish(settings, job, read_and_count_batches(), speed, start, shift))
    note = f", of which {rejected_count:,} are not valid and will be dead letters" if rejected_count else ""
    print(f"{record_count:,} records to {settings.get_topic(job.topic)}{note}")


def record(
    job_name: JobName,
    out: Annotated[Path, Option(dir_okay=False, help="The recording to write, as .parquet.")],
    since: Annotated[str | None, Option("--from", metavar="TIME", help="The earliest event time.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Omit events at or after this time.")] = None,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Save the job's input topic as a recording."""
    from cityahead.cli.display import create_progress_bar
    from cityahead.pipeline.kafka.record import record
    from cityahead.pipeline.options import parse_time
    from cityahead.pipeline.settings import load_settings

    job, settings = find_job(job_name), load_settings(brokers=brokers, prefix=prefix)
    start, end = parse_time(since, "--from"), parse_time(until, "--until")
    with create_progress_bar() as bar:
        task = bar.add_task("Recording", total=None)
        record_count = run_async(
            record(
                settings, job, out, start, end, lambda n: bar.update(task, description=f"Recording: {n:,}")
            )
        )
    print(f"{record_count:,} records from {settings.get_topic(job.topic)} to {out}")
