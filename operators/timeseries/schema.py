"""The input fields of both jobs, and the channels among the other columns of a batch."""

import numpy as np

from cityahead.operators.events import Array, EventBatch, Field, Schema, normalize_field_name
from cityahead.operators.timeseries.settings import MAX_CHANNELS


def build_schema(entity_field: str, flags: tuple[str, ...] = ()) -> Schema:
    """Return the input schema. `source` names the gate or device, where an entity has several."""
    optional_fields = Field("issued", "time", required=False), Field("source", "text", required=False)
    return Schema((Field(entity_field, "text"), Field("time", "time"), *optional_fields), True, flags)


def _get_numeric_columns(events: EventBatch) -> dict[str, Array]:
    return {name: column for name, column in sorted(events.columns.items()) if column.dtype.kind == "f"}


def read_channels(events: EventBatch, channels: list[str]) -> Array:
    """Return [events, channels]. Where a channel's own column has no value, another spelling supplies it."""
    values = np.empty((len(events), len(channels)))
    for index, channel in enumerate(channels):
        values[:, index] = events.columns.get(channel, np.nan)
    indices = {normalize_field_name(channel): index for index, channel in enumerate(channels)}
    for name, column in _get_numeric_columns(events).items():
        if name not in channels and (other_index := indices.get(normalize_field_name(name))) is not None:
            np.copyto(values[:, other_index], column, where=np.isnan(values[:, other_index]))
    return values


def find_new_channels(events: EventBatch, channels: list[str]) -> tuple[int, list[str]] | None:
    """Return the first row with values outside `channels`, and their names, up to `MAX_CHANNELS` in all."""
    known_names = set(map(normalize_field_name, channels))
    first_rows = {
        name: int(np.isnan(column).argmin())
        for name, column in _get_numeric_columns(events).items()
        if normalize_field_name(name) not in known_names and not np.isnan(column).all()
    }
    if not first_rows or len(channels) >= MAX_CHANNELS:
        return None
    row = min(first_rows.values())
    names = {normalize_field_name(name): name for name, first_row in first_rows.items() if first_row == row}
    return row, list(names.values())[: MAX_CHANNELS - len(channels)]
