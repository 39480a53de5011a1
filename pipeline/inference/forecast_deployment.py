"""The deployments of the time series jobs."""

import asyncio
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.columns import Messages
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.interfaces import Options, Tensors
from cityahead.operators.metadata import PRETRAINED_VERSION
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.operators.timeseries.pretrained_adapter import PretrainedAdapter
from cityahead.pipeline.inference.deployment import (
    Deployment,
    ModelDeployment,
    PredictionBatch,
    append_model_name,
)
from cityahead.pipeline.inference.errors import InferenceError
from cityahead.pipeline.inference.loading import is_time_series_job
from cityahead.pipeline.inference.model import Model

LITTLE_HISTORY_MS = 14 * DAY_MS


class PretrainedDeployment(Deployment):
    """Runs the pretrained time series model. It has no `outputs`."""

    def __init__(
        self,
        model: Model,
        options: Options,
        sampler: ExplanationSampler | None,
        max_value_count: float = math.inf,
    ) -> None:
        """An entity that has values in more than `max_value_count` steps gets no prediction."""
        super().__init__(model, sampler)
        self._adapter = PretrainedAdapter(model.metadata, options, max_value_count)

    async def _infer(self, inputs: Tensors) -> Tensors:
        await asyncio.sleep(0)  # A model in process runs inline, and a step may take seconds of requests.
        result = await self._model.infer_rows(inputs)
        for error in result.rejected_rows.values():
            raise error
        return result.outputs

    async def _run_model(self, samples: SeriesSamples) -> PredictionBatch:
        batch, quantiles = PredictionBatch(samples, {}), {}
        for index in range(len(samples)):
            try:
                quantiles[index] = await self._adapter.predict_sample(samples, index, self._infer)
            except InferenceError as error:
                batch.dead_letters.append(self._reject_sample(samples, index, error))
        if quantiles:
            batch.samples = accepted = samples.take(np.array(list(quantiles)))
            predictions = self._adapter.build_predictions(accepted, np.stack(list(quantiles.values())))
            batch.predictions = append_model_name(predictions, PRETRAINED_VERSION)
        return batch

    async def _build_explanations(self, batch: PredictionBatch, rows: Array) -> Messages:
        assert isinstance(batch.samples, SeriesSamples)
        return await self._adapter.explain_predictions(
            batch.samples, batch.predictions.take(rows), self._infer
        )


class FallbackDeployment(ModelDeployment):
    """A trained version, with the pretrained model's forecasts for the entities that it was not trained on.

    Those are made while an entity has at most `LITTLE_HISTORY_MS` of values.
    """

    def __init__(self, model: Model, fallback: Model, options: Options, sampler: ExplanationSampler) -> None:
        super().__init__(model, options, sampler)
        max_value_count = LITTLE_HISTORY_MS // model.metadata.step_ms
        self._fallback = PretrainedDeployment(fallback, options, sampler, max_value_count)
        self._known_entities = set(model.metadata.stations)

    async def _run_model(self, samples: Any) -> PredictionBatch:
        batch = await super()._run_model(samples)
        if len(batch.predictions) and (names := sorted(set(samples.entities) - self._known_entities)):
            assert isinstance(batch.samples, SeriesSamples)
            fallback = await self._fallback.predict_samples(batch.samples.select_entities(names))
            batch.fallback = fallback if fallback and len(fallback.predictions) else None
        return batch

    async def _build_explanations(self, batch: PredictionBatch, rows: Array) -> Messages:
        explanations = await super()._build_explanations(batch, rows)
        rows = rows[pc.equal(batch.predictions["model"].take(rows), "pretrained").to_numpy(False)]
        return _replace_explanations(explanations, await self._fallback._build_explanations(batch, rows))


def _replace_explanations(explanations: Any, replacements: Any) -> Messages:
    by_id = {explanation.prediction: explanation for explanation in replacements}
    return [by_id.get(explanation.prediction, explanation) for explanation in explanations]


def replace_predictions(batch: PredictionBatch, selected: pa.RecordBatch) -> None:
    """Replace the predictions of `batch` that have the ids of `selected`, some rows of its `fallback`."""
    assert batch.fallback
    both = pa.Table.from_batches([selected, batch.predictions])
    first_rows = pc.index_in(batch.predictions["id"], both["id"])
    [batch.predictions] = both.take(first_rows).combine_chunks().to_batches()
    explanations: Any = batch.fallback.explanations
    selected_ids = set(selected["id"].to_pylist()) if explanations else set()
    replacements = [explanation for explanation in explanations if explanation.prediction in selected_ids]
    batch.explanations = _replace_explanations(batch.explanations, replacements)


def create_deployment(model: Model, options: Options, sampler: ExplanationSampler | None) -> Deployment:
    """Return the deployment for the job and the version of `model`. Without a `sampler` it is a shadow."""
    if is_time_series_job(model.job) and model.metadata.version == PRETRAINED_VERSION:
        return PretrainedDeployment(model, options, sampler)
    if model.fallback and sampler:
        return FallbackDeployment(model, model.fallback, options, sampler)
    return ModelDeployment(model, options, sampler)
