"""An invalid file, flag or address gives a one-line error and a non-zero exit status."""

import json
import shutil
import subprocess
import sys

import pytest

from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.destination.taps import commute, taps
from tests.driver import cli, get_cli_error, write_recording
from tests.services.process import find_free_port


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CITYAHEAD_CONNECT_TIMEOUT_MS", "300")
    shutil.copytree(BUNDLED_REPOSITORY / "destination", tmp_path / "repo/destination")
    (tmp_path / "junk.parquet").write_text("not Parquet")
    return write_recording(taps(*commute("Opera", "Central", 3)), tmp_path / "taps.parquet")


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("replay trains taps.parquet --repo repo --out out", "no job 'trains'"),
        ("replay destination absent.csv --repo repo --out out", "absent.csv"),
        ("replay destination junk.parquet --repo repo --out out", "junk.parquet"),
        ("replay destination taps.parquet --out out --version 1", "--repo"),
        ("replay destination taps.parquet --repo empty --out out", "cityahead train destination"),
        ("replay destination taps.parquet --repo repo --out out --version 9", "destination/9"),
        ("replay destination taps.parquet --repo repo --out out --from monday", "--from"),
        ("replay destination taps.parquet --repo repo --out out --explain 7", "--explain"),
        ("replay destination taps.parquet --repo repo --out out --colour", "--colour"),
        ("replay destination taps.parquet --repo repo --out taps.parquet/out", "taps.parquet"),
        ("train destination taps.parquet --repo repo", "6 trips"),
        ("train destination taps.parquet --repo repo --set window=99", "window"),
        ("train destination taps.parquet --repo repo --set windows=20", "window,"),
        ("train destination taps.parquet --repo repo --timezone Mars", "--timezone"),
        ("train destination taps.parquet --repo repo --holidays Narnia", "--holidays"),
        ("train destination taps.parquet --repo repo --until 2001-01-01T00:00Z", "--until"),
        ("train destination --repo repo", "recording"),
        ("promote destination 2 --repo repo", "destination/2"),
        ("publish destination taps.parquet --brokers {closed}", "Kafka"),
        ("subscribe destination --brokers {closed}", "Kafka"),
        ("reset destination --brokers {closed}", "Kafka"),
    ],
)
def test_invalid_usage_gives_a_one_line_error(recording, command, expected_text):
    assert expected_text in get_cli_error(*command.format(closed=f"127.0.0.1:{find_free_port()}").split())


@pytest.mark.parametrize("service", ["Kafka", "Triton"])
def test_a_worker_names_the_service_that_it_cannot_reach(recording, service):
    closed_address = f"127.0.0.1:{find_free_port()}"
    flags = ["--brokers", closed_address, *["--triton", closed_address] * (service == "Triton")]
    result = cli("run", "--repo", "repo", *flags, check=False)
    assert result.status == 1
    assert f"{service} at {closed_address}" in result.err.splitlines()[-1]


def test_flags_override_variables_and_variables_override_the_file(recording, tmp_path, monkeypatch):
    command = ["replay", "destination", recording, "--out", "out"]
    (tmp_path / "cityahead.toml").write_text('repo = "in-file"\n')
    assert "in-file" in get_cli_error(*command)
    monkeypatch.setenv("CITYAHEAD_REPO", "in-variable")
    assert "in-variable" in get_cli_error(*command)
    assert "6 predictions" in cli(*command, "--repo", "repo").out
    (tmp_path / "cityahead.toml").write_text('broker = "x"\n')
    assert "broker" in get_cli_error(*command)


def test_the_schema_describes_the_messages():
    schemas = json.loads(cli("schema", "destination").out)
    assert schemas["input"]["$defs"]["Event"]["required"] == ["card", "time", "station", "action"]
    assert "flip" in schemas["explanations"]["$defs"]["Pattern"]["properties"]


def test_help_does_not_import_numpy_or_faust():
    script = "import sys, cityahead.cli.main; print([m for m in ('numpy', 'faust') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
