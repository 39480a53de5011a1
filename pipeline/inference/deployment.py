"""A model version with its adapter: samples in, predictions and explanations out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.columns import Messages
from cityahead.operators.events import Array
from cityahead.operators.interfaces import Options, SampleBatch, Tensors
from cityahead.operators.messages import DeadLetter, format_rfc3339
from cityahead.operators.metadata import PRETRAINED_VERSION
from cityahead.pipeline.inference.errors import InferenceError, ModelUnavailableError
from cityahead.pipeline.inference.model import Model

MAX_DETAIL_LENGTH = 1000


@dataclass
class PredictionBatch:
    samples: SampleBatch
    """Without those that the model rejected."""
    outputs: Tensors
    """Empty if the model rejected every sample."""
    predictions: Any = ()
    explanations: Messages = ()
    dead_letters: list[DeadLetter] = field(default_factory=list)
    inputs: Tensors | None = None
    """Released once the sampled predictions are explained."""
    fallback: "PredictionBatch | None" = None
    """The pretrained model's predictions for some of the same ids, if there are any."""


def append_model_name(predictions: pa.RecordBatch, version: int) -> pa.RecordBatch:
    """Return `predictions` of `version` with the field `model`."""
    name = "pretrained" if version == PRETRAINED_VERSION else "trained"
    return predictions.append_column("model", pa.repeat(name, len(predictions)))


class Deployment:
    """A deployment without a `sampler` is a shadow: it explains nothing, and never waits for a server."""

    def __init__(self, model: Model, sampler: ExplanationSampler | None) -> None:
        self.metadata, self._model, self._sampler = model.metadata, model, sampler

    async def _run_model(self, samples: Any) -> PredictionBatch:
        """Return the predictions of `samples`, and a dead letter for each that the model rejects."""
        raise NotImplementedError

    async def _build_explanations(self, batch: PredictionBatch, rows: Array) -> Messages:
        raise NotImplementedError

    async def predict_samples(self, samples: SampleBatch | None) -> PredictionBatch | None:
        """Return None if there are no samples, or if this is a shadow that is unavailable."""
        if not samples:
            return None
        try:
            batch = await self._run_model(samples)
        except ModelUnavailableError:
            if self._sampler is None:
                return None
            raise
        if (
            self._sampler
            and len(batch.predictions)
            and len(rows := self._sampler.select_rows(batch.predictions))
        ):
            await self.explain_rows(batch, rows)
        batch.inputs = None
        return batch

    async def explain_rows(self, batch: PredictionBatch, rows: Array) -> None:
        """Set the explanations of `batch` to those of the increasing `rows` of its predictions."""
        try:
            batch.explanations = await self._build_explanations(batch, rows)
        except InferenceError as error:
            source = {"prediction": batch.predictions["id"][int(rows[0])].as_py(), "count": len(rows)}
            detail = f"no explanation: {error}"[:MAX_DETAIL_LENGTH]
            batch.dead_letters.append(DeadLetter("model_rejected", detail, source))

    def _reject_sample(self, samples: SampleBatch, row: int, error: InferenceError) -> DeadLetter:
        [time] = format_rfc3339([samples.times[row]])
        key = None if samples.keys is None else samples.keys[row].encode()
        source: dict[str, str | int] = {"time": time, "version": self.metadata.version}
        return DeadLetter("model_rejected", str(error)[:MAX_DETAIL_LENGTH], source, key)


class ModelDeployment(Deployment):
    """Runs a model that takes one row per sample, through the adapter of its job."""

    def __init__(self, model: Model, options: Options, sampler: ExplanationSampler | None) -> None:
        super().__init__(model, sampler)
        self._adapter = model.job.create_adapter(model.metadata, options)

    async def _run_model(self, samples: SampleBatch) -> PredictionBatch:
        inputs = self._adapter.build_inputs(samples)
        result = await self._model.infer_rows(inputs, best_effort=self._sampler is None)
        batch = PredictionBatch(samples, result.outputs)
        if result.rejected_rows:
            batch.dead_letters += [
                self._reject_sample(samples, *item) for item in result.rejected_rows.items()
            ]
            if not result.outputs:
                return batch
            accepted_rows = np.delete(np.arange(len(samples)), list(result.rejected_rows))
            batch.samples = samples.take(accepted_rows)
            inputs = {name: tensor[accepted_rows] for name, tensor in inputs.items()}
        predictions = self._adapter.build_predictions(batch.samples, inputs, batch.outputs)
        batch.predictions, batch.inputs = append_model_name(predictions, self.metadata.version), inputs
        return batch

    async def _build_explanations(self, batch: PredictionBatch, rows: Array) -> Messages:
        inputs = batch.inputs or self._adapter.build_inputs(batch.samples)
        return await self._adapter.explain_samples(
            batch.samples, inputs, batch.outputs, batch.predictions, rows, self._model.infer
        )
