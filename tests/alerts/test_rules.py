import pytest

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Options
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.alerts.rules import load_rules
from cityahead.pipeline.alerts.stage import AlertStage
from tests.alerts.support import make_rule
from tests.timeseries.support import make_metadata


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"job": "flow"}, "alert rule 1: kind must be one of threshold, anomaly, quality"),
        ({"kind": "anomaly", "name": "n"}, "alert rule 'n': set job and channel"),
        (make_rule("threshold", abov=1), "unknown setting abov; this kind takes name, job, channel"),
        (make_rule("anomaly", job="destination"), "takes job flow or sensor, not 'destination'"),
        (make_rule("anomaly", name="a\nb"), "name takes 1 to 64 letters"),
        (make_rule("threshold"), "set above, below or limits"),
        (make_rule("threshold", above=1, below=0), "either above or below"),
        (make_rule("threshold", above="many"), "above: Expected `float"),
        (make_rule("threshold", above=float("nan")), "finite"),
        (make_rule("threshold", above=1, probability=60), "probability: Expected `float` <= 1"),
        (make_rule("threshold", above=1, within="soon"), "within takes a duration"),
        (make_rule("threshold", above=1, within="90min"), "not a multiple of the step, 1h"),
        (make_rule("threshold", above=1, within="3h"), "longer than the forecasts' horizon, 2h"),
        (make_rule("threshold", above=1, mean_over="100d"), "over 2016 steps"),
        (make_rule("threshold", limits="absent.csv"), "absent.csv does not exist"),
        (make_rule("anomaly", channel="c"), "channel must be one of a, b; got 'c'"),
        (make_rule("quality", stuck_for="1h"), "at least two steps"),
    ],
)
def test_invalid_rule_is_refused_at_start_with_its_cause(rule, expected):
    with pytest.raises(CityaheadError) as error:
        AlertStage(make_metadata("flow"), StateManager(), Options(alert_rules=load_rules([rule])))
    assert expected in str(error.value)


def test_rules_of_one_job_need_distinct_names():
    assert len(load_rules([make_rule("quality"), make_rule("quality", job="sensor")])) == 2
    with pytest.raises(CityaheadError, match="2 rules of flow have this name"):
        load_rules([make_rule("quality")] * 2)


def load_limits(directory, text):
    (path := directory / "limits.csv").write_text(text)
    return load_rules([make_rule("threshold", limits=str(path))])[0].limits


@pytest.mark.parametrize(
    "text", ["entity,limit\n007,1.5\nB,20\nC,\n", "\ufeffCapacity;Station\r\n1,5;007\r\n20;B\r\n"]
)
def test_limits_file_has_an_entity_column_and_one_numeric_column(tmp_path, text):
    assert load_limits(tmp_path, text) == {"007": 1.5, "B": 20}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name,limit\nA,1\n", "must name an entity"),
        ("entity,low,high\nA,1,2\n", "one numeric column, the limit; it has low, high"),
        ("entity,limit\nA,1\nA,2\n", "2 rows for A"),
        ("entity,limit\nA,1\nB,2\nC,many\n", "limit"),
    ],
)
def test_invalid_limits_file_is_refused(tmp_path, text, expected):
    with pytest.raises(CityaheadError, match=expected):
        load_limits(tmp_path, text)
