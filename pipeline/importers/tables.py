"""Imports tables with a user's mapping."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from cityahead.errors import CityaheadError
from cityahead.operators.events import Field
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.importers.mapper import RowMapper, has_named_channels
from cityahead.pipeline.importers.mapping import Mapping
from cityahead.pipeline.recordings.collector import ParsedBatch, SeriesRules
from cityahead.pipeline.recordings.files import read_rows
from cityahead.pipeline.recordings.headers import require_columns
from cityahead.pipeline.recordings.rows import Rows


def create_mapper(mapping: Mapping, is_counting: bool = False) -> RowMapper:
    """Return the mapper for `mapping.job`. With `is_counting`, `card` is optional, and `riders` is read."""
    if not mapping.job:
        raise CityaheadError(f"name the job with --job, or in the mapping file: {', '.join(JOB_NAMES)}")
    schema = find_job(mapping.job).schema
    if is_counting and mapping.job != "destination":
        raise CityaheadError("--count counts swipes, so the rows must be mapped to the destination job")
    if is_counting:  # Many exports have no cards.
        fields = (replace(field, required=field.name != "card") for field in schema.fields)
        schema = replace(schema, fields=(*fields, Field("riders", "number", False, largest=1e6)))
    return RowMapper(mapping, schema)


def build_series_rules(mapping: Mapping) -> SeriesRules | None:
    """Return the checks of whole files that `mapping` needs, or None if its job has no channels."""
    if not mapping.job or not (schema := find_job(mapping.job).schema).open:
        return None
    return SeriesRules(
        schema.fields[0].name,
        should_drop_constants=not has_named_channels(mapping, schema),
        is_cumulative=None if mapping.cumulative is None else bool(mapping.cumulative),
        should_merge=bool(mapping.periods or mapping.cumulative),
    )


def map_batches(mapper: RowMapper, batches: Iterable[Rows]) -> Iterator[ParsedBatch]:
    """Map the `batches` of one file, then require that it had the mapper's columns."""
    names: dict[str, None] = {}
    for rows in batches:
        names |= dict.fromkeys(rows.table.column_names)
        yield ParsedBatch(rows, mapper.map_rows(rows))
    if names:  # JSON has no header, so a missing column is known only at the end.
        require_columns(list(names), mapper.required_columns)
        mapper.require_scaled_columns()


def read_table(mapping: Mapping, is_counting: bool, path: Path) -> Iterator[ParsedBatch]:
    mapper = create_mapper(mapping, is_counting)
    return map_batches(mapper, read_rows(path, mapping, mapper.required_columns))


def merge_mappings(preset: Mapping, user_mapping: Mapping) -> Mapping:
    """Return a format's `preset`, extended and overridden by `user_mapping`."""
    merged: dict[str, Any] = {}
    for name, value in structs.asdict(user_mapping).items():
        base = getattr(preset, name)
        merged[name] = base | value if isinstance(value, dict) else base if value is None else value
    merged |= {"missing": preset.missing + user_mapping.missing, "job": preset.job}
    return Mapping(**merged)
