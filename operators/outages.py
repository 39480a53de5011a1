"""Tells a feed outage from a time in which nobody travels, by the swipes of all stations together."""

from collections.abc import Sequence

import msgspec

from cityahead.operators.events import DAY_MS, HOUR_MS

HISTORY_DAYS = 7
MIN_LOST_SWIPES = 20
"""A gap in which fewer swipes are expected can be chance."""
MAX_LOST_FRACTION = 0.1
MIN_STEADY_COUNT = 5
NIGHT_START_MS, NIGHT_END_MS = 22 * HOUR_MS, 6 * HOUR_MS


class OutageDetector(msgspec.Struct):
    """A slot is a part of a step, identified by the wall time at which it starts."""

    history: dict[int, list[int]] = {}
    """By time of day, the slot's swipe counts on the last `HISTORY_DAYS` days."""
    last_count: int = 0
    """The swipe count of the newest slot that had any."""

    def find_outages(self, steps: Sequence[Sequence[tuple[int, int]]]) -> list[bool]:
        """Return which of `steps` lack swipes. Each is a list of (slot, swipe count).

        `steps` are the empty steps since the previous call, and then one step with swipes.
        """
        *gap, last_step = steps
        counts = [count for _, count in last_step if count]
        nearby_count = min(self.last_count, counts[0])
        *gap_losses, last_loss = (
            sum(self._estimate_count(slot, nearby_count) for slot, count in step if not count)
            for step in steps
        )
        is_gap_outage = sum(gap_losses) >= MIN_LOST_SWIPES
        is_last_outage = last_loss >= max(MIN_LOST_SWIPES, MAX_LOST_FRACTION * (last_loss + sum(counts)))
        for step in (*gap, last_step):
            for slot, count in step:
                self.history[slot % DAY_MS] = [*self.history.get(slot % DAY_MS, ()), count][-HISTORY_DAYS:]
        self.last_count = counts[-1]
        return [*(is_gap_outage and loss > 0 for loss in gap_losses), is_last_outage]

    def _estimate_count(self, slot: int, nearby_count: int) -> int:
        """Return the second lowest recent count, which allows for a weekend and for one earlier outage.

        Without history, the daytime is expected to be as busy as `nearby_count`, and the night empty.
        """
        if counts := self.history.get(slot % DAY_MS):
            return sorted(counts)[:2][-1]
        is_daytime = NIGHT_END_MS <= slot % DAY_MS < NIGHT_START_MS
        return nearby_count if is_daytime and nearby_count >= MIN_STEADY_COUNT else 0
