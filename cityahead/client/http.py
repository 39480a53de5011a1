"""Requests to the HTTP API."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from cityahead.errors import CityaheadError
from cityahead.pipeline.http.errors import Error
from cityahead.pipeline.settings import Settings

TIMEOUT_S = 60


class ApiError(CityaheadError):
    """The HTTP API answered with the error `status`. 429 and 503 are worth a retry."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def fetch_body(
    settings: Settings, segments: Sequence[str], query: Mapping[str, str | datetime | None]
) -> bytes:
    """Return the response to a GET of the unencoded path `segments` under /api/v1."""
    path = "/".join(quote(segment, safe="") for segment in segments)
    parameters = {
        name: value.isoformat() if isinstance(value, datetime) else value
        for name, value in query.items()
        if value is not None
    }
    token = settings.api_token.get_secret_value().strip()
    try:
        # `encoded` keeps yarl from resolving an id such as "..".
        url = URL(f"{settings.api_url.rstrip('/')}/api/v1/{path}?{urlencode(parameters)}", encoded=True)
        async with aiohttp.request(
            "GET",
            url,
            headers={"Authorization": f"Bearer {token}"} if token else None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(TIMEOUT_S),
        ) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise CityaheadError(
            f"cannot reach the HTTP API at {settings.api_url} ({type(error).__name__}): "
            "start `cityahead dashboard`, or set api_url"
        ) from None
    if response.status == 200:
        return body
    try:
        message = msgspec.json.decode(body, type=Error).error
    except msgspec.DecodeError:
        message = f"{settings.api_url} answered with HTTP {response.status}"
    raise ApiError(response.status, message)
