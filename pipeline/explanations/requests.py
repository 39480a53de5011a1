"""Asks the workers for an explanation, through the topic `JOB.explanation-requests`."""

import asyncio
import time
import uuid

import msgspec
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from cityahead.errors import CityaheadError
from cityahead.pipeline.explanations.messages import PredictionKey
from cityahead.pipeline.http.errors import Error, RequestError
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.topics import ensure_topic
from cityahead.pipeline.settings import Settings

REQUEST_KEY = b"request"
"""The record key of a request. That of a reply is the id of its request."""
REPLY_TIMEOUT_S = 12
RESEND_INTERVAL_S = 1
"""A worker reads from the end of the topic once it has noticed it, so it may miss the first copies."""


class Request(msgspec.Struct):
    id: str
    prediction: PredictionKey


class Reply(msgspec.Struct):
    status: int
    body: msgspec.Raw
    """An explanation if `status` is 200, and otherwise an `Error`."""


def get_request_partition(settings: Settings, job: str) -> TopicPartition:
    return TopicPartition(settings.get_topic(f"{job}.explanation-requests"), 0)


class WorkerExplainer:
    def __init__(self, settings: Settings, job: str) -> None:
        self._settings, self._job, self._partition = settings, job, get_request_partition(settings, job)

    async def explain_prediction(self, prediction: bytes) -> bytes:
        request = Request(uuid.uuid4().hex, msgspec.json.decode(prediction, type=PredictionKey))
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                reply = await self._send_request(request)
        except TimeoutError:
            raise RequestError(
                504,
                f"no worker of {self._job} answered within {REPLY_TIMEOUT_S} s: "
                "none runs, or none retains the inputs of this prediction",
            ) from None
        except (CityaheadError, KafkaError) as error:
            raise RequestError(504, f"cannot ask the workers: {error}") from None
        if reply.status == 200:
            return bytes(reply.body)
        error_body = msgspec.json.decode(reply.body, type=Error)
        raise RequestError(reply.status, error_body.error, error_body.parameter)

    async def _send_request(self, request: Request) -> Reply:
        settings, topic, send_time = self._settings, self._partition.topic, 0.0
        async with clients.open_admin(settings) as admin:
            await ensure_topic(admin, settings, topic, partition_count=1)
        async with clients.open_consumer(settings) as consumer, clients.open_producer(settings) as producer:
            consumer.assign([self._partition])
            await consumer.seek_to_end()
            while True:
                if time.monotonic() - send_time > RESEND_INTERVAL_S:
                    await producer.send_and_wait(
                        topic, msgspec.json.encode(request), REQUEST_KEY, partition=0
                    )
                    send_time = time.monotonic()
                for record in (await consumer.getmany(timeout_ms=100)).get(self._partition, ()):
                    if record.key == request.id.encode():
                        return msgspec.json.decode(record.value, type=Reply)
