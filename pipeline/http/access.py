"""Who may call the API: anyone with the bearer token, or without one, only this machine."""

import hmac
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web

from cityahead.errors import CityaheadError
from cityahead.pipeline.http.errors import RequestError

MIN_TOKEN_LENGTH = 16


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(64)
def _is_loopback_header(host_header: str) -> bool:
    try:
        return _is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


class AccessPolicy:
    """Raises `CityaheadError` if `token` is too weak, or is empty while `host` is not a loopback address."""

    def __init__(self, host: str, token: str) -> None:
        token = token.strip()  # A secret that was read from a file may end with a newline.
        if not token and not _is_loopback(host):
            raise CityaheadError(
                f"--host {host} is not a loopback address, so it requires a token: "
                "set CITYAHEAD_API_TOKEN, for example to the output of `openssl rand -hex 24`"
            )
        if token and not (len(token) >= MIN_TOKEN_LENGTH and token.isascii() and token.isprintable()):
            raise CityaheadError(
                f"setting api_token: it must have at least {MIN_TOKEN_LENGTH} ASCII characters"
            )
        self._token = token.encode()

    def check_request(self, request: web.Request) -> None:
        """Raise `RequestError` unless `request` is allowed."""
        if self._token:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            is_valid = hmac.compare_digest(token.encode(errors="replace"), self._token)
            if scheme.lower() != "bearer" or not is_valid:
                message = "send the setting api_token in the header `Authorization: Bearer TOKEN`"
                raise RequestError(401, message, "Authorization", {"WWW-Authenticate": "Bearer"})
        # Prevents DNS rebinding: another site could resolve its name to 127.0.0.1 and call the API.
        elif not _is_loopback_header(request.host):
            raise RequestError(403, "use the host localhost or 127.0.0.1, or set api_token", "Host")
