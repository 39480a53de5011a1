"""Metadata without a model, and a harness that runs a window operator alone."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.events import HOUR_MS, EventBatch
from cityahead.operators.interfaces import Options
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.registry import find_job
from cityahead.operators.state.store import StateManager
from tests.driver import restore_state, run_operator

ENTITY_FIELDS = {"flow": "station", "sensor": "sensor"}


def get_time_ms(hours):
    return DEMO_START + round(hours * HOUR_MS)


def make_metadata(job, channels=("a", "b"), window=4, step_ms=HOUR_MS, **fields):
    settings = {"window": window, "horizon": 2, "targets": list(channels)}
    fields.setdefault("facts", {"outlook": list(channels)})
    return ModelMetadata(job=job, step_ms=step_ms, channels=list(channels), settings=settings, **fields)


def make_events(job, rows):
    """Each row is an entity, an hour, and optionally `a`, `b` and the hour of issue."""
    rows = [(*row, *(1, 1, None)[len(row) - 2 :]) for row in rows]
    return EventBatch.from_columns(
        **{ENTITY_FIELDS[job]: np.array([row[0] for row in rows], object)},
        time=np.array([get_time_ms(row[1]) for row in rows], np.int64),
        issued=np.array([-1 if row[4] is None else get_time_ms(row[4]) for row in rows], np.int64),
        a=np.array([row[2] for row in rows], float),
        b=np.array([row[3] for row in rows], float),
    )


def make_rows(names, hours):
    return [(name, hour) for hour in hours for name in names]


def convert_nan(values):
    return [None if np.isnan(value) else value for value in values.tolist()]


def get_first_sample(model, events, start_ms):
    windows = model.job.create_windows(model.metadata, StateManager(), Options(start_ms))
    outputs = [*windows.process_batch(events), *windows.flush_all_windows()]
    return next(output.samples for output in outputs if output.samples).take(np.array([0]))


class WindowHarness:
    def __init__(self, job="sensor", prediction_start_ms=0, keeps_history=False, **fields):
        self.job, self.metadata, self.options = (
            job,
            make_metadata(job, **fields),
            Options(prediction_start_ms, keeps_history=keeps_history),
        )
        self.changelog, self.state, self.outputs = {}, StateManager(), []
        self.windows = find_job(job).create_windows(self.metadata, self.state, self.options)

    def send_rows(self, rows, kafka_hours=None):
        """`kafka_hours` is the Kafka timestamp of all `rows`, or of each."""
        events = make_events(self.job, rows)
        if kafka_hours is not None:
            timestamps = np.array([get_time_ms(hour) for hour in np.broadcast_to(kafka_hours, len(rows))])
            events = replace(events, record_timestamps=timestamps)
        self.outputs += self.windows.process_batch(events)
        return self

    def flush_windows(self):
        self.outputs += self.windows.flush_windows()
        return self

    def end_input(self):
        self.outputs += self.windows.flush_all_windows()
        return self

    def commit_state(self):
        """Return the keys of the changelog records."""
        records = dict(self.state.drain_changelog())
        self.changelog = {
            key: value for key, value in (self.changelog | records).items() if value is not None
        }
        return list(records)

    def restart_operator(self, **fields):
        """With `fields`, restart with another version."""
        self.commit_state()
        self.state = restore_state(self.changelog)
        self.metadata = make_metadata(self.job, **fields) if fields else self.metadata
        self.windows = find_job(self.job).create_windows(self.metadata, self.state, self.options)
        return self

    @property
    def samples(self):
        """Pairs of a batch and a row in it."""
        return [(output.samples, row) for output in self.outputs for row in range(len(output.samples or ()))]

    @property
    def hours(self):
        return [(batch.times[row] - DEMO_START) / HOUR_MS for batch, row in self.samples]

    def list_predicted_hours(self, name):
        """Return the hour of each sample in whose context `name` has a value: those of its prediction ids."""
        return [
            hour
            for hour, (batch, row) in zip(self.hours, self.samples, strict=True)
            if name in batch.entities
            and not np.isnan(batch.values[batch.context_rows[row], batch.entities.index(name)]).all()
        ]

    @property
    def causes(self):
        return [record.cause for output in self.outputs for record in output.rejected]

    def sum_counter(self, name):
        return sum(getattr(output, name) for output in self.outputs)

    def get_context(self, name, channel="a", sample=-1):
        batch, row = self.samples[sample]
        return convert_nan(
            batch.values[batch.context_rows[row], batch.entities.index(name), batch.channels.index(channel)]
        )

    def get_history(self, name, channel="a", sample=-1):
        batch, row = self.samples[sample]
        return convert_nan(
            batch.get_history(row)[:, batch.entities.index(name), batch.channels.index(channel)]
        )

    def get_covariates(self, name, sample=-1):
        """Of the first channel: [steps, weekly and daily, mean and weight] for flow, [horizon] for sensor."""
        batch, row = self.samples[sample]
        return batch.covariates[batch.covariate_rows[row]][..., batch.entities.index(name), 0]


def replace_values(events, rows, **values):
    """Return a copy of `events` with `values` in `rows`."""
    columns = {name: column.copy() for name, column in events.columns.items()}
    for name, value in values.items():
        columns[name][rows] = value
    return EventBatch.from_columns(**columns)


def get_quantiles(prediction):
    fields = msgspec.to_builtins(prediction)
    return np.array([list(fields[part].values()) for part in ("low", "forecast", "high")])


def check_ablation(model, events, start_ms):
    """Compare effects, at two rows per request, with removing each factor's events. Return the kinds."""
    model = replace(model, job=replace(model.job, max_batch=2))
    ablation = model.job.create_ablation(model.metadata)
    output = run_operator(model, [events], prediction_start_ms=start_ms, explain=1, max_attributions=99)
    prediction, explanation = output.predictions[-2], output.explanations[-2]
    history, kinds = ablation.select_history(events, prediction), set()
    for factor in explanation.factors:
        if (remaining := ablation.remove_feature(history, prediction, factor)) is not None:
            predictions = run_operator(model, [remaining], prediction_start_ms=start_ms).predictions
            [ablated] = [p for p in predictions if p.id == prediction.id]
            assert ablation.compute_distance(prediction, ablated) == pytest.approx(
                abs(factor.effect), abs=0.011, rel=2e-3
            )
            shift = np.mean(prediction.forecast[factor.channel]) - np.mean(ablated.forecast[factor.channel])
            assert abs(shift) < 0.02 or (shift > 0) == (factor.effect > 0)
            kinds.add(factor.kind)
    return kinds
