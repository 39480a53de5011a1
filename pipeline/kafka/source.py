"""A task's input from Kafka, with the signal that closes the windows of an idle stream."""

import asyncio
import math
import time

from cityahead.pipeline import metrics
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.kafka.reader import PartitionReader
from cityahead.pipeline.kafka.routed_reader import RoutedReader
from cityahead.pipeline.settings import Settings

POLL_TIMEOUT_MS = 100
MAX_CONFIRMATION_GAP_S = 2


class IdleTimer:
    """Measures for how long the brokers have kept confirming that there is nothing to read."""

    def __init__(self) -> None:
        self._start_time = self._confirmation_time = -math.inf

    def reset(self) -> None:
        self._confirmation_time = -math.inf

    def confirm_idle(self) -> float:
        """Return the idle time in milliseconds. A gap between confirmations is an outage, and restarts it."""
        now = time.monotonic()
        if now - self._confirmation_time > MAX_CONFIRMATION_GAP_S:
            self._start_time = now
        self._confirmation_time = now
        return (now - self._start_time) * 1000


class KafkaSource:
    def __init__(
        self, reader: PartitionReader | RoutedReader, name: str, settings: Settings, stopping: asyncio.Event
    ) -> None:
        self._reader, self._name, self._settings, self._stopping = reader, name, settings, stopping
        self._idle_timer = IdleTimer()
        self.newest_timestamp_s = time.time()

    async def read_batch(self, idle_timeout_ms: int | None) -> SourceBatch:
        reader = self._reader
        if self._stopping.is_set():
            return SourceBatch(None, "stop", await reader.get_next_offsets())
        if records := await reader.read_records(POLL_TIMEOUT_MS):
            self._idle_timer.reset()
            self.newest_timestamp_s = records[-1].timestamp / 1000
            metrics.BATCH_RECORDS.labels(self._name).observe(len(records))
            return SourceBatch(records, "data", await reader.get_next_offsets(), await reader.has_lag())
        if await self._has_idle_timeout_elapsed(idle_timeout_ms):
            return SourceBatch(None, "idle", await reader.get_next_offsets())
        return SourceBatch(None, "empty", await reader.get_next_offsets(), await reader.has_lag())

    async def _has_idle_timeout_elapsed(self, idle_timeout_ms: int | None) -> bool:
        settings = self._settings
        if idle_timeout_ms is None or not settings.quiet_flush or not await self._reader.is_caught_up():
            self._idle_timer.reset()
            return False
        timeout_ms = idle_timeout_ms + settings.grace_ms if idle_timeout_ms else settings.quiet_ms
        if self._idle_timer.confirm_idle() < timeout_ms:
            return False
        self._idle_timer.reset()
        return True
