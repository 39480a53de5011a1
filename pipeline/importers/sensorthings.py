"""Imports OGC SensorThings 1.1 responses. A Thing is a sensor, an ObservedProperty a channel."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from cityahead.errors import CityaheadError
from cityahead.pipeline.importers.mapping import Long, Mapping
from cityahead.pipeline.importers.tables import create_mapper, map_batches
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.files import add_path_to_errors, open_text
from cityahead.pipeline.recordings.json_documents import decode_json, read_document
from cityahead.pipeline.recordings.json_rows import build_object_rows

OBSERVATIONS = Mapping(
    job="sensor",
    columns={"sensor": "Thing", "time": "phenomenonTime"},
    long=Long("ObservedProperty", "result"),
    cumulative=False,
)
EXPAND_HINT = "save Observations with $expand=Datastream($expand=Thing,ObservedProperty)"
NEXT_LINK = "@iot.nextLink"
_INCOMPLETE_HINT = "pass every page, follow the service with `cityahead poll`, or pass --allow-incomplete"


class Label(NamedTuple):
    name: Any
    qualifier: str
    """What tells equal names apart: a Thing's id, or a property's unit."""


class Observation(NamedTuple):
    thing: Label
    observed_property: Label
    time: Any
    result: Any


def _get_field(entity: Any, *names: str) -> Any:
    """Return the first of the fields `names` that `entity` has."""
    values = (entity.get(name) for name in names) if isinstance(entity, dict) else ()
    return next((value for value in values if value not in (None, "")), None)


def get_labels(stream: Any, thing: Any = None) -> tuple[Label, Label]:
    """Return the labels of the Thing and the ObservedProperty of the Datastream `stream`."""
    thing, observed_property = _get_field(stream, "Thing") or thing, _get_field(stream, "ObservedProperty")
    thing_id, unit = (
        _get_field(thing, "@iot.id"),
        _get_field(_get_field(stream, "unitOfMeasurement"), "symbol", "name"),
    )
    return (
        Label(_get_field(thing, "name", "@iot.id"), "" if thing_id is None else str(thing_id)),
        Label(_get_field(observed_property, "name", "@iot.id"), normalize("NFKC", str(unit or ""))),
    )


def flatten_observations(entity: Any, thing: Any = None, stream: Any = None) -> Iterator[Observation]:
    """Yield each Observation, whether it holds its Datastream or is nested in a Thing or Datastream."""
    if isinstance(entity, list):
        for item in entity:
            yield from flatten_observations(item, thing, stream)
    elif not isinstance(entity, dict):
        yield Observation(*get_labels(None), None, entity)
    elif "dataArray" in entity:
        raise CityaheadError(f"the dataArray format names no Things: {EXPAND_HINT}")
    elif "value" in entity:
        yield from flatten_observations(entity["value"], thing, stream)
    elif "Datastreams" in entity:
        yield from flatten_observations(entity["Datastreams"], entity)
    elif "Observations" in entity:
        yield from flatten_observations(entity["Observations"], thing, entity)
    else:
        time = entity.get("phenomenonTime")
        start = time.partition("/")[0] if isinstance(time, str) else time
        yield Observation(*get_labels(entity.get("Datastream", stream), thing), start, entity.get("result"))


class LabelNames:
    """A name that several Things share gets their ids, and one that has several units gets the unit."""

    def __init__(self, labels: Iterable[Label]) -> None:
        self._qualifiers: defaultdict[str, set[str]] = defaultdict(set)
        for label in labels:
            self._qualifiers[str(label.name)].add(label.qualifier)

    def get_name(self, label: Label) -> Any:
        is_shared = len(self._qualifiers[str(label.name)]) > 1 and label.qualifier and label.name is not None
        return f"{label.name} ({label.qualifier})" if is_shared else label.name


def _find_nested_link(value: Any) -> str | None:
    """Return the name of an expanded collection in `value` that has further pages."""
    if isinstance(value, dict):
        if names := [
            key.removesuffix(NEXT_LINK) for key in value if key.endswith(NEXT_LINK) and key != NEXT_LINK
        ]:
            return str(names[0])
        value = [value.get(name) for name in ("value", "Datastreams")]
    return next(filter(None, map(_find_nested_link, value)), None) if isinstance(value, list) else None


def _read_page(path: Path, mapping: Mapping) -> Any:
    with open_text(path, mapping.encoding) as stream:
        return decode_json(read_document(stream))


class SensorThingsReader:
    """Reads all `paths` once first, since a name or a unit may differ only in a later page."""

    def __init__(self, mapping: Mapping, paths: Sequence[Path], allow_incomplete: bool) -> None:
        """`mapping` extends `OBSERVATIONS`."""
        self._mapping = mapping
        things, properties, has_last_page, item_count, total_count = set(), set(), False, 0, 0
        for path in paths:
            with add_path_to_errors(path):
                page = _read_page(path, mapping)
                for thing, observed_property, *_ in flatten_observations(page):
                    things.add(Label(str(thing.name), thing.qualifier))
                    properties.add(Label(str(observed_property.name), observed_property.qualifier))
                if (name := _find_nested_link(page)) and not allow_incomplete:
                    raise CityaheadError(f"`{name}{NEXT_LINK}` leads to more {name}: {_INCOMPLETE_HINT}")
            has_last_page |= not _get_field(page, NEXT_LINK)
            if isinstance(count := _get_field(page, "@iot.count"), int):
                item_count, total_count = item_count + len(page.get("value") or ()), max(total_count, count)
        if not allow_incomplete and (not has_last_page or item_count < total_count):
            counts = (
                f" ({item_count:,} of {total_count:,} items are here)" if item_count < total_count else ""
            )
            raise CityaheadError(
                f"`{NEXT_LINK}` leads to a page that is not among the files{counts}: {_INCOMPLETE_HINT}"
            )
        self._things, self._properties = LabelNames(things), LabelNames(properties)

    def read_page(self, path: Path) -> Iterator[ParsedBatch]:
        objects = [
            {
                "Thing": self._things.get_name(observation.thing),
                "ObservedProperty": self._properties.get_name(observation.observed_property),
                "phenomenonTime": observation.time,
                "result": observation.result,
            }
            for observation in flatten_observations(_read_page(path, self._mapping))
        ]
        for name in ("Thing", "ObservedProperty"):
            if objects and all(fields[name] is None for fields in objects):
                raise CityaheadError(f"no observation comes with its {name}: {EXPAND_HINT}")
        return map_batches(
            create_mapper(self._mapping), build_object_rows(objects, range(1, len(objects) + 1))
        )
