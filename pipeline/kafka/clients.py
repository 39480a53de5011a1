"""Opens Kafka consumers, producers and admin clients from the settings."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.conn import create_conn, get_ip_port_afi
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from cityahead.errors import CityaheadError
from cityahead.pipeline.event_loop import cancel_tasks
from cityahead.pipeline.kafka.oauth import TokenError
from cityahead.pipeline.kafka.patches import FailoverAdminClient, FailoverClient
from cityahead.pipeline.kafka.registry_consumer import RegistryConsumer
from cityahead.pipeline.kafka.security import build_security_options, describe_login_error
from cityahead.pipeline.settings import Settings

MIN_REQUEST_TIMEOUT_MS = 5000
MAX_FETCH_BYTES = 4 * 1024 * 1024
"""Small enough to arrive within the request timeout on a slow link."""
CLOSE_TIMEOUT_S = 3


class KafkaUnavailableError(CityaheadError):
    """Brokers are down or unreachable. A running worker retries, and any other command exits."""


@asynccontextmanager
async def open_consumer(settings: Settings, **options: Any) -> AsyncIterator[Any]:
    """Yield a `read_committed` consumer that raises if an offset is out of range, unless `options` differ."""
    defaults = {
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "auto_offset_reset": "none",
        "fetch_max_bytes": MAX_FETCH_BYTES,
        "fetch_max_wait_ms": 100,  # Other requests queue behind a fetch.
    }
    create_consumer = partial(RegistryConsumer, settings) if settings.schema_registry else AIOKafkaConsumer
    consumer = create_consumer(**await _build_client_options(settings) | defaults | options)
    async with _run_client(consumer.start, consumer.stop, consumer._client, settings):
        yield consumer


@asynccontextmanager
async def open_producer(settings: Settings, transactional_id: str | None = None) -> AsyncIterator[Any]:
    """Yield an idempotent producer. With `transactional_id`, every earlier holder of that id is fenced."""
    producer = AIOKafkaProducer(
        **await _build_client_options(settings),
        enable_idempotence=True,
        transactional_id=transactional_id,
        retry_backoff_ms=20,
    )
    async with _run_client(producer.start, producer.stop, producer.client, settings):
        yield producer


@asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[FailoverAdminClient]:
    """Yield an admin client whose requests fail over to other brokers for `connect_timeout_ms`."""
    admin = FailoverAdminClient(settings.connect_timeout_ms, **await _build_client_options(settings))
    async with _run_client(admin.start, admin.close, admin._client, settings):
        yield admin


@asynccontextmanager
async def _run_client(start: Any, stop: Any, network_client: Any, settings: Settings) -> AsyncIterator[None]:
    FailoverClient.install(network_client, max(MIN_REQUEST_TIMEOUT_MS, settings.connect_timeout_ms // 3))
    try:
        await start()
        yield
    finally:
        # During an outage `stop` hangs or raises, sometimes a stray CancelledError, so it runs in its own
        # task. If it is interrupted, it leaves the connections open.
        for close in (stop, network_client.close):
            await asyncio.gather(asyncio.wait_for(close(), CLOSE_TIMEOUT_S), return_exceptions=True)


async def _build_client_options(settings: Settings) -> dict[str, Any]:
    options = {
        "client_id": "cityahead",
        "request_timeout_ms": max(settings.connect_timeout_ms, 2 * settings.session_timeout_ms),
        **build_security_options(settings),
    }
    return options | {"bootstrap_servers": await _find_responsive_server(settings, options)}


async def _find_responsive_server(settings: Settings, options: dict[str, Any]) -> str:
    """Log in to all bootstrap servers concurrently, and return the first that accepts.

    aiokafka tries them one after another, and only logs why a login failed.
    """

    async def log_in(address: str) -> str:
        host, port, _ = get_ip_port_afi(address)
        connection = await create_conn(host, port, **options)
        try:  # A SASL listener answers ApiVersions without a login, but no other request.
            await connection.send(MetadataRequest([]))
        finally:
            connection.close()
        return address

    logins = [asyncio.create_task(log_in(address.strip())) for address in settings.brokers.split(",")]
    last_error: Exception = TimeoutError()
    try:
        for login in asyncio.as_completed(logins, timeout=settings.connect_timeout_ms / 1000):
            try:
                return await login
            except CityaheadError:
                raise
            except Exception as error:
                if message := describe_login_error(error, settings):
                    raise CityaheadError(message) from None
                last_error = error
    finally:
        await cancel_tasks(logins)
    raise KafkaUnavailableError(f"cannot reach Kafka at {settings.brokers}: {_describe_error(last_error)}")


def _describe_error(error: Exception) -> str:
    if isinstance(error, TokenError):
        return str(error)
    if isinstance(error, KafkaConnectionError | ssl.SSLError | ConnectionResetError):
        return (
            "it closed the connection: kafka_tls, kafka_certificate and sasl_mechanism must fit its listener"
        )
    return f"{str(error) or 'no response'}: check --brokers"
