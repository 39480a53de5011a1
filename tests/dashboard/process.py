"""Runs a command that serves the dashboard as a subprocess."""

import json
import re
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import quote, urlencode

from tests.driver import CITYAHEAD
from tests.services.process import Process


class DashboardProcess:
    def __init__(self, process):
        self.process = process
        match = process.wait_until(
            lambda: re.search(r"http://[\d.]+:(\d+)/", process.output()), "the address"
        )
        self.port, self.url = int(match[1]), match[0]

    def send_request(self, path, **headers):
        """Send a GET request for `path` with `headers`, and return the status and the body."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            result = response.status, response.read()
        connection.close()
        return result

    def get_response(self, *segments, **query):
        """Return the status and the JSON body for the unencoded `segments` of a path under /api/v1."""
        path = "/".join(quote(segment, safe="") for segment in segments)
        status, body = self.send_request(f"/api/v1/{path}?{urlencode(query)}")
        return status, json.loads(body)

    def get_json(self, *segments, **query):
        status, body = self.get_response(*segments, **query)
        assert status == 200, body
        return body

    def get_job(self, name):
        return next(job for job in self.get_json("status")["jobs"] if job["name"] == name)

    def wait_until_ready(self):
        self.wait_until(lambda: self.send_request("/readyz")[0] == 200, "the server to catch up")

    def wait_until(self, condition, description):
        return self.process.wait_until(condition, description)


@contextmanager
def start_dashboard(directory, *arguments):
    process = Process([CITYAHEAD, *arguments, "--port", 0], directory / "dashboard.log")
    try:
        yield DashboardProcess(process)
    finally:
        process.kill()
