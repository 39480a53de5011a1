"""Decides which buffered steps an idle stream closes, and after how long."""

import numpy as np

from cityahead.operators.timeseries.observations import (
    ENTITY,
    TIME,
    ObservationBuffer,
    aggregate_observations,
)
from cityahead.operators.timeseries.settings import Timeline
from cityahead.operators.watermark import Watermark

MAX_NEAR_DAYS, MIN_NEAR_STEPS = 4, 8
"""An idle stream closes a minority's steps up to the greater of these distances from the watermark."""
STREAK_IDLE_TIMEOUT_MS = 10_000
"""How long the next station's upload may take to start, before the earlier uploads close their steps."""
REFERENCE_STEP_COUNT = 3
"""A step is complete once it has the observations of each of this many previous steps."""


class FlushPolicy:
    """Reads `watermark` and `observations`, and changes neither."""

    def __init__(self, watermark: Watermark, observations: ObservationBuffer, timeline: Timeline) -> None:
        self._watermark, self._observations, self._timeline = watermark, observations, timeline

    def _find_last_step(self, max_step: int) -> int | None:
        open_step = self._watermark.state.step
        return max((step for step in self._observations.steps if open_step <= step <= max_step), default=None)

    def find_reached_step(self) -> int | None:
        """Return the last open step that most entities have reached, or else the first if half have."""
        open_step, reported = self._watermark.state.step, self._watermark.get_reported_steps()
        if not reported or reported[len(reported) // 2] < open_step:
            return None
        return self._find_last_step(max(open_step, self._watermark.get_majority_step()))

    def find_near_step(self) -> int | None:
        """Return the last open step near the watermark, whoever has reached it."""
        near_steps = max(MAX_NEAR_DAYS * self._timeline.steps_per_day, MIN_NEAR_STEPS)
        return self._find_last_step(self._watermark.state.step + near_steps)

    def compute_idle_timeout_ms(self) -> int | None:
        """Return the result of `WindowOperator.get_idle_timeout_ms`."""
        if self._watermark.find_streak_step() is not None:
            return STREAK_IDLE_TIMEOUT_MS
        if (step := self.find_reached_step()) is not None:
            return self._compute_outstanding_ms(step)
        if (step := self.find_near_step()) is not None:
            # Only a minority has reached the step, and its clocks may be ahead: wait until it has ended.
            return (step - self._watermark.state.step + 2) * self._timeline.step_ms
        return None

    def _compute_outstanding_ms(self, step: int) -> int:
        """Return how much of `step` is outstanding, compared with the previous steps."""
        steps = [*self._observations.get_steps_before(step)[-REFERENCE_STEP_COUNT:], step]
        rows, step_indices = self._observations.gather_rows(steps)
        if len(steps) == 1 or not (is_current := step_indices == len(steps) - 1).any():
            return 1
        counts = aggregate_observations(rows, step_indices, len(steps), int(rows[:, ENTITY].max()) + 1).counts
        if (counts[-1] >= counts[:-1]).all():
            return 0
        offsets_ms = rows[:, TIME] - self._timeline.get_start_times(np.array(steps))[step_indices]
        return max(1, int(offsets_ms.max() - offsets_ms[is_current].max()))
