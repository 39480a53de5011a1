"""Decides when cards without recent taps are deleted."""

import struct

import numpy as np

from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.state.store import KeyValueStore

EXPIRY_MS = 180 * DAY_MS
MAX_TRUSTED_JUMP_MS = 7 * DAY_MS
"""It is added to `EXPIRY_MS`, so a wrong jump of this size deletes no card too early."""
WATERMARK_EVENTS = 2048
CLOCK = struct.Struct("<qq")
"""The watermark at the last expiry check, and at the last time jump."""


class ExpiryClock:
    """The watermark is the 5th percentile of the times of `WATERMARK_EVENTS` consecutive events.

    A larger jump than `MAX_TRUSTED_JUMP_MS` deletes nothing until the stream has advanced from there by the
    size of the jump, or by `EXPIRY_MS`. If the stream returns before that, the jump has had no effect.
    """

    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        self._times = np.empty(WATERMARK_EVENTS, np.int64)
        self.remaining_event_count = WATERMARK_EVENTS
        """Until the next watermark."""

    def observe_times(self, times: Array) -> int | None:
        """Add up to `remaining_event_count` `times`. If expiry is due, return the oldest time to retain."""
        if "trusted" not in self._store.values:
            self._trust_time(int(times[0]))
        self._times[-self.remaining_event_count :][: len(times)] = times
        self.remaining_event_count -= len(times)
        if self.remaining_event_count:
            return None
        self.remaining_event_count = WATERMARK_EVENTS
        return self._advance_watermark(int(np.sort(self._times)[WATERMARK_EVENTS // 20]))

    def _advance_watermark(self, watermark: int) -> int | None:
        store = self._store
        trusted_time = int(store.values["trusted"])
        checked_at, jumped_at = CLOCK.unpack(store.values["clock"])
        if abs(watermark - checked_at) < DAY_MS:
            return None
        if checked_at == trusted_time or abs(watermark - checked_at) > EXPIRY_MS / 2:
            jumped_at = watermark
        store.put("clock", CLOCK.pack(watermark, jumped_at))
        is_confirmed = watermark - jumped_at >= min(abs(jumped_at - trusted_time), EXPIRY_MS)
        if abs(watermark - trusted_time) > MAX_TRUSTED_JUMP_MS and not is_confirmed:
            return None
        self._trust_time(watermark)
        return watermark - EXPIRY_MS - MAX_TRUSTED_JUMP_MS

    def _trust_time(self, time: int) -> None:
        self._store.put("trusted", b"%d" % time)
        self._store.put("clock", CLOCK.pack(time, time))
