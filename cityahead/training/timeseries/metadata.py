"""Derives a model's step, channels and entities from a recording."""

from typing import Any

import msgspec
import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.events import SECOND_MS, Array, EventBatch
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.covariate_samples import CLOSED
from cityahead.operators.timeseries.covariates import is_future_covariate
from cityahead.operators.timeseries.entities import MAX_ENTITIES
from cityahead.operators.timeseries.settings import MAX_CHANNELS
from cityahead.training.task import TrainingConfig

ROUND_SECONDS = np.array(
    [1, 2, 5, 10, 15, 20, 30]
    + [60 * minutes for minutes in (1, 2, 3, 5, 6, 10, 12, 15, 20, 30)]
    + [3600 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 24)]
)


def infer_step(entities: Array, times: Array) -> int:
    """Return the round number of seconds nearest to the most frequent gap in an entity's `times`."""
    order = np.lexsort((times, entities))
    gaps = np.diff(times[order])[np.diff(entities[order]) == 0] / SECOND_MS
    gaps = gaps[gaps > 0]
    if not len(gaps):
        raise CityaheadError("the recording has no two times for one station or sensor")
    if np.median(gaps) > 1.5 * ROUND_SECONDS[-1]:
        raise CityaheadError("events are more than a day apart, and a step is at most a day")
    boundaries = np.sqrt(ROUND_SECONDS[1:] * ROUND_SECONDS[:-1])
    return int(ROUND_SECONDS[np.bincount(boundaries.searchsorted(gaps)).argmax()])


def _validate_names(setting: str, names: list[str], known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise CityaheadError(
            f"--set {setting}: no numeric values for {unknown[0]!r}; choose from {', '.join(known)}"
        )


def build_metadata(request: TrainingConfig, events: EventBatch, entity: str) -> ModelMetadata:
    """Complete `request.metadata` from `events`.

    The fact `outlook` lists the channels that have future covariates, and `unobserved` those with no others.
    """
    is_covariate = is_future_covariate(events)
    readings = events.take(~is_covariate) if is_covariate.any() else events
    measured, covariates = (
        [name for name in _get_numeric_columns(part) if (entity, name.casefold()) != ("station", CLOSED)]
        for part in (readings, events.take(is_covariate))
    )
    numeric = list(dict.fromkeys([*measured, *covariates]))
    settings: dict[str, Any] = dict(request.metadata.settings)
    if not measured:
        raise CityaheadError("the recording has no numeric column to forecast")
    inherited = request.init_metadata.settings if request.init_metadata else {}
    if settings["channels"] == inherited.get("channels") and not set(settings["channels"]) <= set(numeric):
        settings["channels"] = []
        settings["targets"] = [] if settings["targets"] == inherited["targets"] else settings["targets"]
    _validate_names("channels", settings["channels"], numeric)
    channels = settings["channels"] = list(dict.fromkeys(settings["channels"] or numeric))
    candidates = [name for name in channels if name in measured]
    _validate_names("targets", settings["targets"] or candidates or channels, candidates)
    settings["targets"] = list(dict.fromkeys(settings["targets"] or candidates))
    if len(channels) > MAX_CHANNELS:
        raise CityaheadError(
            f"the recording has {len(channels)} channels: pick {MAX_CHANNELS} with --set channels="
        )
    names = readings[entity].tolist()
    indices = {name: index for index, name in enumerate(sorted(set(names)))}
    if len(indices) > MAX_ENTITIES:
        raise CityaheadError(
            f"the recording has {len(indices)} values of `{entity}`; the limit is {MAX_ENTITIES}"
        )
    entities = np.fromiter(map(indices.__getitem__, names), np.int64, len(names))
    step_ms = SECOND_MS * (settings["step"] or infer_step(entities, readings["time"]))
    facts = {
        "outlook": [name for name in covariates if name in channels],
        "unobserved": [name for name in channels if name not in measured],
    }
    return msgspec.structs.replace(
        request.metadata,
        settings=settings,
        channels=channels,
        stations=list(indices),
        step_ms=step_ms,
        facts=facts,
    )


def _get_numeric_columns(events: EventBatch) -> list[str]:
    """Return the names of the float columns of `events` that have a value."""
    columns = events.columns.items()
    return [name for name, column in columns if column.dtype.kind == "f" and not np.isnan(column).all()]
