"""The state behind the HTTP API. Its memory is bounded for any number of messages."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import msgspec

from cityahead.operators.destination.messages import DestinationPrediction
from cityahead.operators.interfaces import Job
from cityahead.operators.messages import Cause
from cityahead.operators.motion.messages import MotionPrediction
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.dashboard.accuracy import AccuracyHistory
from cityahead.pipeline.dashboard.alerts import AlertIndex
from cityahead.pipeline.dashboard.destinations import DestinationView
from cityahead.pipeline.dashboard.events import EventBroadcaster
from cityahead.pipeline.dashboard.explanations import ExplanationService
from cityahead.pipeline.dashboard.lanes import Lanes
from cityahead.pipeline.dashboard.scenes import SceneView
from cityahead.pipeline.dashboard.sites import Site
from cityahead.pipeline.dashboard.timeseries import TimeSeriesView
from cityahead.pipeline.dashboard.view import EntityView, Kind, View, format_time

VIEW_TYPES: dict[type, type[View]] = {
    DestinationPrediction: DestinationView,
    Forecast: TimeSeriesView,
    MotionPrediction: SceneView,
}
OUTPUTS = ("dead-letters", "scores", "alerts", "explanations", "predictions")
"""The outputs that the dashboard reads, smallest first."""
SAMPLE_INTERVAL_S = 2
MAX_SAMPLE_COUNT = 60
Source = Literal["topics", "replay", "demo"]
Phase = Literal["catching_up", "ready", "disconnected"]


class _DeadLetterCause(msgspec.Struct):
    """Only the cause is decoded: the key, value and detail of a dead letter may contain a card id."""

    cause: Cause


class JobStatus(msgspec.Struct):
    name: str
    kind: Kind | None
    state: Phase
    version: int | None
    retained_from: str | None
    latest_time: str | None
    step: float | None
    """Seconds."""
    error_ratio: float | None
    """The served version's main error over the baseline's."""
    open_alert_count: int
    message_counts: dict[str, int]
    dead_letter_counts: dict[str, int]
    lag: int | None
    """The input records that the workers have not processed."""
    rates: list[float]
    """Input records per second, oldest first."""


class Status(msgspec.Struct):
    source: Source
    name: str
    simulated: bool
    notice: str
    jobs: list[JobStatus]


class JobState:
    """The view, accuracy, alerts, message counts and throughput of one job."""

    def __init__(self, job: Job, max_bytes: int | None) -> None:
        self.job, self._max_bytes = job, max_bytes
        self.phase: Phase = "catching_up"
        self.broadcaster, self.explanations = EventBroadcaster(), ExplanationService()
        self.lag: int | None = None
        self._progress_samples: deque[tuple[float, int]] = deque(maxlen=MAX_SAMPLE_COUNT)
        self.clear()

    def clear(self) -> None:
        self.view = VIEW_TYPES.get(self.job.prediction, View)(self._max_bytes)
        self.accuracy, self.alerts = AccuracyHistory(), AlertIndex()
        self._message_counts: Counter[str] = Counter()
        self._dead_letter_counts: Counter[str] = Counter()

    def add_messages(self, output: str, messages: Iterable[bytes]) -> None:
        """Add the JSON `messages` of `output`, one of `OUTPUTS`. Invalid ones are only counted."""
        handlers: dict[str, Callable[[bytes], None]] = {
            "predictions": self.view.add_prediction,
            "explanations": self.view.add_explanation,
            "scores": self.accuracy.add_score,
            "alerts": self.alerts.add_alert,
            "dead-letters": self._add_dead_letter,
        }
        handle_message = handlers[output]
        for message in messages:
            try:
                handle_message(message)
                self.broadcaster.send_message(output, message)
                self._message_counts[output] += 1
            except (ValueError, OverflowError, RecursionError):
                self._message_counts["unreadable"] += 1

    def _add_dead_letter(self, message: bytes) -> None:
        self._dead_letter_counts[msgspec.json.decode(message, type=_DeadLetterCause).cause] += 1

    def record_progress(self, processed_count: int, lag: int) -> None:
        """Record how many input records have been processed (`processed_count`) and remain (`lag`)."""
        self.lag, now = lag, time.monotonic()
        if not self._progress_samples or now - self._progress_samples[-1][0] >= SAMPLE_INTERVAL_S:
            self._progress_samples.append((now, processed_count))

    def mark_disconnected(self) -> None:
        """A job that had not caught up stays unavailable."""
        self.phase = "catching_up" if self.phase == "catching_up" else "disconnected"
        self.lag = None
        self._progress_samples.clear()

    def get_status(self) -> JobStatus:
        view, get_error = self.view, self.job.get_error
        ratios = [
            get_error(total.model) / get_error(total.baseline)
            for total in self.accuracy.get_totals(view.version).values()
            if get_error(total.baseline)
        ]
        span: list[str | None] = [None, None]
        if isinstance(view, EntityView) and view.latest_time_ms is not None:
            span = [format_time(view.predictions.get_oldest_time() or 0), format_time(view.latest_time_ms)]
        return JobStatus(
            name=self.job.name,
            kind=view.kind,
            state=self.phase,
            version=view.version,
            retained_from=span[0],
            latest_time=span[1],
            step=view.step_ms / 1000 if view.step_ms else None,
            error_ratio=sum(ratios) / len(ratios) if ratios else None,
            open_alert_count=len(self.alerts.open_episodes),
            message_counts=self._message_counts,
            dead_letter_counts=dict(self._dead_letter_counts.most_common()),
            lag=self.lag,
            rates=[
                max(0, current[1] - previous[1]) / (current[0] - previous[0])
                for previous, current in pairwise(self._progress_samples)
            ],
        )


@dataclass
class DashboardState:
    source: Source
    name: str
    """The topic prefix, or the name of the replay directory."""
    jobs: dict[str, JobState]
    lanes: Lanes = field(default_factory=Lanes)
    sites: list[Site] = field(default_factory=list)
    simulated: bool = False
    notice: str = ""

    def get_status(self) -> Status:
        jobs = [job_state.get_status() for job_state in self.jobs.values()]
        return Status(self.source, self.name, self.simulated, self.notice, jobs)

    def find_starting_jobs(self) -> list[str]:
        return [name for name, job_state in self.jobs.items() if job_state.phase == "catching_up"]
