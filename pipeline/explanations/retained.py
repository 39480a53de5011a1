"""Keeps the newest samples of a job, with the model version that predicted them."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from cityahead.operators.events import Array
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.pipeline.codecs.json_encoder import encode_records
from cityahead.pipeline.explanations.messages import PredictionKey
from cityahead.pipeline.http.errors import RequestError
from cityahead.pipeline.inference.deployment import Deployment, PredictionBatch

HEADER_COLUMNS = ("id", "job", "entity", "time", "scene", "model")
"""What an explanation reads of its prediction."""
MIN_SAMPLE_BYTES = 4096
"""Stands for a sample's Python objects."""


def _measure_bytes(batch: PredictionBatch) -> int:
    """An estimate: the samples of a scene or of a long history share most of their data."""
    samples, arrays = batch.samples, list(batch.outputs.values())
    if isinstance(samples, SeriesSamples):
        blocks = samples.history.blocks
        arrays += [samples.values, samples.covariates, *([blocks[max(blocks)]] if blocks else [])]
    return (
        sum(array.nbytes for array in arrays)
        + MIN_SAMPLE_BYTES * len(samples)
        + getattr(batch.predictions, "nbytes", 0)
    )


@dataclass(frozen=True, slots=True)
class _Entry:
    deployment: Deployment
    batch: PredictionBatch
    times: Array
    scenes: Array | None
    byte_count: int


def find_sample_rows(times: Array, scenes: Array | None, key: PredictionKey) -> list[int]:
    rows = np.flatnonzero(times == parse_epoch_ms(key.time)).tolist()
    return [row for row in rows if scenes is None or scenes[row] == key.scene]


def _select_sample(batch: PredictionBatch, row: int, key: PredictionKey) -> PredictionBatch:
    """Return the sample at `row` of `batch`, with its outputs and predictions."""
    predictions = batch.predictions
    for name, value in (("time", key.time), ("scene", key.scene)):
        if value is not None and len(predictions):
            predictions = predictions.filter(pc.equal(predictions[name], value))
    outputs = {name: tensor[row : row + 1] for name, tensor in batch.outputs.items()}
    return PredictionBatch(batch.samples.take(np.array([row])), outputs, predictions)


async def explain_entity(deployment: Deployment, sample: PredictionBatch, entity: str) -> bytes:
    """Return the explanation message for `entity` in `sample`, a batch of one sample."""
    if (row := pc.index(sample.predictions["entity"], entity).as_py()) < 0:
        raise RequestError(404, f"the retained sample has no prediction for {entity!r}", "entity")
    await deployment.explain_rows(sample, np.array([row]))
    if not len(sample.explanations):
        raise RequestError(409, sample.dead_letters[-1].detail)
    return encode_records(sample.explanations)[0]


class RetainedSamples:
    """Past about `max_bytes` the oldest batches are dropped, but never the newest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._byte_count = max_bytes, 0
        self._entries: deque[_Entry] = deque()

    def add_batch(self, deployment: Deployment, batch: PredictionBatch) -> int:
        """Return the estimated size of `batch` in bytes."""
        headers: Any = batch.predictions
        if len(headers):
            headers = headers.select([name for name in HEADER_COLUMNS if name in headers.schema.names])
        batch = PredictionBatch(batch.samples, batch.outputs, headers)
        entry = _Entry(deployment, batch, batch.samples.times, batch.samples.keys, _measure_bytes(batch))
        self._entries.append(entry)
        self._byte_count += entry.byte_count
        while self._byte_count > self._max_bytes and len(self._entries) > 1:
            self._byte_count -= self._entries.popleft().byte_count
        return entry.byte_count

    def find_sample(self, key: PredictionKey) -> tuple[Deployment, PredictionBatch] | None:
        """Return the newest sample of `key` as a batch of its own."""
        for entry in reversed(self._entries):
            if rows := find_sample_rows(entry.times, entry.scenes, key):
                return entry.deployment, _select_sample(entry.batch, rows[-1], key)
        return None

    def find_oldest_time(self, scene: str | None) -> str | None:
        """Return the start of the retained span of `scene`, or of a job without scenes."""
        for entry in self._entries:
            if len(times := entry.times if entry.scenes is None else entry.times[entry.scenes == scene]):
                return format_rfc3339(times[:1])[0]
        return None

    async def explain_prediction(self, prediction: bytes) -> bytes:
        key = msgspec.json.decode(prediction, type=PredictionKey)
        if found := self.find_sample(key):
            return await explain_entity(*found, key.entity)
        span = f"start at {start}" if (start := self.find_oldest_time(key.scene)) else "are empty"
        raise RequestError(404, f"{key.time} can no longer be explained: the retained inputs {span}", "at")
