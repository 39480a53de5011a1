"""Loads the setting `alerts`, with the files of limits that it names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.alerts.rules import Rule, ThresholdRule, parse_rule
from cityahead.operators.events import Field, Schema
from cityahead.pipeline.recordings.read import read_columns

ENTITY_COLUMNS = ("entity", "station", "sensor")
LIMITS = Schema(tuple(Field(name, "text", required=False) for name in ENTITY_COLUMNS), open=True)


def load_rules(tables: Sequence[Mapping[str, Any]]) -> tuple[Rule, ...]:
    """Return the rules of all jobs. Raise `CityaheadError` for the first invalid one."""
    rules = [parse_rule(table, number) for number, table in enumerate(tables, start=1)]
    for (job, name), rule_count in Counter((rule.job, rule.name) for rule in rules).items():
        if rule_count > 1:
            raise CityaheadError(f"alert rule {name!r}: {rule_count} rules of {job} have this name")
    for rule in rules:
        if isinstance(rule, ThresholdRule) and isinstance(rule.limits, str):
            try:
                rule.limits = read_limits(Path(rule.limits))
            except CityaheadError as error:
                raise rule.build_error(str(error)) from None
    return tuple(rules)


def read_limits(path: Path) -> dict[str, float]:
    """Read a table of one of `ENTITY_COLUMNS` and one numeric column. An empty cell is no limit."""
    if not path.exists():
        raise CityaheadError(f"the limits file {path.absolute()} does not exist")
    columns = read_columns(path, LIMITS)
    entity_columns = [column for name in ENTITY_COLUMNS if (column := columns.pop(name)).any()]
    if len(entity_columns) != 1 or not entity_columns[0].all():
        raise CityaheadError(
            f"{path} must name an entity in each row of one column: {', '.join(ENTITY_COLUMNS)}"
        )
    if len(columns) != 1:
        raise CityaheadError(
            f"{path} must have one numeric column, the limit; it has {', '.join(columns) or 'none'}"
        )
    entities, [limits] = entity_columns[0].tolist(), columns.values()
    [(entity, row_count)] = Counter(entities).most_common(1)
    if row_count > 1:
        raise CityaheadError(f"{path} has {row_count} rows for {entity}")
    return {name: limit for name, limit in zip(entities, limits.tolist(), strict=True) if not np.isnan(limit)}
