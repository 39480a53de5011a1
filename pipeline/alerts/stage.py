"""Adds alerts to the outputs of a job's task, in the transaction of the predictions that raise them."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import structlog
from prometheus_client import Counter

from cityahead.operators.alerts.conflicts import ConflictAlerts
from cityahead.operators.alerts.detector import SeriesSpec
from cityahead.operators.alerts.episodes import EPISODE_STORE, AlertOutput
from cityahead.operators.alerts.rules import ConflictRule, Rule
from cityahead.operators.alerts.series import SeriesAlerts
from cityahead.operators.alerts.tables import TABLE_STORE
from cityahead.operators.interfaces import Options, WindowOutput
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.settings import ForecastSpec, Timeline
from cityahead.pipeline import metrics
from cityahead.pipeline.inference.deployment import Deployment, PredictionBatch
from cityahead.pipeline.interfaces import Outputs

log = structlog.get_logger(__name__)
ALERT_STORES = [f"{EPISODE_STORE}:", f"{TABLE_STORE}:"]
"""Prefixes of the evaluation state."""
ALERTS = Counter("cityahead_alerts_total", "Alert messages", ["city_job", "rule", "state"])
OUTCOMES = Counter(
    "cityahead_alert_outcomes_total", "Hits, false alarms and misses", ["city_job", "rule", "outcome"]
)
LEAD_TIME = Counter(
    "cityahead_alert_lead_seconds_total", "Summed lead time of the hits", ["city_job", "rule"]
)


class AlertOperator(Protocol):
    def process_window(self, samples: Any, predictions: Any, labels: Any, /) -> AlertOutput:
        """Take a window's accepted samples, their published predictions and its labels. Any may be None."""


class AlertStage:
    """Does nothing for a job without rules."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        """Raise `CityaheadError` if a rule of the job does not fit the model version."""
        self._job, self._is_live = metadata.job, state.is_logged
        rules = [rule for rule in options.alert_rules if rule.job == metadata.job]
        self._operator = _create_operator(rules, metadata, state, options) if rules else None
        self._unchecked_rules = [rule for rule in rules if rule.kind != "conflict"]

    async def add_alerts(
        self,
        deployment: Deployment,
        windows: Sequence[WindowOutput[Any, Any]],
        batches: Sequence[PredictionBatch | None],
        outputs: Outputs,
    ) -> Outputs:
        """Return `outputs` with the alerts of `windows`, whose published predictions are in `batches`."""
        if self._operator is None:
            return outputs
        outputs = [(name, messages) for name, messages in outputs if name != "explanations"]
        for window, batch in zip(windows, batches, strict=True):
            if self._unchecked_rules and window.labels:
                self._check_channels(window.labels.channels)
            samples, predictions = (batch.samples, batch.predictions) if batch else (None, None)
            result = self._operator.process_window(samples, predictions, window.labels)
            if batch:
                outputs += await self._explain_alerts(deployment, batch, result.explained_ids)
            outputs += [("alerts", result.alerts), ("alert-scores", result.scores)]
            self._count_messages(result)
        return [(name, messages) for name, messages in outputs if len(messages)]

    def _check_channels(self, channels: list[str]) -> None:
        """The pretrained model learns its channels from the input, and a live stream may yet add one."""
        for rule in self._unchecked_rules:
            if error := rule.check_channel(channels):
                if not self._is_live:
                    raise error
                log.warning("alert rule has no input yet", job=self._job, cause=str(error))
        self._unchecked_rules = []

    async def _explain_alerts(
        self, deployment: Deployment, batch: PredictionBatch, prediction_ids: list[str]
    ) -> Outputs:
        """Return the explanations of `batch`, in the order of its predictions, with `prediction_ids`."""
        explanations: Any = batch.explanations
        explained_ids, dead_letter_count = {e.prediction for e in explanations}, len(batch.dead_letters)
        if not explained_ids.issuperset(prediction_ids):
            is_explained = pc.is_in(batch.predictions["id"], pa.array([*explained_ids, *prediction_ids]))
            await deployment.explain_rows(batch, np.flatnonzero(is_explained))
        dead_letters = batch.dead_letters[dead_letter_count:]
        for dead_letter in dead_letters:
            metrics.DEAD_LETTERS.labels(self._job, dead_letter.cause).inc()
        return [("explanations", batch.explanations), ("dead-letters", dead_letters)]

    def _count_messages(self, result: AlertOutput) -> None:
        for alert in result.alerts:
            ALERTS.labels(self._job, alert.rule, alert.state).inc()
        for score in result.scores:
            OUTCOMES.labels(self._job, score.rule, score.outcome).inc()
            LEAD_TIME.labels(self._job, score.rule).inc(score.lead_time or 0)


def _create_operator(
    rules: Sequence[Rule], metadata: ModelMetadata, state: StateManager, options: Options
) -> AlertOperator:
    if conflict_rules := [rule for rule in rules if isinstance(rule, ConflictRule)]:
        return ConflictAlerts(conflict_rules, state)
    model = ForecastSpec.from_metadata(metadata)
    for rule in rules if model.channels else ():
        if error := rule.check_channel(model.channels if rule.kind == "quality" else model.targets):
            raise error
    prediction_length = options.prediction_length or model.prediction_length
    spec = SeriesSpec(metadata.job, metadata.step_ms, prediction_length, options.forecast_stride)
    return SeriesAlerts(rules, spec, Timeline(metadata), state)
