"""The job reads the destination job's input and runs its model versions, at their metadata's `step_ms`."""

from dataclasses import replace
from typing import Any, cast

from cityahead.operators.arrivals.adapter import DistributionAdapter
from cityahead.operators.arrivals.evaluator import ArrivalEvaluator
from cityahead.operators.arrivals.messages import NAME, Arrival
from cityahead.operators.arrivals.windows import ArrivalWindows
from cityahead.operators.destination.job import JOB as DESTINATION_JOB

JOB = replace(
    DESTINATION_JOB,
    name=NAME,
    migration=None,
    prediction=cast(Any, Arrival),
    is_aggregated=True,
    get_error=lambda metrics: metrics["mae"],
    create_windows=ArrivalWindows,
    create_adapter=DistributionAdapter,
    create_evaluator=ArrivalEvaluator,
)
