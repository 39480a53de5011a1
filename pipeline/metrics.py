"""Prometheus metrics. No label contains an entity id."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from cityahead.operators.interfaces import Job, WindowOutput

disable_created_metrics()
_DURATION_BUCKETS_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_JOB_LABELS = ["city_job"]  # Prometheus reserves the label `job`.
_TASK_LABELS = ["city_job", "unit"]

EVENTS = Counter("cityahead_events_total", "Valid events read", _JOB_LABELS)
LATE_EVENTS = Counter(
    "cityahead_late_events_total", "Events that arrived after later events had been applied", _JOB_LABELS
)
REPEATED_EVENTS = Counter("cityahead_repeated_events_total", "Duplicate events", _JOB_LABELS)
CONFLICTING_EVENTS = Counter(
    "cityahead_conflicting_events_total", "Repeats that replaced a value by a different one", _JOB_LABELS
)
PREDICTIONS = Counter("cityahead_predictions_total", "Predictions made", _JOB_LABELS)
DEAD_LETTERS = Counter("cityahead_dead_letters_total", "Dead letters", [*_JOB_LABELS, "cause"])
TRITON_RETRIES = Counter(
    "cityahead_triton_retries_total", "Retries after an inference server failed", _JOB_LABELS
)
REJOINS = Counter("cityahead_rejoins_total", "Consumer group rejoins after a Kafka error", _JOB_LABELS)
SCORED = Counter("cityahead_scored_total", "Predictions joined with a label", [*_JOB_LABELS, "version"])
ERROR = Counter(
    "cityahead_error_total",
    "Summed main error of the scored predictions: a top-1 miss, the absolute error or minFDE",
    [*_JOB_LABELS, "version", "predictor"],
)

BATCH_RECORDS = Histogram(
    "cityahead_batch_records", "Records per batch", _JOB_LABELS, buckets=(1, 10, 100, 1000, 10000)
)
INFERENCE_SECONDS = Histogram(
    "cityahead_inference_seconds", "Time per model call", _JOB_LABELS, buckets=_DURATION_BUCKETS_S
)
LATENCY_SECONDS = Histogram(
    "cityahead_latency_seconds",
    "From a transaction's oldest record timestamp to its commit",
    _JOB_LABELS,
    buckets=_DURATION_BUCKETS_S,
)

LAG = Gauge("cityahead_lag_records", "Input records not yet committed", _TASK_LABELS)
STATE_RECORDS = Gauge("cityahead_state_records", "Entries in the state stores", _TASK_LABELS)
NEWEST_INPUT = Gauge(
    "cityahead_newest_input_timestamp_seconds", "Kafka timestamp of the newest record read", _TASK_LABELS
)
LAST_POLL = Gauge(
    "cityahead_last_poll_timestamp_seconds", "Time of the last successful poll of the input", _TASK_LABELS
)
REPORTING_RATIO = Gauge(
    "cityahead_reporting_ratio", "Fraction of active stations that reported in the last step", _JOB_LABELS
)
VERSION = Gauge("cityahead_model_version", "The version in each role, or 0", [*_JOB_LABELS, "role"])
DEVICE = Gauge(
    "cityahead_model_device",
    "1 for the device that runs the version in a role",
    [*_JOB_LABELS, "role", "device"],
)
INFERENCE_WAIT = Gauge(
    "cityahead_inference_wait_seconds", "Age of the oldest unfinished model call", _JOB_LABELS
)

_call_start_times: dict[str, list[float]] = {}


@contextmanager
def measure_inference(job: str) -> Iterator[None]:
    """Count a model call in INFERENCE_WAIT while it runs, and in INFERENCE_SECONDS if it succeeds."""
    if job not in _call_start_times:
        _call_start_times[job] = []
        INFERENCE_WAIT.labels(job).set_function(lambda: _get_oldest_call_age_s(job))
    started_at = time.monotonic()
    _call_start_times[job].append(started_at)
    try:
        yield
        INFERENCE_SECONDS.labels(job).observe(time.monotonic() - started_at)
    finally:
        _call_start_times[job].remove(started_at)


def _get_oldest_call_age_s(job: str) -> float:
    now = time.monotonic()
    return now - min(_call_start_times[job], default=now)


def observe_window(job_name: str, window: WindowOutput[Any, Any]) -> None:
    """Export the late and duplicate event counts and the reporting ratio of `window`."""
    if window.late or window.repeats:
        LATE_EVENTS.labels(job_name).inc(window.late)
        REPEATED_EVENTS.labels(job_name).inc(window.repeats)
        CONFLICTING_EVENTS.labels(job_name).inc(window.conflicts)
    if window.reporting is not None:
        REPORTING_RATIO.labels(job_name).set(window.reporting)


def observe_messages(job: Job, output_name: str, messages: Any) -> None:
    """Count the `messages` that `job` published to the output `output_name`."""
    if output_name == "predictions":
        PREDICTIONS.labels(job.name).inc(len(messages))
    elif output_name == "dead-letters":
        for dead_letter in messages:
            DEAD_LETTERS.labels(job.name, dead_letter.cause).inc()
    elif output_name == "scores":
        for score in messages:
            SCORED.labels(job.name, score.version).inc(score.count)
            for predictor, means in (("model", score.model), ("baseline", score.baseline)):
                ERROR.labels(job.name, score.version, predictor).inc(score.count * job.get_error(means))
