"""`replay` from JSON Lines on real recordings: its rate, and its time outside the model beside a floor."""

import asyncio
import dataclasses
import time

import msgspec

from benchmarks.rig import TRAINING_ARGUMENTS, get_trained_repository, recording
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.interfaces import Options
from cityahead.pipeline.app import start_app
from cityahead.pipeline.codecs.event_parser import build_event_type
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.recordings.read import LANES, read_batches, read_columns, read_events
from cityahead.pipeline.replay import FileSource, open_file_sink, run_replay
from tests.driver import load_model

EVENTS = {"mibici": 300_000, "nyc-taxi": 150_000, "beijing-air": 40_000, "ngsim": 8_000}


def _replay(model, path, out, options):
    """CPU seconds in all, and inside the model."""
    inside = 0

    async def timed(tensors):
        nonlocal inside
        start = time.process_time()
        outputs = await model.run(tensors)
        inside += time.process_time() - start
        return outputs

    async def run():
        async with start_app() as app:
            start = time.process_time()
            source = FileSource(read_batches(path, job, job.schema.with_channels(model.metadata.channels)))
            with open_file_sink(out, model) as sink:
                await run_replay(
                    app, dataclasses.replace(model, run=timed), source, sink, options, ExplanationSampler(0)
                )
            return time.process_time() - start

    job = model.job
    return asyncio.run(run()), inside


def _floor(model, path, out):
    """Decoding the input and encoding the predictions, which are built beforehand."""
    decoder = msgspec.json.Decoder(build_event_type(model.job.schema.with_channels(model.metadata.channels)))
    predictions = msgspec.json.Decoder(model.job.prediction).decode_lines(
        (out / "predictions.jsonl").read_bytes()
    )
    lines, encode, start = path.read_bytes(), msgspec.json.Encoder().encode_lines, time.process_time()
    decoder.decode_lines(lines)
    for first in range(0, len(predictions), 1000):
        encode(predictions[first : first + 1000])
    return time.process_time() - start


def plumbing(_brokers, folder, _triton):
    figures = {}
    for name in TRAINING_ARGUMENTS:
        model, path = load_model(*get_trained_repository(name)), folder / f"{name}.jsonl"
        job = model.job
        events = read_events([recording(name)], job, job.schema).take(slice(EVENTS[name]))
        path.write_bytes(msgspec.json.Encoder().encode_lines(to_event_dicts(events)))
        options = Options(lanes=read_columns(recording("ngsim-lanes"), LANES) if name == "ngsim" else None)
        total, inside = _replay(model, path, folder / name, options)
        figures[f"plumbing_{job.name}"] = _floor(model, path, folder / name) / (total - inside)
        figures[f"replay_{job.name}_events_per_cpu_second"] = len(events) / total
    return {"plumbing": min(value for key, value in figures.items() if key.startswith("plumbing")), **figures}
