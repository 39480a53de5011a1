import time
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from cityahead.cli.options import Brokers, Prefix, run_async
from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job

FeedFormat = StrEnum("FeedFormat", "gbfs sensorthings")
DEFAULT_HISTORY_DAYS = 7


def _parse_duration_ms(text: str, flag: str) -> int:
    from cityahead.operators.durations import parse_duration

    if not (duration_ms := parse_duration(text)):
        raise CityaheadError(f"{flag} takes a duration such as 30s, 5min or 1h, not {text!r}")
    return duration_ms


def poll(
    kind: Annotated[FeedFormat, Argument(metavar="FORMAT", help=" | ".join(FeedFormat))],
    url: Annotated[str, Argument(metavar="URL", help="gbfs.json, or the root of a SensorThings service.")],
    interval: Annotated[
        str, Option(help="The time between polls, unless the feed's ttl is longer.")
    ] = "1min",
    once: Annotated[bool, Option("--once", help="Poll once and exit.")] = False,
    since: Annotated[
        str | None, Option("--from", metavar="TIME", help="Where SensorThings starts; by default 7 days ago.")
    ] = None,
    lookback: Annotated[str, Option(help="How late a SensorThings Observation may arrive.")] = "1h",
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Follow a public feed into the sensor topic, exactly once."""
    from yarl import URL

    from cityahead.operators.events import DAY_MS, SECOND_MS
    from cityahead.pipeline.feeds.gbfs import GbfsFeed
    from cityahead.pipeline.feeds.poller import Poller
    from cityahead.pipeline.feeds.sensorthings import SensorThingsFeed
    from cityahead.pipeline.logs import configure_logs
    from cityahead.pipeline.options import parse_time
    from cityahead.pipeline.settings import load_settings

    try:
        address = URL(url)
    except ValueError as error:
        raise CityaheadError(f"URL is not valid: {error}") from None
    if address.scheme not in ("http", "https") or not address.host:
        raise CityaheadError("URL must start with http:// or https://, and name a host")
    start_ms = parse_time(since, "--from") or int(time.time() * SECOND_MS) - DEFAULT_HISTORY_DAYS * DAY_MS
    lookback_ms, interval_ms = (
        _parse_duration_ms(lookback, "--lookback"),
        _parse_duration_ms(interval, "--interval"),
    )
    settings = load_settings(brokers=brokers, prefix=prefix)
    configure_logs(settings.log_level)
    feed = GbfsFeed(address) if kind == "gbfs" else SensorThingsFeed(address, start_ms, lookback_ms)
    poller = Poller(feed, settings, None if once else interval_ms / SECOND_MS)
    run_async(poller.run())
    print(f"{poller.reading_count:,} readings to {settings.get_topic(find_job('sensor').topic)}")
