"""The job registry. Each job has `operators/NAME/job.py` and `training/NAME/task.py`."""

from importlib import import_module
from typing import TYPE_CHECKING

from cityahead.errors import CityaheadError

if TYPE_CHECKING:
    from cityahead.operators.interfaces import Job

JOB_NAMES = ("destination", "flow", "sensor", "motion")
DERIVED_NAMES = ("counts", "arrivals")
"""Streams that `run` derives from the swipes. They have no model of their own."""


def find_job(name: str) -> "Job":
    """Import and return the job called `name`."""
    if name not in JOB_NAMES:
        raise CityaheadError(f"there is no job {name!r}: choose from {', '.join(JOB_NAMES)}")
    job: Job = import_module(f"cityahead.operators.{name}.job").JOB
    return job
