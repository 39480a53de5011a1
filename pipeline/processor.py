"""What a job with a model does to a batch. It is the same with and without a broker."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.durations import parse_horizon
from cityahead.operators.evaluation import MetricAggregator
from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import Options, RejectedRecord, WindowOutput
from cityahead.operators.messages import DeadLetter
from cityahead.operators.state.store import ChangelogRecord, StateManager
from cityahead.pipeline import metrics
from cityahead.pipeline.alerts.stage import ALERT_STORES, AlertStage
from cityahead.pipeline.batch import InputBatch
from cityahead.pipeline.explanations.retained import RetainedSamples
from cityahead.pipeline.forecast_stage import FORECAST_STORES, ForecastStage
from cityahead.pipeline.inference.deployment import Deployment, PredictionBatch
from cityahead.pipeline.inference.forecast_deployment import create_deployment
from cityahead.pipeline.inference.loading import is_time_series_job
from cityahead.pipeline.inference.versions import (
    FINGERPRINT_KEY,
    Models,
    get_state_fingerprint,
    require_state_fingerprint,
)
from cityahead.pipeline.interfaces import Outputs, Processor, SourceBatch

OUTPUTS = ("predictions", "explanations", "scores", "dead-letters")


@dataclass
class JobBatch:
    """One source batch on its way through the three steps."""

    served: Deployment
    shadow: Deployment | None
    should_close_scores: bool
    windows: list[WindowOutput[Any, Any]] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    predictions: list[tuple[PredictionBatch | None, PredictionBatch | None]] = field(default_factory=list)
    """For each of `windows`, those of the served and the shadow version."""


class InferenceProcessor(Processor):
    """Takes decoded `InputBatch`es. `get_models` is asked once per batch, which keeps those versions."""

    def __init__(
        self,
        get_models: Callable[[], Models],
        state: StateManager,
        options: Options,
        sampler: ExplanationSampler,
        retained_samples: RetainedSamples | None = None,
    ) -> None:
        self._retained_samples = retained_samples
        self._get_models, self._models = get_models, get_models()
        job, metadata = self._models.served.job, self._models.served.metadata
        self._job, self._sampler = job, ExplanationSampler(0) if job.is_aggregated else sampler
        self._window_state = state
        self._evaluation_state = state.split_entries(
            ["pending:", "shadowed:", "unit:open", *ALERT_STORES, *FORECAST_STORES]
        )
        require_state_fingerprint(
            metadata, self._store_once(FINGERPRINT_KEY, get_state_fingerprint(metadata))
        )
        if options.is_start_persistent:
            start_ms = int(self._store_once("since", str(options.prediction_start_ms)))
            options = replace(options, prediction_start_ms=start_ms)
        if options.horizon and is_time_series_job(job):
            options = replace(options, prediction_length=parse_horizon(options.horizon, metadata.step_ms))
        self._options = options
        self.operator = job.create_windows(metadata, state, options)
        self._served_evaluator: Any = job.create_evaluator(metadata, self._evaluation_state, "pending")
        self._shadow_evaluator = job.create_evaluator(metadata, self._evaluation_state, "shadowed")
        self._aggregator = MetricAggregator(
            job.name, job.get_score_span_ms(metadata), self._evaluation_state.open_store("unit")
        )
        self._forecasts = (
            ForecastStage(metadata, self._evaluation_state, options) if is_time_series_job(job) else None
        )
        self._alerts = AlertStage(metadata, self._evaluation_state, options)
        self._deploy_models()
        self.version = metadata.version

    def _store_once(self, key: str, value: str) -> str:
        """Return the value that the task's first run stored under `key`."""
        store = self._window_state.open_store("unit")
        if key not in store.values:
            store.put(key, value.encode())
        return store.values[key].decode()

    def _deploy_models(self) -> None:
        served, shadow = self._models
        self._served = create_deployment(served, self._options, self._sampler)
        self._shadow = create_deployment(shadow, self._options, None) if shadow else None

    def decode_records(self, records: Any) -> InputBatch:
        """Files decode their own records. A subclass for another source overrides this."""
        assert isinstance(records, InputBatch)
        return records

    def should_close_scores(self, batch: SourceBatch) -> bool:
        """Return whether to publish the scores of the current span of event time before it ends."""
        return batch.signal in ("idle", "end")

    def update_windows(self, batch: SourceBatch) -> JobBatch:
        if (models := self._get_models()) is not self._models:
            self._models = models
            self.operator.use_model(models.served.metadata)
            self._deploy_models()
        result = JobBatch(self._served, self._shadow, self.should_close_scores(batch))
        if batch.signal == "data":
            self._apply_input(self.decode_records(batch.records), result)
        elif batch.signal == "idle":
            result.windows += self.operator.flush_windows()
        elif batch.signal == "end":
            result.windows += self.operator.flush_all_windows()
        return result

    def _apply_input(self, batch: InputBatch, result: JobBatch) -> None:
        for part in batch.parts:
            if isinstance(part, RejectedRecord):
                windows = [WindowOutput[Any, Any](rejected=[part])]
            elif isinstance(part, EventBatch):
                metrics.EVENTS.labels(self._job.name).inc(len(part))
                windows = list(self.operator.process_batch(part))
            else:
                windows = list(self.operator.delete_entity(part.key))
            one_per_record = {rejected.record: rejected for window in windows for rejected in window.rejected}
            result.dead_letters += map(batch.build_dead_letter, one_per_record.values())
            result.windows += windows

    def get_idle_timeout_ms(self) -> int | None:
        return self.operator.get_idle_timeout_ms()

    def drain_window_changelog(self) -> list[ChangelogRecord]:
        return self._window_state.drain_changelog() if self._window_state.is_logged else []

    async def run_inference(self, windows: JobBatch) -> JobBatch:
        batch = windows
        for window in batch.windows:
            samples = window.samples
            if samples and self._forecasts and (stride := self._options.forecast_stride) > 1:
                rows = np.flatnonzero(samples.steps % stride == 0)
                samples = samples.take(rows) if len(rows) else None
            served = await batch.served.predict_samples(samples)
            shadow = await batch.shadow.predict_samples(samples) if batch.shadow else None
            batch.predictions.append((served, shadow))
        return batch

    def collect_outputs(self, results: JobBatch) -> Outputs:
        batch, outputs = results, Outputs()
        self.version = batch.served.metadata.version
        if not batch.shadow:
            self._shadow_evaluator.discard_predictions()
        for window, (served, shadow) in zip(batch.windows, batch.predictions, strict=True):
            if self._forecasts and window.labels:
                self._forecasts.revise_batch(self.version, served, window.labels)
            self._evaluate(self._served_evaluator, batch.served, served, window.labels)
            if batch.shadow:
                self._evaluate(self._shadow_evaluator, batch.shadow, shadow, window.labels)
            if self._job.is_aggregated:
                outputs.append(("predictions", self._served_evaluator.take_aggregates()))
            elif served:
                outputs += [("predictions", served.predictions), ("explanations", served.explanations)]
            if served:
                batch.dead_letters += served.dead_letters
                if self._retained_samples and len(served.predictions):
                    self._retained_samples.add_batch(batch.served, served)
            batch.dead_letters += window.dead_letters
            metrics.observe_window(self._job.name, window)
        outputs.append(("scores", self._aggregator.close_spans(include_newest=batch.should_close_scores)))
        outputs.append(("dead-letters", batch.dead_letters))
        return [(name, messages) for name, messages in outputs if len(messages)]

    async def complete_outputs(self, results: JobBatch, outputs: Outputs) -> Outputs:
        served = [served for served, _ in results.predictions]
        return await self._alerts.add_alerts(results.served, results.windows, served, outputs)

    def _evaluate(
        self, evaluator: Any, deployment: Deployment, batch: PredictionBatch | None, labels: Any
    ) -> None:
        if batch and len(batch.predictions):
            evaluator.store_predictions(deployment.metadata, batch.samples, batch.outputs, batch.predictions)
        if labels is not None:
            self._aggregator.add_sums(evaluator.join_labels(labels))

    def drain_evaluation_changelog(self) -> list[ChangelogRecord]:
        if not self._evaluation_state.is_logged:
            return []
        self._aggregator.flush_state()
        return self._evaluation_state.drain_changelog()

    def count_state_entries(self) -> int:
        return len(self._window_state) + len(self._evaluation_state)
