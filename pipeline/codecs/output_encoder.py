"""Converts the JSON messages of an output topic to the setting `output_format`."""

import asyncio
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import structlog

from cityahead.errors import CityaheadError
from cityahead.pipeline.codecs.formats import create_writer
from cityahead.pipeline.codecs.schema_registry import RegistryUnavailableError, SchemaRegistry
from cityahead.pipeline.codecs.wire_format import build_prefix
from cityahead.pipeline.health import record_heartbeat
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)
RETRY_DELAY_S = 1
Key = TypeVar("Key")


class OutputEncoder:
    def __init__(self, settings: Settings, topic: str, message_type: Any) -> None:
        if not settings.schema_registry:
            raise CityaheadError(f"output_format={settings.output_format} needs the setting schema_registry")
        self._registry, self._subject = SchemaRegistry(settings), f"{topic}-value"
        self._writer = create_writer(settings.output_format, message_type)
        self._decode = msgspec.json.Decoder(message_type).decode
        self._prefix = b""

    async def register_schema(self, stopping: asyncio.Event) -> None:
        """Wait until the registry has given the schema an id, or `stopping` is set."""
        arguments = self._subject, self._writer.schema_type, self._writer.registered_text
        while not self._prefix and not stopping.is_set():
            try:
                self._prefix = build_prefix(
                    await asyncio.to_thread(self._registry.register_schema, *arguments)
                )
            except RegistryUnavailableError as error:
                log.warning("waiting for the schema registry", error=str(error))
                record_heartbeat()
                await asyncio.sleep(RETRY_DELAY_S)

    def encode_records(self, records: Iterable[tuple[Key, bytes | None]]) -> list[tuple[Key, bytes | None]]:
        """Return the pairs of a key and a JSON value with the value converted."""
        encode = self._writer.encode_message
        return [(key, value and self._prefix + encode(self._decode(value))) for key, value in records]


def create_output_encoder(settings: Settings, topic: str, message_type: Any) -> OutputEncoder | None:
    """Return None for JSON."""
    return None if settings.output_format == "json" else OutputEncoder(settings, topic, message_type)
