"""`diff` and `promote` on versions that remove outputs or change explanations."""

import json
import shutil

import pytest

from cityahead.pipeline.changes import measure_change
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from tests.driver import cli, get_cli_error

TIME = "2027-01-04T08:00:00.000Z"
EFFECTS = {"a": 9, "b": -7, "c": 5, "d": 3, "e": 1}


def write_replay(
    directory, channels=("entries", "exits"), errors=(1, 2, 3), levels=("0.9",), effects=EFFECTS
):
    """Write one prediction with a step and a score for each of `errors`, and its explanation."""
    series = {channel: [5] * len(errors) for channel in channels}
    prediction = {"id": "p", "job": "flow", "time": TIME, "coverage": 1}
    prediction |= dict.fromkeys(("forecast", "low", "high"), series)
    prediction["quantiles"] = {channel: dict.fromkeys(levels, series[channel]) for channel in channels}
    factors = [
        {"kind": "station", "label": label, "effect": 1, "effects": {"entries": 1, "exits": effect}}
        for label, effect in effects.items()
    ]
    score = {"job": "flow", "version": 1, "start": TIME, "end": TIME, "count": 1, "baseline": {}}
    outputs = {
        "predictions": [prediction],
        "explanations": [{"prediction": "p", "job": "flow", "time": TIME, "factors": factors}]
        * bool(factors),
        "scores": [
            score | {"channel": channel, "horizon": horizon, "model": {"mae": error}}
            for channel in channels
            for horizon, error in enumerate(errors, 1)
        ],
    }
    directory.mkdir()
    for name, messages in outputs.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(message) + "\n" for message in messages))
    return directory


def run_diff(tmp_path, *flags, **changes):
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    return cli(
        "diff", write_replay(tmp_path / "a"), write_replay(tmp_path / "b", **changes), *flags, check=False
    )


@pytest.mark.parametrize(
    ("changes", "removed"),
    [
        ({"channels": ["entries"]}, "channel exits"),
        ({"errors": [1, 2]}, "the steps after 2"),
        ({"levels": []}, "quantile 0.9"),
        ({"effects": {}}, "1 explanations"),
    ],
)
def test_diff_needs_force_for_removed_outputs(tmp_path, changes, removed):
    result = run_diff(tmp_path, "--max-changed", 1, "--max-error-rise", 0.01, **changes)
    assert result.status == 1 and f"outputs were removed: {removed} (--force)" in result.out
    assert run_diff(tmp_path, "--max-changed", 1, "--force", **changes).status == 0


def test_diff_compares_errors_at_the_shared_horizons(tmp_path):
    assert "rose by 20.00%" in run_diff(tmp_path, "--max-changed", 1, "--force", errors=[1.2]).out
    assert run_diff(tmp_path, "--max-changed", 1, errors=[1, 2, 3, 9]).status == 0


@pytest.mark.parametrize(
    ("effects", "status"),
    [
        (EFFECTS | {"b": 7}, 1),
        ({"z": 9, "b": -7, "c": 5, "d": 3, "e": 1}, 1),
        (EFFECTS | {"a": 9.01}, 0),
        ({"a": 9, "b": -7, "c": 5, "d": 3, "z": 1.001}, 0),
    ],
)
def test_diff_compares_explanations_apart_from_rounding_and_ties(tmp_path, effects, status):
    result = run_diff(tmp_path, effects=effects)
    assert result.status == status and f"1 explanations in both: {status} changed" in result.out


@pytest.mark.parametrize(
    ("settings", "removed"),
    [({"targets": ["pickups"]}, "channel dropoffs"), ({"horizon": 4}, "steps after 4 of 12")],
)
def test_promote_needs_force_for_removed_outputs(tmp_path, settings, removed):
    for version in ("1", "2"):
        shutil.copytree(BUNDLED_REPOSITORY / "flow" / "1", tmp_path / "flow" / version)
    card = json.loads((path := tmp_path / "flow" / "2" / "card.json").read_text())
    path.write_text(json.dumps(card | {"version": 2, "settings": card["settings"] | settings}))
    assert removed in get_cli_error("promote", "flow", 2, "--repo", tmp_path)
    assert Repository(tmp_path).read_serving("flow").served == 1
    cli("promote", "flow", 2, "--repo", tmp_path, "--force")
    assert Repository(tmp_path).read_serving("flow").served == 2
    cli("promote", "flow", 1, "--repo", tmp_path)


def test_diff_allows_the_rounding_that_calibration_scales_in_an_interval():
    def make_forecast(median, high):
        return {"coverage": 1, "forecast": {"v": [median]}, "low": {"v": [11]}, "high": {"v": [high]}}

    assert measure_change(make_forecast(12, 13), make_forecast(12.01, 13.08), 0).size == 0
    assert measure_change(make_forecast(12, 13), make_forecast(12.08, 13), 0).size > 0.002
    assert measure_change(make_forecast(12, 13), make_forecast(12, 13.2), 0).size > 0.002
