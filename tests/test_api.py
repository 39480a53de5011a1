"""The public Python API, and the wheel that installs it."""

import asyncio
import subprocess
import sys
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

import cityahead
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.driver import simulation, write_recording

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    events = simulation("destination").events.take(slice(6000))
    return write_recording(events, tmp_path_factory.mktemp("api") / "swipes.parquet")


def test_replay_writes_messages_of_the_public_types(recording, tmp_path):
    start = datetime.fromtimestamp(simulation("destination").events["time"][3000] // 1000, UTC)
    summary = cityahead.replay("destination", str(recording), tmp_path, repo=BUNDLED_REPOSITORY, start=start)
    decoder = msgspec.json.Decoder(cityahead.DestinationPrediction)
    predictions = decoder.decode_lines((tmp_path / "predictions.jsonl").read_bytes())
    assert 1000 < len(predictions) == summary.messages["predictions"]
    assert min(datetime.fromisoformat(prediction.time) for prediction in predictions) >= start


def test_replay_runs_inside_an_event_loop(recording, tmp_path):
    async def run_notebook_cell():
        return cityahead.replay("destination", recording, tmp_path, repo=BUNDLED_REPOSITORY, explain="none")

    assert asyncio.run(run_notebook_cell()).messages["predictions"]


def test_trained_version_can_be_replayed(recording, tmp_path):
    result = cityahead.train(
        "destination", recording, repo=tmp_path, minutes=0.02, model_settings={"window": 7}
    )
    assert (result.version, result.is_served, result.metadata.settings["window"]) == (1, True, 7)
    summary = cityahead.replay("destination", recording, tmp_path / "out", repo=tmp_path)
    assert summary.training_period_predictions == summary.messages["predictions"] > 0
    assert not summary.scores


def test_mistake_raises_the_public_error(recording, tmp_path):
    with pytest.raises(cityahead.CityaheadError, match="with an offset"):
        cityahead.replay(
            "destination", recording, tmp_path, repo=BUNDLED_REPOSITORY, start="2027-01-04T08:00"
        )


def test_every_public_name_resolves():
    assert all(getattr(cityahead, name).__name__ == name for name in cityahead.__all__)


def test_wheel_runs_beside_a_users_own_pipeline_module(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory := tmp_path / "site")
    assert [path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"] == ["cityahead"]
    (tmp_path / "operators").mkdir()
    for name in ("pipeline.py", "operators/__init__.py"):
        (tmp_path / name).write_text("raise ImportError")
    script = f"""if True:
        import sys
        sys.path.insert(1, {str(site_directory)!r})
        import cityahead
        assert cityahead.__file__.startswith(sys.path[1])
        from cityahead.cli.main import main
        main()
    """
    subprocess.run(
        [sys.executable, "-c", script, "demo", "--headless", "--out", "out"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "out/motion/predictions.jsonl").stat().st_size
