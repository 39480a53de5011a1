"""Delivers the alerts topics to a webhook at least once: an offset is committed after its delivery."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import aiohttp
import msgspec
import structlog
from aiokafka.errors import KafkaError
from yarl import URL

from cityahead.errors import CityaheadError
from cityahead.operators.alerts.messages import Alert
from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.alerts.webhook import post_alert
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.subscribe import list_topic_partitions
from cityahead.pipeline.kafka.topics import get_partition_counts
from cityahead.pipeline.settings import Settings

log = structlog.get_logger(__name__)


async def find_alert_topics(settings: Settings) -> list[str]:
    """Return the alerts topics that exist, and those of the jobs that have a rule in `settings`."""
    async with clients.open_admin(settings) as admin:
        existing = await get_partition_counts(admin)
    topics = [
        topic
        for job in JOB_NAMES
        if (topic := settings.get_topic(f"{job}.alerts")) in existing
        or any(rule.get("job") == job for rule in settings.alerts)
    ]
    if not topics:
        raise CityaheadError(
            f"there is no topic {settings.prefix}.JOB.alerts: add [[alerts]] rules and start `cityahead run`"
        )
    return topics


def _decode_alert(record: Any) -> Alert | None:
    """Log a record that is no alert, and return None."""
    if (value := record.value or b"").startswith(b"\0"):
        raise CityaheadError(f"{record.topic} holds Avro or Protobuf: set schema_registry")
    try:
        return msgspec.json.decode(value, type=Alert)
    except msgspec.DecodeError as error:
        log.error("not an alert", topic=record.topic, offset=record.offset, cause=str(error))
        return None


async def deliver_alerts(
    settings: Settings, job_names: Sequence[str], url: URL, name: str | None, stop_at_end: bool
) -> None:
    """Continue from the offsets of the consumer group `name`, by default one for `url` alone."""
    topics = [settings.get_topic(f"{job}.alerts") for job in job_names] or await find_alert_topics(settings)
    partitions = await list_topic_partitions(settings, topics)
    group_id = f"{settings.prefix}.notify.{name or blake2b(str(url).encode(), digest_size=8).hexdigest()}"
    async with (
        clients.open_consumer(settings, group_id=group_id, auto_offset_reset="earliest") as consumer,
        aiohttp.ClientSession(trust_env=True) as session,
    ):
        consumer.assign(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        log.info("delivering alerts", topics=topics, host=url.host, group=group_id)
        while not stop_at_end or [p for p, end in end_offsets.items() if await consumer.position(p) < end]:
            for partition, records in (await consumer.getmany(timeout_ms=100)).items():
                for record in records:
                    if alert := _decode_alert(record):
                        await post_alert(session, url, alert)
                    with suppress(KafkaError):  # A later commit covers this offset too.
                        await consumer.commit({partition: record.offset + 1})
