"""Runs a job without a broker, and the command line in this process."""

import asyncio
import contextlib
import io
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import msgspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from cityahead.cli.main import main
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.interfaces import Options
from cityahead.operators.registry import find_job
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.codecs.json_encoder import encode_lines
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.processor import OUTPUTS, InferenceProcessor
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.outputs import get_message_types

CITYAHEAD = Path(sys.executable).with_name("cityahead")
CRASH = "crash"
"""In a list of steps: commit, lose all memory, and restore from the committed records."""
FLUSH = "flush"
"""In a list of steps: the stream goes quiet."""


def load_model(job, repo=BUNDLED_REPOSITORY, version=1):
    return asyncio.run(Model.load(find_job(job), version, Repository(repo), OnnxRuntimeBackend()))


load_bundled_model = cache(load_model)


@cache
def simulation(job):
    return find_job(job).simulate("demo")


@dataclass
class Output:
    predictions: list = field(default_factory=list)
    explanations: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    dead_letters: list = field(default_factory=list)
    alerts: list = field(default_factory=list)
    alert_scores: list = field(default_factory=list)

    def get_messages_by_output(self):
        return {name: getattr(self, name.replace("-", "_")) for name in OUTPUTS}


def restore_state(changelog):
    """Return the state that a compacted changelog, a dict of record keys to values, holds."""
    state = StateManager()
    for key, value in changelog.items():
        state.restore_record(key, value)
    return state


def get_entries(changelog, store_name):
    """Return one store's entries from a compacted changelog."""
    return restore_state(changelog).take_entries(store_name)


def run_operator(model, steps, **arguments):
    return asyncio.run(run_steps(model, steps, **arguments))


async def run_steps(model, steps, explain=0.0, flush=True, changelog=None, shadow=None, **options):
    """Pass `steps` through a processor, and return its output as a subscriber decodes it.

    A step is an `EventBatch`, an `InputBatch`, CRASH, FLUSH, or a `Model` that is promoted.
    `changelog` is a compacted state topic, which is restored first and updated in place.
    """
    output, changelog = Output(), {} if changelog is None else changelog
    models, types = Models(model, shadow), get_message_types(model.job)

    def start_processor():
        state, sampler = restore_state(changelog), ExplanationSampler(explain)
        return InferenceProcessor(lambda: models, state, Options(**options), sampler)

    async def process_batch(batch, close_scores=False):
        windows = processor.update_windows(batch)
        windows.should_close_scores |= close_scores
        records = processor.drain_window_changelog()
        results = await processor.run_inference(windows)
        for name, messages in await processor.complete_outputs(results, processor.collect_outputs(results)):
            decoded = msgspec.json.Decoder(types[name]).decode_lines(encode_lines(messages))
            getattr(output, name.replace("-", "_")).extend(decoded)
        for key, value in [*records, *processor.drain_evaluation_changelog()]:
            changelog[key] = value
            if value is None:
                del changelog[key]

    processor = start_processor()
    for step in steps:
        if step is CRASH:
            processor = start_processor()
        elif step is FLUSH:
            await process_batch(SourceBatch(signal="idle"))
        elif isinstance(step, Model):
            models = Models(step, None)
        else:
            for batch in [step] if isinstance(step, InputBatch) else split_into_batches(step, "test"):
                await process_batch(SourceBatch(batch))
    await process_batch(SourceBatch(signal="end" if flush else "stop"), close_scores=True)
    return output


def assert_close(found, expected, tolerance=2e-3, where="message"):
    """Compares messages, or anything made of lists and dicts, with numbers equal to rounding."""
    found, expected = (
        msgspec.to_builtins(x) if isinstance(x, msgspec.Struct) else x for x in (found, expected)
    )
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_close(found[key], expected[key], tolerance, f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, tolerance, f"{where}[{index}]")
    elif found != expected:
        assert isinstance(expected, float), f"{where}: {found!r} != {expected!r}"
        assert found == pytest.approx(expected, abs=tolerance, rel=1e-6), where


def get_score_totals(scores):
    return [(s.version, s.channel, s.horizon, s.count, s.model, s.baseline) for s in combine_scores(scores)]


def write_recording(events, path):
    columns = {name: pa.array(column, from_pandas=True) for name, column in events.columns.items()}
    for name in columns.keys() & {"time", "issued"}:
        columns[name] = pa.array(events[name], pa.timestamp("ms", "UTC"), mask=events[name] < 0)
    pa.parquet.write_table(pa.table(columns), path)
    return path


def read_jsonl(path):
    return msgspec.json.Decoder().decode_lines(path.read_bytes())


@dataclass
class Result:
    status: int
    out: str
    err: str


def cli(*words, check=True):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["cityahead", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    result = Result(stop.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())
    assert not (check and result.status), result.err
    return result


def get_cli_error(*words):
    """The one line with which a command fails."""
    result = cli(*words, check=False)
    assert result.status != 0
    [line] = result.err.splitlines()
    return line
