"""Rules for the simulated city, and a harness that feeds `SeriesAlerts` with given forecasts."""

import json
from functools import cache

import numpy as np
import pyarrow as pa

from cityahead.operators.alerts.detector import SeriesSpec
from cityahead.operators.alerts.series import SeriesAlerts
from cityahead.operators.events import HOUR_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.timeseries.batches import SeriesLabels
from cityahead.operators.timeseries.settings import Timeline
from cityahead.pipeline.alerts.rules import load_rules
from tests.driver import restore_state, simulation
from tests.timeseries.support import make_metadata

FIRST_STEP = 500_000
PREDICTION_LENGTH = 4
INTERVAL_DEVIATIONS = 1.2815515655446004
FORECAST_TYPE = pa.map_(pa.string(), pa.list_(pa.float64()))


def make_rule(kind, **fields):
    defaults = {"threshold": {"channel": "a", "within": "1h"}, "anomaly": {"channel": "a"}}.get(kind, {})
    return {"name": kind, "job": "flow", "kind": kind, **defaults, **fields}


def write_settings(directory, rules):
    tables = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in rule.items()) for rule in rules)
    (directory / "cityahead.toml").write_text("".join(f"[[alerts]]\n{table}" for table in tables))


@cache
def get_city_case():
    """Return flow events of four stations, of which one fails, the first predicted time, and rules."""
    city = simulation("flow")
    events, start_ms = city.events, city.live_from
    stations = sorted(set(events["station"]))[:4]
    has_failed = (events["station"] == stations[0]) & (events["time"] > start_ms + 3 * HOUR_MS)
    is_in_period = np.abs(events["time"] - start_ms) < 24 * HOUR_MS
    events = events.take(np.isin(events["station"], stations) & is_in_period & ~has_failed)
    limit = float(np.quantile(events["pickups"], 0.9))
    rules = [
        make_rule("threshold", name="crowding", channel="pickups", above=limit),
        make_rule("threshold", name="mean", channel="pickups", above=limit * 0.8, mean_over="3h"),
        make_rule("anomaly", channel="dropoffs", deviations=1),
        make_rule("quality"),
    ]
    return events, start_ms, rules


class SeriesHarness:
    """Hourly steps of the channel `a`. The operator is restored from its changelog before every step."""

    def __init__(self, *rules, forecast_stride=1):
        self.rules, self.alerts, self.scores, self.changelog = rules, [], [], {}
        self.step = FIRST_STEP
        self._spec = SeriesSpec(rules[0]["job"], HOUR_MS, PREDICTION_LENGTH, forecast_stride)

    def close_step(self, values, medians=None, deviation=10):
        """`values` and `medians` are by entity, or one value for the entity `x`. Forecasts are normal."""
        values, medians = (arg if isinstance(arg, dict) else {"x": arg} for arg in (values, medians))
        entities = sorted(values)
        labels = SeriesLabels(
            np.array([self.step]), entities, ["a"], np.array([[[values[name]] for name in entities]], "f4")
        )
        rows = {
            name: np.full(PREDICTION_LENGTH, row, float) for name, row in medians.items() if row is not None
        }
        columns = {"entity": list(rows), "time": format_rfc3339([self.step * HOUR_MS] * len(rows))}
        for field, sign in (("low", -1), ("forecast", 0), ("high", 1)):
            shift = sign * INTERVAL_DEVIATIONS * deviation
            columns[field] = pa.array([[("a", row + shift)] for row in rows.values()], FORECAST_TYPE)
        state = restore_state(self.changelog)
        operator = SeriesAlerts(load_rules(self.rules), self._spec, Timeline(make_metadata("flow")), state)
        output = operator.process_window(None, pa.record_batch(columns), labels)
        self.changelog |= state.drain_changelog()
        self.alerts += output.alerts
        self.scores += output.scores
        self.step += 1
        return self

    def close_steps(self, values, medians):
        for pair in zip(values, medians, strict=True):
            self.close_step(*pair)
        return self

    @property
    def changes(self):
        """The step number and the state of each alert."""
        return [(parse_epoch_ms(alert.time) // HOUR_MS - FIRST_STEP, alert.state) for alert in self.alerts]
