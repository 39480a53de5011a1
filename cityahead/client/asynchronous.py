"""`AsyncClient`, which `Client` wraps."""

import warnings
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Any

import msgspec

from cityahead.client.encoding import Events, encode_events
from cityahead.client.http import fetch_body
from cityahead.operators.registry import find_job
from cityahead.pipeline.explanations.messages import ExplanationResponse
from cityahead.pipeline.kafka.erase import erase_cards
from cityahead.pipeline.kafka.publish import publish
from cityahead.pipeline.kafka.subscribe import Subscription
from cityahead.pipeline.settings import load_settings


class AsyncClient:
    """Reads and writes a deployment through Kafka and the HTTP API. Each call opens its own connections.

    Args:
        **settings: Such as `brokers`, `prefix`, `api_url` and `api_token`. The others come from
            `cityahead.toml` and `CITYAHEAD_*` variables.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = load_settings(**settings)

    async def subscribe(
        self,
        job: str,
        output: str = "predictions",
        *,
        entity: str | None = None,
        group: str | None = None,
        from_start: bool = False,
        stop_at_end: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Yield committed messages, as the output's type. A record of another type is skipped with a warning.

        Args:
            job: `destination`, `flow`, `sensor` or `motion`.
            output: `predictions`, `explanations`, `scores`, `alerts`, `alert-scores`, `arrivals`,
                `dead-letters` or `bridge.dead-letters`.
            entity: Only the messages of this entity or scene.
            group: Subscribers of one group share the partitions, and resume at least once where it stopped.
            from_start: Without a stored position, start at the oldest retained message instead of at the end.
            stop_at_end: Return at the current end of the topic.
        """
        async with aclosing(
            self.read_batches(job, output, entity, group, from_start, stop_at_end)
        ) as batches:
            async for batch in batches:
                for message in batch:
                    yield message

    async def read_batches(
        self,
        job: str,
        output: str,
        entity: str | None,
        group: str | None,
        from_start: bool,
        stop_at_end: bool,
    ) -> AsyncGenerator[list[Any], None]:
        """As `subscribe`, a list at a time. A group's position passes a list when the next is requested."""
        subscription = Subscription(find_job(job), output, entity, group, from_start, stop_at_end)
        decode = msgspec.json.Decoder(subscription.get_message_type()).decode
        async with aclosing(subscription.read_records(self._settings)) as batches:
            async for records in batches:
                messages = []
                for record in records:
                    try:
                        messages.append(decode(record.value))
                    except ValueError as error:
                        position = f"{record.topic}[{record.partition}] offset {record.offset}"
                        warnings.warn(f"skipped {position}: {error}", stacklevel=1)
                yield messages

    async def publish(self, job: str, events: Events) -> int:
        """Write `events`, which are mappings, to the job's input topic. Return the number of records.

        If any is invalid, none is written. A list of events is one record, such as a frame of a scene.
        """
        spec = find_job(job)
        return await publish(self._settings, spec, [encode_events(spec, events)])

    async def get_forecast(
        self, job: str, entity: str, *, at: datetime | str | None = None, scene: str | None = None
    ) -> Any:
        """Return the latest `Forecast` or `MotionPrediction` of `entity`, or the one of the time `at`."""
        body = await fetch_body(
            self._settings, [job, "entities", entity, "forecast"], {"at": at, "scene": scene}
        )
        return msgspec.json.decode(body, type=find_job(job).prediction)

    async def explain(
        self,
        job: str,
        entity: str,
        *,
        at: datetime | str | None = None,
        channel: str | None = None,
        scene: str | None = None,
    ) -> Any:
        """Return the `Explanation` of a prediction, with its mean `forecast` and its `usual` level.

        With `channel`, the factors are the strongest for that channel.
        """
        query = {"at": at, "channel": channel, "scene": scene}
        body = await fetch_body(self._settings, [job, "entities", entity, "explanation"], query)
        factor: Any = find_job(job).factor
        response_type = msgspec.defstruct(
            "Explanation", [("factors", list[factor])], bases=(ExplanationResponse,)
        )
        return msgspec.json.decode(body, type=response_type)

    async def erase(self, cards: Sequence[str], *, timeout_s: float = 60) -> None:
        """Erase `cards` from the destination job, and return once every task has committed that."""
        await erase_cards(self._settings, cards, timeout_s)
