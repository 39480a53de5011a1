"""The watermark of a stream of swipes: the median step of the newest ones."""

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cityahead.operators.events import Array

SWIPE_COUNT = 31


class MedianWatermark(msgspec.Struct):
    """A minority of wrong clocks cannot move it, and it returns once a burst of them has passed."""

    recent_steps: list[int] = msgspec.field(default_factory=lambda: [-1] * SWIPE_COUNT)

    @property
    def step(self) -> int:
        """-1 until there are enough swipes."""
        return sorted(self.recent_steps)[SWIPE_COUNT // 2]

    def observe_steps(self, steps: Array) -> list[tuple[int, int]]:
        """Return, for each increase, how many of `steps` have been applied by then, and the new watermark."""
        all_steps = np.concatenate([self.recent_steps, steps])
        self.recent_steps = all_steps[-SWIPE_COUNT:].tolist()
        windows = sliding_window_view(all_steps, SWIPE_COUNT)
        watermarks = np.partition(windows, SWIPE_COUNT // 2)[:, SWIPE_COUNT // 2]
        ends = np.flatnonzero(np.diff(watermarks) > 0) + 1
        return list(zip(ends.tolist(), watermarks[ends].tolist(), strict=True))
