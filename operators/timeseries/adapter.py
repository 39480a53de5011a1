"""What the adapters of both jobs share: the context as tensors, and the model's quantiles as messages."""

import numpy as np
import pyarrow as pa

from cityahead.operators.ablation import FeatureGroup
from cityahead.operators.events import Array
from cityahead.operators.interfaces import InferenceFunction, Options, Tensors
from cityahead.operators.messages import Explanation
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis
from cityahead.operators.timeseries.factors import build_span_factor, rank_factors
from cityahead.operators.timeseries.forecasts import ForecastBuilder
from cityahead.operators.timeseries.messages import ForecastFactor
from cityahead.operators.timeseries.settings import ForecastSpec, Timeline

FeatureGroups = list[FeatureGroup[ForecastFactor]]


class TimeSeriesAdapter:
    """Reads the version's channels and context length from samples, which may hold more of both."""

    def __init__(self, metadata: ModelMetadata, options: Options) -> None:
        self._job, self._max_attributions = metadata.job, options.max_attributions
        self._builder = ForecastBuilder(metadata, options)
        self.repairer = self._builder.repairer
        self.spec, self.timeline = ForecastSpec.from_metadata(metadata), Timeline(metadata)
        self._model_indices = {name: index for index, name in enumerate(metadata.stations, start=1)}

    def build_inputs(self, samples: SeriesSamples) -> Tensors:
        """Return `values` and `mask` [samples, context_length, entities, channels], and `number`.

        `number` [samples, entities] is the model's index of each entity, or 0 if the model does not know it.
        """
        contexts = self.repairer.repair_contexts(samples)
        values = align_axis(contexts.values, 3, samples.channels, self.spec.channels)
        is_observed = ~np.isnan(values)
        model_indices = np.array([self._model_indices.get(name, 0) for name in samples.entities], np.int64)
        return {
            "values": np.where(is_observed, values, 0),
            "mask": is_observed.view(np.uint8),
            "number": np.tile(model_indices, (len(samples), 1)),
        }

    def build_predictions(self, samples: SeriesSamples, inputs: Tensors, outputs: Tensors) -> pa.RecordBatch:
        """Return a `Forecast` per sample and entity, with the targets that have a value in the context."""
        spec = self.spec
        return self._builder.build_messages(samples, spec.targets, outputs["forecast"], spec.quantile_levels)

    async def ablate_groups(
        self, row: Tensors, step: int, names: list[str], entity: int, infer: InferenceFunction
    ) -> tuple[FeatureGroups, Array]:
        """Return the feature groups of `names[entity]` in `row`, the inputs of the sample at `step`.

        Also return forecasts [1 + groups, targets, quantiles, horizon]: unchanged, then without each group.
        """
        raise NotImplementedError

    async def explain_samples(
        self,
        samples: SeriesSamples,
        inputs: Tensors,
        outputs: Tensors,
        predictions: pa.RecordBatch,
        rows: Array,
        infer: InferenceFunction,
    ) -> list[Explanation]:
        """Return an explanation for each of `rows` of `predictions`."""
        has_series = self._builder.find_series(samples, self.spec.targets)
        sample_rows, entities = np.nonzero(has_series.any(-1))
        explanations = []
        for index in rows.tolist():
            row = {name: tensor[sample_rows[index]] for name, tensor in inputs.items()}
            step, entity = int(samples.steps[sample_rows[index]]), int(entities[index])
            groups, forecasts = await self.ablate_groups(row, step, samples.entities, entity, infer)
            targets = np.flatnonzero(has_series[sample_rows[index], entity])
            channels = [self.spec.targets[target] for target in targets]
            medians = forecasts[:, targets, self.spec.median_index]
            factors = rank_factors(
                [group.factor for group in groups], channels, medians, self._max_attributions
            )
            prediction_id, time = (predictions[name][index].as_py() for name in ("id", "time"))
            explanations.append(
                Explanation(prediction_id, self._job, samples.entities[entity], time, "erasure", factors)
            )
        return explanations

    def _build_span_factor(self, step: int, name: str, span: range, kind: str) -> ForecastFactor:
        """`span` indexes the context of the sample at `step`."""
        length = self.spec.context_length
        return build_span_factor(
            self.timeline, step, name, range(span.start - length, span.stop - length), kind
        )

    def _is_span_removable(self, mask: Array, span: range) -> bool:
        """Return whether `span` of `mask` [context_length, channels] has values but not all of a target's."""
        span_counts, total_counts = mask[span.start : span.stop].sum(0), mask.sum(0)
        is_emptied = (span_counts == total_counts) & (total_counts > 0)
        return bool(span_counts.any() and not is_emptied[self.spec.target_indices].any())
