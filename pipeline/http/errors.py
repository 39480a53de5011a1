"""JSON error responses."""

from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cityahead.errors import CityaheadError


class Error(msgspec.Struct, omit_defaults=True):
    error: str
    parameter: str | None = None
    """The parameter or header that caused the error."""


class RequestError(CityaheadError):
    """Ends a request with the HTTP `status` and an `Error` body."""

    def __init__(
        self,
        status: int,
        message: str,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.headers = status, parameter, headers


def build_json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json"
    )


@web.middleware
async def convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Convert a `RequestError`, and the router's 404 and 405, to a JSON response."""
    try:
        return await handler(request)
    except RequestError as error:
        return build_json_response(Error(str(error), error.parameter), error.status, error.headers)
    except web.HTTPClientError as error:
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path!a}"
        return build_json_response(Error(message), error.status, headers)
