"""A stand-in for a Confluent-compatible schema registry, which has no package to install."""

import json
import uuid
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from tests.services.json_server import serve_json


class RegistryState:
    def __init__(self):
        self.url, self.authorization = None, None
        self.is_available = True
        self.refused_count = 0
        self.schemas, self.subjects = [], {}

    def respond(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if not self.is_available or self.authorization not in (None, request.headers.get("Authorization")):
            self.refused_count += 1
            return 401 if self.is_available else 503, {}, {"error_code": 401, "message": "refused"}
        match [unquote(part) for part in urlsplit(request.path).path.strip("/").split("/")]:
            case ["subjects", subject] | ["subjects", subject, "versions"] if body:
                return 200, {}, self._register_schema(subject, json.loads(body))
            case ["subjects", subject, "versions", version]:
                return 200, {}, self.subjects[subject][int(version) - 1]
            case ["schemas", "ids" | "guids", schema_id]:
                for entry in (entry for versions in self.subjects.values() for entry in versions):
                    if schema_id in (str(entry["id"]), entry["guid"]):
                        return 200, {}, entry
                return 404, {}, {"error_code": 40403, "message": "Schema not found"}
        return 404, {}, {"error_code": 404, "message": "Not found"}

    def _register_schema(self, subject, schema):
        self.schemas += [schema] * (schema not in self.schemas)
        number, versions = self.schemas.index(schema) + 1, self.subjects.setdefault(subject, [])
        if number not in [entry["id"] for entry in versions]:
            identity = {"id": number, "guid": str(uuid.UUID(int=number)), "subject": subject}
            versions.append(schema | identity | {"version": len(versions) + 1})
        return next(entry for entry in versions if entry["id"] == number)


@contextmanager
def serve_registry(ssl_context=None):
    state = RegistryState()
    with serve_json(state.respond, ssl_context) as state.url:
        yield state
