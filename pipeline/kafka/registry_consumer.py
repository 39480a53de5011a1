"""A consumer that returns Avro, Protobuf and JSON Schema records as JSON."""

import asyncio
from typing import Any

import structlog
from aiokafka import AIOKafkaConsumer

from cityahead.pipeline.codecs.schema_registry import RegistryUnavailableError, SchemaRegistry
from cityahead.pipeline.codecs.transcoder import Transcoder
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
RETRY_DELAY_S = 1


class RegistryConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """While a schema cannot be fetched, `getmany` returns nothing and does not advance: the consumer lags."""

    def __init__(self, settings: Settings, **options: Any) -> None:
        self._transcoder = Transcoder(SchemaRegistry(settings))
        self._renamed_state_topics = {
            topic for name, topic in settings.topics.items() if name.endswith(".state")
        }
        super().__init__(**options)

    async def getmany(self, *partitions: Any, **options: Any) -> Any:
        fetched = await super().getmany(*partitions, **options)
        self._transcoder.expire_unknown_ids()
        pending = [
            record
            for partition, records in fetched.items()
            if not (partition.topic.endswith(".state") or partition.topic in self._renamed_state_topics)
            for record in self._transcoder.convert_records(records)
        ]
        if not pending:
            return fetched
        try:
            await asyncio.to_thread(self._transcoder.load_schemas, pending)
        except RegistryUnavailableError as error:
            log.warning("waiting for the schema registry", error=str(error))
            for partition in fetched.keys() & self.assignment():
                self.seek(partition, fetched[partition][0].offset)
            await asyncio.sleep(RETRY_DELAY_S)
            return {}
        self._transcoder.convert_records(pending)
        return fetched
