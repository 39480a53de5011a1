"""Declares an endpoint once, for both the router and the OpenAPI document."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec
from aiohttp import web

from cityahead.pipeline.http.access import AccessPolicy
from cityahead.pipeline.http.errors import RequestError, build_json_response

PATH_PARAMETER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Parameter:
    annotation: Any
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


class Endpoint:
    """A GET endpoint at `path`.

    The docstring of `handler` describes it, and its keyword-only parameters are those of the path and the
    query. It returns, or resolves to, a response or a JSON body. `response_type` documents the body if the
    return annotation does not.
    """

    def __init__(
        self,
        path: str,
        handler: Callable[..., Any],
        response_type: Any = None,
        content_type: str = "application/json",
    ) -> None:
        hints = get_type_hints(handler, include_extras=True)
        self.path, self.handler, self.content_type = path, handler, content_type
        self.response_type = response_type or hints["return"]
        declared = inspect.signature(handler).parameters
        self.parameters = {
            name: Parameter(hints[name], parameter.default)
            for name, parameter in declared.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        self._takes_request, self._is_async = "request" in declared, inspect.iscoroutinefunction(handler)

    def _parse_arguments(self, request: web.Request) -> dict[str, Any]:
        arguments = {}
        for name, text in (*request.match_info.items(), *request.query.items()):
            if name not in self.parameters or name in arguments:
                problem = "repeated" if name in arguments else "unknown"
                name = name.encode(errors="replace").decode()
                raise RequestError(400, f"the parameter {name} is {problem}", name)
            try:
                text.encode()
                arguments[name] = msgspec.convert(text, self.parameters[name].annotation, strict=False)
            except ValueError as error:
                status = 404 if name in request.match_info else 400
                raise RequestError(status, f"{name}={text!a} is invalid: {error}", name) from None
        return arguments

    def create_route(self, access: AccessPolicy) -> web.RouteDef:
        """Return a route that checks `access`, and then the parameters."""

        async def handle_request(request: web.Request) -> web.StreamResponse:
            access.check_request(request)
            arguments = self._parse_arguments(request)
            result = self.handler(request, **arguments) if self._takes_request else self.handler(**arguments)
            if self._is_async:
                result = await result
            return result if isinstance(result, web.StreamResponse) else build_json_response(result)

        # The router's default pattern matches no id that contains a brace.
        return web.get(PATH_PARAMETER.sub(r"{\1:[^/]+}", self.path), handle_request, allow_head=False)
