"""Explains a replay's predictions, by building their windows again from its recording."""

import asyncio
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from cityahead.errors import CityaheadError
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.interfaces import Job
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.codecs.json_encoder import encode_records
from cityahead.pipeline.event_loop import run_coroutine
from cityahead.pipeline.explanations.messages import PredictionKey
from cityahead.pipeline.explanations.retained import RetainedSamples, explain_entity, find_sample_rows
from cityahead.pipeline.http.errors import RequestError
from cityahead.pipeline.inference.deployment import PredictionBatch
from cityahead.pipeline.inference.forecast_deployment import replace_predictions
from cityahead.pipeline.inference.versions import Models
from cityahead.pipeline.interfaces import SourceBatch
from cityahead.pipeline.processor import InferenceProcessor
from cityahead.pipeline.replay_source import open_source, read_source
from cityahead.pipeline.settings import load_settings

MAX_RETAINED_BYTES = 128 * 1024 * 1024


def _get_values(prediction: dict[str, Any]) -> list[float]:
    """Return the numbers by which two runs of one prediction are compared."""
    if "modes" in prediction:
        return [prediction["x"], prediction["y"], *(mode["p"] for mode in prediction["modes"])]
    return [value for _, values in sorted(prediction["forecast"].items()) for value in values]


def _is_same_prediction(first: dict[str, Any], second: dict[str, Any]) -> bool:
    actual, expected = _get_values(first), _get_values(second)
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=1e-3, atol=0.011)


class ReplayExplainer:
    """Takes one request at a time. The samples around the last request are kept for the next."""

    def __init__(self, job: Job, directory: Path) -> None:
        self._job, self._directory = job, directory
        self._samples = RetainedSamples(MAX_RETAINED_BYTES)

    async def explain_prediction(self, prediction: bytes) -> bytes:
        try:  # Reading the recording would block the event loop.
            return await asyncio.to_thread(run_coroutine, self._explain_prediction(prediction))
        except (CityaheadError, OSError) as error:
            raise RequestError(409, f"cannot explain the replay in {self._directory}: {error}") from None

    async def _explain_prediction(self, prediction: bytes) -> bytes:
        key, published = msgspec.json.decode(prediction, type=PredictionKey), msgspec.json.decode(prediction)
        if not self._samples.find_sample(key):
            await self._rebuild_samples(key)
        if found := self._samples.find_sample(key):
            deployment, sample = found
            if (batch := await deployment.predict_samples(sample.samples)) and len(batch.predictions):
                if batch.fallback and published.get("model") == "pretrained":
                    replace_predictions(batch, batch.fallback.predictions)
                rows = batch.predictions.filter(pc.equal(batch.predictions["entity"], key.entity))
                if len(rows) and _is_same_prediction(msgspec.json.decode(encode_records(rows)[0]), published):
                    return await explain_entity(deployment, batch, key.entity)
        raise CityaheadError("its recording or its model has changed, and gives another prediction now")

    async def _rebuild_samples(self, key: PredictionKey) -> None:
        """Apply the recording, without inference, until the sample of `key` is amid the retained ones."""
        source = read_source(self._directory)
        model, batches, options = await open_source(self._job, source, load_settings(**source.settings))
        models, self._samples = Models(model, None), RetainedSamples(MAX_RETAINED_BYTES)
        processor = InferenceProcessor(
            lambda: models, StateManager(is_logged=False), options, ExplanationSampler(0)
        )
        later_bytes = None
        for batch in chain(map(SourceBatch, batches), [SourceBatch(signal="end")]):
            result = processor.update_windows(batch)
            for samples in (window.samples for window in result.windows if window.samples):
                byte_count = self._samples.add_batch(result.served, PredictionBatch(samples, {}))
                if later_bytes is not None:
                    later_bytes += byte_count
                elif find_sample_rows(samples.times, samples.keys, key):
                    later_bytes = byte_count
                if later_bytes and later_bytes + byte_count > MAX_RETAINED_BYTES // 2:
                    return
