"""Runs batches from a recording through the agents, into the files of a directory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.alerts.messages import AlertScore
from cityahead.operators.alerts.totals import AlertTotals, add_alert_scores
from cityahead.operators.columns import convert_to_objects
from cityahead.operators.durations import format_duration
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import Options
from cityahead.operators.messages import DeadLetter, Score
from cityahead.operators.metadata import PRETRAINED_VERSION
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.steps import get_min_history_length
from cityahead.pipeline.app import App
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.inference.loading import is_time_series_job
from cityahead.pipeline.inference.model import Model
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import Outputs, Sink, Source, SourceBatch
from cityahead.pipeline.processor import OUTPUTS, InferenceProcessor
from cityahead.pipeline.recordings.files import replace_atomically
from cityahead.pipeline.recordings.outputs import JsonLinesFile, ParquetFile, get_message_types
from cityahead.pipeline.task import StreamTask
from cityahead.pipeline.training_period import TrainingPeriod

MAX_UNCOMBINED_SCORES = 10_000


class Summary(msgspec.Struct):
    """The content of a replay's `summary.json`."""

    job: str
    version: int
    messages: dict[str, int]
    """Counts by output."""
    dead_letters: dict[str, int]
    """Counts by cause."""
    scores: list[Score]
    alert_scores: dict[str, AlertTotals] = {}
    """By threshold rule."""
    training_period_predictions: int = 0
    """How many predictions lie in the version's training period. `scores` leaves them out."""


class FileSource:
    def __init__(self, batches: Iterable[InputBatch]) -> None:
        self._batches = iter(batches)

    async def read_batch(self, idle_timeout_ms: int | None) -> SourceBatch:
        batch = next(self._batches, None)
        return SourceBatch(batch, "end" if batch is None else "data")


class UnloggedSink:
    """The base of a sink that has no transactions and keeps no state."""

    def is_transaction_full(self) -> bool:
        return False

    async def commit_transaction(
        self, changelog: Mapping[bytes, bytes | None], next_offsets: Mapping[int, int], version: int
    ) -> None:
        pass


class FileSink(UnloggedSink):
    def __init__(self, model: Model, files: dict[str, JsonLinesFile | ParquetFile]) -> None:
        self.summary = Summary(
            model.job.name, model.metadata.version, dict.fromkeys(OUTPUTS, 0), Counter(), []
        )
        self._files, self._training_period = files, TrainingPeriod(model.metadata)

    def buffer_outputs(self, batch: SourceBatch, outputs: Outputs) -> None:
        summary = self.summary
        for name, messages in outputs:
            self._files[name].write(messages)
            summary.messages[name] = summary.messages.get(name, 0) + len(messages)
            if name == "predictions":
                summary.training_period_predictions += self._training_period.count_predictions(messages)
            elif name == "scores":
                summary.scores += [
                    score
                    for score in convert_to_objects(messages, Score)
                    if not (
                        summary.training_period_predictions and self._training_period.is_overlapping(score)
                    )
                ]
            elif name == "alert-scores":
                add_alert_scores(summary.alert_scores, convert_to_objects(messages, AlertScore))
            elif name == "dead-letters":
                for letter in convert_to_objects(messages, DeadLetter):
                    summary.dead_letters[letter.cause] += 1
        if batch.signal == "end" or len(summary.scores) > MAX_UNCOMBINED_SCORES:
            summary.scores = combine_scores(summary.scores)


@contextmanager
def open_file_sink(directory: Path, model: Model, parquet: bool = False) -> Iterator[FileSink]:
    """An earlier replay in `directory` is replaced only once this one is complete."""
    suffix, stale_suffix = ("parquet", "jsonl") if parquet else ("jsonl", "parquet")
    with ExitStack() as stack:
        files: dict[str, JsonLinesFile | ParquetFile] = {}
        for name, message_type in get_message_types(model.job).items():
            file = stack.enter_context(
                stack.enter_context(replace_atomically(directory / f"{name}.{suffix}")).open("wb")
            )
            files[name] = (
                stack.enter_context(closing(ParquetFile(file, message_type)))
                if parquet
                else JsonLinesFile(file)
            )
        yield (sink := FileSink(model, files))
    for name in files:
        (directory / f"{name}.{stale_suffix}").unlink(missing_ok=True)
    (directory / "summary.json").write_bytes(msgspec.json.format(msgspec.json.encode(sink.summary)) + b"\n")


def drop_later_events(batches: Iterable[InputBatch], end_ms: int) -> Iterator[InputBatch]:
    """Yield `batches` without the events that became available at `end_ms` or later."""
    for batch in batches:
        parts = [
            part.take(part.available_time < end_ms) if isinstance(part, EventBatch) else part
            for part in batch.parts
        ]
        if parts := [part for part in parts if len(part)]:
            yield replace(batch, parts=parts)


def require_forecasts(model: Model, summary: Summary) -> None:
    """Raise `CityaheadError` if a whole recording gave the pretrained `model` nothing to forecast."""
    if (
        is_time_series_job(model.job)
        and summary.version == PRETRAINED_VERSION
        and not summary.messages["predictions"]
    ):
        step_ms = model.metadata.step_ms
        raise CityaheadError(
            f"the history is too short: a series needs values in at least {get_min_history_length(step_ms)} "
            f"steps of {format_duration(step_ms)}, and none has"
        )


async def run_replay(
    app: App,
    model: Model,
    source: Source,
    sink: Sink,
    options: Options,
    sampler: ExplanationSampler,
    retained_samples: RetainedSamples | None = None,
) -> None:
    """Run `source` to its end through one task with an empty state."""
    models = Models(model, None)
    processor = InferenceProcessor(
        lambda: models, StateManager(is_logged=False), options, sampler, retained_samples
    )
    await app.run_task(StreamTask(source, processor, sink))
