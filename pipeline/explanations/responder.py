"""Answers requests for explanations in a worker, outside its tasks and their transactions."""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec
import structlog

from cityahead.pipeline.explanations.requests import (
    REPLY_TIMEOUT_S,
    REQUEST_KEY,
    Reply,
    Request,
    get_request_partition,
)
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.http.errors import Error, RequestError
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.topic_metadata import describe_topic
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
TOPIC_CHECK_INTERVAL_S = 3
PAUSE_FACTOR = 4
"""After an explanation the responder pauses this many times as long, which leaves 80% to the stream."""
MAX_PENDING_REQUESTS = 16
"""Older requests are dropped. A requester that still waits sends its request again."""


class ExplanationResponder:
    def __init__(self, settings: Settings, job: str) -> None:
        self._settings, self._job, self._partition = settings, job, get_request_partition(settings, job)
        self._answered_ids: deque[str] = deque(maxlen=1000)
        self.samples = RetainedSamples(settings.explain_memory_mb * 1024 * 1024)

    async def run(self) -> None:
        """Answer until cancelled. No failure reaches the worker's tasks."""
        while True:
            try:
                await self._wait_for_topic()
                await self._answer_requests()
            except Exception as error:
                log.info("not answering requests for explanations", job=self._job, cause=type(error).__name__)
                await asyncio.sleep(TOPIC_CHECK_INTERVAL_S)

    async def _wait_for_topic(self) -> None:
        """The first requester creates it."""
        async with clients.open_admin(self._settings) as admin:
            while not await describe_topic(admin, self._partition.topic, read_config=False):
                await asyncio.sleep(TOPIC_CHECK_INTERVAL_S)

    async def _answer_requests(self) -> None:
        async with (
            clients.open_consumer(self._settings, fetch_max_wait_ms=1000) as consumer,
            clients.open_producer(self._settings) as producer,
        ):
            consumer.assign([self._partition])
            await consumer.seek_to_end()
            while True:
                records = (await consumer.getmany(timeout_ms=1000)).get(self._partition, [])
                for record in [record for record in records if record.key == REQUEST_KEY][
                    -MAX_PENDING_REQUESTS:
                ]:
                    await self._answer_request(msgspec.json.decode(record.value, type=Request), producer)

    async def _answer_request(self, request: Request, producer: Any) -> None:
        # A scene that this worker has no sample of may be another worker's.
        if request.id in self._answered_ids or not self.samples.find_oldest_time(request.prediction.scene):
            return
        self._answered_ids.append(request.id)
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                status, body = (
                    200,
                    await self.samples.explain_prediction(msgspec.json.encode(request.prediction)),
                )
        except RequestError as error:
            status, body = error.status, msgspec.json.encode(Error(str(error), error.parameter))
        duration_s = time.monotonic() - start_time
        reply = msgspec.json.encode(Reply(status, msgspec.Raw(body)))
        await producer.send_and_wait(self._partition.topic, reply, request.id.encode(), partition=0)
        await asyncio.sleep(PAUSE_FACTOR * duration_s)
