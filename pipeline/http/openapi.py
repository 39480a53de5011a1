"""Generates the OpenAPI document from the endpoints."""

import inspect
from collections.abc import Sequence
from typing import Any, Union, get_args, get_origin

import msgspec

from cityahead.pipeline.http.endpoints import PATH_PARAMETER, Endpoint
from cityahead.pipeline.http.errors import Error

REFERENCE = "#/components/schemas/{name}"
ERROR_DESCRIPTIONS = {
    400: "A parameter is invalid, unknown or missing.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the Host header is not a loopback name.",
    404: "The id is unknown, or the time is outside the retained span.",
    409: "The model or the recording cannot reproduce the prediction.",
    429: "Too many requests. Retry after the seconds in Retry-After.",
    503: "The server is catching up. Retry after the seconds in Retry-After.",
    504: "No worker answered.",
}


def _describe_parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    descriptions = []
    for name, parameter in endpoint.parameters.items():
        # A query cannot express null, so an optional parameter has the schema of its first alternative.
        annotation = parameter.annotation
        schema = msgspec.json.schema(
            get_args(annotation)[0] if get_origin(annotation) is Union else annotation
        )
        if not parameter.is_required and parameter.default is not None:
            schema["default"] = parameter.default
        descriptions.append(
            {
                "name": name,
                "in": "path" if name in PATH_PARAMETER.findall(endpoint.path) else "query",
                "required": parameter.is_required,
                "description": schema.pop("description", ""),
                "schema": schema,
            }
        )
    return descriptions


def _describe_response(description: str, content_type: str, schema: object) -> dict[str, Any]:
    return {"description": description, "content": {content_type: {"schema": schema}}}


def build_document(title: str, version: str, endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document. A tuple as an endpoint's `response_type` lists alternatives."""
    alternatives = [
        types if isinstance(types := endpoint.response_type, tuple) else (types,) for endpoint in endpoints
    ]
    all_types = [Error, *(response_type for types in alternatives for response_type in types)]
    schemas, components = msgspec.json.schema_components(all_types, ref_template=REFERENCE)
    schemas_by_type = dict(zip(all_types, schemas, strict=True))
    errors = {
        str(status): _describe_response(description, "application/json", schemas_by_type[Error])
        for status, description in ERROR_DESCRIPTIONS.items()
    }
    paths = {}
    for endpoint, types in zip(endpoints, alternatives, strict=True):
        options = [schemas_by_type[response_type] for response_type in types]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        operation = {
            "operationId": endpoint.handler.__name__,
            "description": inspect.getdoc(endpoint.handler),
            "parameters": _describe_parameters(endpoint),
            "responses": {"200": _describe_response("OK", endpoint.content_type, schema), **errors},
        }
        paths[endpoint.path] = {"get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
