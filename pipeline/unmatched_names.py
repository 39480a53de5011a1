"""Finds the names in `watch` and `--lanes` that a job's input does not have."""

import sys
from collections.abc import Iterable, Iterator

import structlog

from cityahead.errors import CityaheadError
from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import Job, Options
from cityahead.pipeline.batch import InputBatch

log = structlog.get_logger(__name__)
ENTITY_FIELDS = ("card", "agent", "sensor", "station")
"""A job's entity is the first of these that its events have."""
LIVE_REPORT_BATCHES = 100


class UnmatchedNames:
    """`watch` serves all jobs, so an unmatched name is a warning. Lanes need one matching scene."""

    def __init__(self, job: Job, options: Options, watched: Iterable[str]) -> None:
        self._job, self._watched, self._batch_count = job, set(watched), 0
        field_names = {field.name for field in job.schema.fields}
        self._entity_field = next((name for name in ENTITY_FIELDS if name in field_names), "")
        lanes = options.lanes if "scene" in field_names else None
        self._lane_scenes = set(lanes["scene"].tolist()) if lanes else set()

    def _match_events(self, batch: InputBatch) -> None:
        for events in batch.parts if self._watched or self._lane_scenes else ():
            if isinstance(events, EventBatch):
                if self._watched and self._entity_field:
                    self._watched.difference_update(events[self._entity_field].tolist())
                if self._lane_scenes and not self._lane_scenes.isdisjoint(events["scene"].tolist()):
                    self._lane_scenes.clear()

    def _describe_lanes(self) -> str:
        return f"--lanes has only scenes that no event has, such as {min(self._lane_scenes)!r}"

    def _describe_watch(self) -> str:
        if self._job.supports_tombstones:  # Its keys are personal, and never shown.
            return f"no event has {len(self._watched)} of the `watch` names"
        return f"no event has the `watch` names {', '.join(map(repr, sorted(self._watched)))}"

    def check_recording(self, batches: Iterable[InputBatch]) -> Iterator[InputBatch]:
        """Yield `batches`. After the last, raise `CityaheadError` if no scene has matched the lanes."""
        for batch in batches:
            self._match_events(batch)
            yield batch
        if self._lane_scenes:
            raise CityaheadError(f"{self._describe_lanes()}: their `scene` values must match")
        if self._watched:
            print(f"Warning: {self._describe_watch()}.", file=sys.stderr)

    def check_live_batch(self, batch: InputBatch) -> None:
        """Log what is unmatched after `LIVE_REPORT_BATCHES` batches, and after each doubling of that."""
        self._match_events(batch)
        self._batch_count += 1
        period, remainder = divmod(self._batch_count, LIVE_REPORT_BATCHES)
        if not remainder and period.bit_count() == 1:
            if self._watched:
                log.warning(self._describe_watch(), job=self._job.name)
            if self._lane_scenes:
                log.error(self._describe_lanes(), job=self._job.name)
