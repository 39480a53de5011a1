"""A blocking client of a Confluent-compatible schema registry."""

import base64
import ssl
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

import msgspec

from cityahead.errors import CityaheadError
from cityahead.pipeline.codecs.wire_format import format_schema_id
from cityahead.pipeline.settings import Settings

REQUEST_TIMEOUT_S = 5
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
_SCHEMA_NOT_FOUND = 40403
_REFUSAL_STATUSES = (409, 422)


class RegistryUnavailableError(CityaheadError):
    """The registry is down, or refuses the credentials. That says nothing about a record."""


class SchemaNotFoundError(CityaheadError):
    pass


class Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class RegisteredSchema(msgspec.Struct):
    schema: str
    schema_type: str | None = msgspec.field(default=None, name="schemaType")
    """AVRO if absent, PROTOBUF or JSON."""
    references: list[Reference] | None = None


class _Registration(msgspec.Struct):
    id: int


class _ErrorResponse(msgspec.Struct):
    error_code: int = 0
    message: str = ""


class SchemaRegistry:
    def __init__(self, settings: Settings) -> None:
        url = urlsplit(settings.schema_registry or "")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise CityaheadError("the setting schema_registry must be a URL with http:// or https://")
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._ssl_context = (
            ssl.create_default_context(cafile=settings.schema_registry_ca) if url.scheme == "https" else None
        )
        username = settings.schema_registry_username or unquote(url.username or "")
        password = settings.schema_registry_password.get_secret_value() or unquote(url.password or "")
        self._authorization = None
        if token := settings.schema_registry_token.get_secret_value().strip():
            self._authorization = f"Bearer {token}"
        elif username:
            self._authorization = f"Basic {base64.b64encode(f'{username}:{password}'.encode()).decode()}"

    def fetch_schema(self, schema_id: bytes) -> RegisteredSchema:
        """Return the schema of an id from `split_frame`."""
        return self._fetch_serialized(
            f"/schemas/{'guids' if schema_id[0] else 'ids'}/{format_schema_id(schema_id)}"
        )

    def fetch_references(self, schema: RegisteredSchema, names: set[str]) -> Iterator[tuple[str, str]]:
        """Yield the name and text of each schema that `schema` needs, after those that it needs in turn.

        `names` are skipped, and grow by those that are yielded.
        """
        for reference in schema.references or ():
            if reference.name not in names:
                names.add(reference.name)
                path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
                referenced = self._fetch_serialized(path, "deleted=true")
                yield from self.fetch_references(referenced, names)
                yield reference.name, referenced.schema

    def register_schema(self, subject: str, schema_type: str, text: str) -> int:
        """Return the id of the schema `text` under `subject`. An incompatible one is a `CityaheadError`."""
        body = msgspec.json.encode({"schemaType": schema_type, "schema": text})
        return int(self._request(f"/subjects/{quote(subject, safe='')}/versions", _Registration, body).id)

    def _fetch_serialized(self, path: str, *parameters: str) -> RegisteredSchema:
        """Only Protobuf has the format `serialized`, a descriptor that needs no compiler."""
        schema: RegisteredSchema = self._request(
            f"{path}?{'&'.join(parameters)}".rstrip("?"), RegisteredSchema
        )
        if schema.schema_type == "PROTOBUF":
            schema = self._request(f"{path}?{'&'.join([*parameters, 'format=serialized'])}", RegisteredSchema)
        return schema

    def _request(self, path: str, response_type: Any, body: bytes | None = None) -> Any:
        request = Request(self._url + path, body, {"Content-Type": _CONTENT_TYPE})
        if self._authorization:  # It is not sent on to the target of a redirect.
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urlopen(request, timeout=REQUEST_TIMEOUT_S, context=self._ssl_context) as response:
                return msgspec.json.decode(response.read(), type=response_type)
        except HTTPError as error:
            raise self._convert_error(path, error) from None
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            raise RegistryUnavailableError(f"schema_registry {self._url} failed: {error}") from None

    def _convert_error(self, path: str, error: HTTPError) -> CityaheadError:
        try:
            response = msgspec.json.decode(error.read(), type=_ErrorResponse)
        except (OSError, HTTPException, msgspec.DecodeError):
            response = _ErrorResponse()
        if response.error_code == _SCHEMA_NOT_FOUND:
            return SchemaNotFoundError("schema_registry has no such schema")
        message = (
            f"schema_registry answered {error.code} for {self._url}{path}: {response.message or error.reason}"
        )
        return (CityaheadError if error.code in _REFUSAL_STATUSES else RegistryUnavailableError)(message)
