"""Fetches JSON from a feed, and waits as long as its server asks."""

import asyncio
import codecs
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import structlog
from yarl import URL

from cityahead.errors import CityaheadError
from cityahead.pipeline.recordings.json_documents import decode_json

log = structlog.get_logger(__name__)
REQUEST_TIMEOUT_S = 60
MAX_RESPONSE_BYTES = 64 << 20
MAX_ATTEMPTS, FIRST_BACKOFF_S = 4, 1
MAX_RETRY_AFTER_S = 86_400


class FeedError(CityaheadError):
    """The feed did not answer as its specification says."""


def redact_url(url: URL) -> str:
    """Return `url` without its credentials and query, which may hold a key."""
    return str(url.with_user(None).with_query(None))


def parse_retry_after(text: str | None) -> float | None:
    """Return the seconds to wait by the header Retry-After, which is a number or a date."""
    try:
        if text and text.strip().isdecimal():
            return min(int(text), MAX_RETRY_AFTER_S)
        delay = parsedate_to_datetime(text).replace(tzinfo=UTC) - datetime.now(UTC) if text else None
    except ValueError:
        return None
    return None if delay is None else min(max(0, delay.total_seconds()), MAX_RETRY_AFTER_S)


class FeedClient:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def fetch_json(self, url: URL, value_type: Any = Any) -> Any:
        """Return the response as the msgspec type `value_type`.

        A response with Retry-After is retried without limit, and another transient failure with backoff.
        """
        failure_count = 0
        while True:
            delay_s = None
            try:
                async with self._session.get(
                    url, timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_S)
                ) as response:
                    if response.ok:
                        return await _read_json(response, value_type)
                    cause = f"HTTP {response.status}"
                    if response.status != 429 and response.status < 500:
                        raise FeedError(f"{redact_url(url)}: {cause}")
                    delay_s = parse_retry_after(response.headers.get("Retry-After"))
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = type(error).__name__  # Its message may hold the query.
            if delay_s is None:
                delay_s, failure_count = FIRST_BACKOFF_S * 2**failure_count, failure_count + 1
            if failure_count == MAX_ATTEMPTS:
                raise FeedError(f"{redact_url(url)}: {cause} in {MAX_ATTEMPTS} attempts")
            log.warning("feed request will be retried", url=redact_url(url), cause=cause, delay_s=delay_s)
            await asyncio.sleep(max(delay_s, FIRST_BACKOFF_S))


async def _read_json(response: aiohttp.ClientResponse, value_type: Any) -> Any:
    content = bytearray()
    try:
        async for chunk in response.content.iter_any():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES:
                raise CityaheadError(f"the response is over {MAX_RESPONSE_BYTES >> 20} MiB")
        return decode_json(bytes(content).removeprefix(codecs.BOM_UTF8), value_type)
    except CityaheadError as error:
        raise FeedError(f"{redact_url(response.url)}: {error}") from None
