"""Finds and opens the files of a capture."""

from collections.abc import Iterator
from pathlib import Path

from cityahead.errors import CityaheadError
from cityahead.operators.events import Schema
from cityahead.operators.interfaces import Job
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.recordings.capture import is_capture, read_capture
from cityahead.pipeline.recordings.channels import COUNT_ADVICE
from cityahead.pipeline.recordings.files import JOB_KEY, open_parquet


def is_capture_of(path: Path, job: Job) -> bool:
    """Return whether `path` was made by `record` or `sink`. A recording of another job is an error."""
    if path.is_dir():
        return True
    if not (parquet := open_parquet(path)):
        return False
    with parquet:
        recorded_job = (parquet.schema_arrow.metadata or {}).get(JOB_KEY, b"").decode()
        if recorded_job not in ("", job.name):
            advice = f": {COUNT_ADVICE}" if (recorded_job, job.name) == ("destination", "flow") else ""
            raise CityaheadError(f"this is a recording of {recorded_job}, not of {job.name}{advice}")
        return is_capture(parquet)


def read_captures(path: Path, job: Job, schema: Schema) -> Iterator[InputBatch]:
    """`path` is a capture, or a directory of `sink --inputs`, whose files' names are in commit order."""
    paths = sorted(path.glob("day=*/*.parquet"), key=lambda part: part.name) if path.is_dir() else [path]
    if not paths:
        raise CityaheadError(f"name a file, or the directory inputs/job={job.name} of `sink --inputs`")
    for part in paths:
        if not is_capture_of(part, job) or not (parquet := open_parquet(part)):
            raise CityaheadError(f"{part.name} was not written by `sink --inputs`")
        with parquet:
            yield from read_capture(parquet, job, schema)
