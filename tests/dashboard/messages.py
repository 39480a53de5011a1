"""Output messages for tests that need no model."""

import json

from cityahead.operators.events import HOUR_MS
from cityahead.operators.messages import format_rfc3339


def format_hour(hour):
    return format_rfc3339([round(hour * HOUR_MS)])[0]


def make_header(entity, hour=0, job="flow"):
    time = format_hour(hour)
    return {"id": f"{entity}@{hour}", "job": job, "entity": entity, "time": time, "version": 1, "coverage": 1}


def encode_forecast(entity, hour, observed=10, forecast=(11, 12), **fields):
    """Return an hourly forecast of the channel `n`, with an interval of 2 either side."""
    series = {
        name: {"n": [value + shift for value in forecast]}
        for name, shift in (("forecast", 0), ("low", -2), ("high", 2))
    }
    message = make_header(entity, hour) | series | {"step": 3600, "observed": {"n": observed}}
    return json.dumps(message | fields).encode()


def encode_alert(alert_id, entity, state, hour=0):
    header = {"id": alert_id, "job": "flow", "entity": entity, "time": format_hour(hour), "state": state}
    return json.dumps(
        header | {"rule": "crowd", "kind": "threshold", "message": f"{entity} is full"}
    ).encode()
