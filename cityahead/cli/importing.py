from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cityahead.cli.options import Brokers, JobName, Prefix, run_async
from cityahead.cli.reading import (
    AllowInvalid,
    DayFirst,
    DecimalMark,
    Encoding,
    LocalZone,
    Repeats,
    TimeFormat,
)
from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job

if TYPE_CHECKING:
    from cityahead.pipeline.importers.mapping import Mapping
    from cityahead.pipeline.importers.run import Aggregation, ImportReader, ImportReport

Format = StrEnum("Format", "table tides sensorthings argoverse1 argoverse2 lanelet2 geojson")


def import_files(
    kind: Annotated[Format, Argument(metavar="FORMAT", help=" | ".join(Format))],
    files: Annotated[list[Path], Argument(exists=True, dir_okay=False, metavar="FILE...")],
    out: Annotated[Path, Option(dir_okay=False, help="The recording: .parquet, .csv or .jsonl.")],
    mapping: Annotated[Path | None, Option(exists=True, dir_okay=False, help="A mapping file.")] = None,
    job: Annotated[str | None, Option(help="The job whose events a table holds.")] = None,
    columns: Annotated[list[str] | None, Option("--column", metavar="FIELD=COLUMN")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of a mapping file.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="MARKER", help="A marker for a missing value.")
    ] = None,
    count: Annotated[
        str | None, Option(metavar="STEP", help="Count swipes into station flows, such as per 15min.")
    ] = None,
    scene: Annotated[str | None, Option(help="The scene that the agents or lanes are in.")] = None,
    origin: Annotated[
        str | None, Option(metavar="LATITUDE,LONGITUDE", help="Where a map's x and y are 0.")
    ] = None,
    timezone: LocalZone = None,
    day_first: DayFirst = None,
    time_format: TimeFormat = None,
    decimal: DecimalMark = None,
    encoding: Encoding = None,
    repeats: Repeats = None,
    allow_invalid: AllowInvalid = False,
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Read SensorThings pages without those that follow.")
    ] = False,
) -> None:
    """Convert an export into a recording."""
    from msgspec import structs

    from cityahead.operators.counting import SwipeCounter
    from cityahead.pipeline.importers.argoverse import read_argoverse2_map
    from cityahead.pipeline.importers.counting import count_swipes, describe_counting, parse_step
    from cityahead.pipeline.importers.geojson import read_geojson
    from cityahead.pipeline.importers.lanelet2 import read_lanelet2
    from cityahead.pipeline.importers.mapping import load_mapping

    all_assignments = [*(f"columns.{column}" for column in columns or ()), *(assignments or ())]
    flags = {"timezone": timezone, "day_first": day_first, "time_format": time_format, "decimal": decimal}
    user_mapping = load_mapping(
        mapping,
        all_assignments,
        job=job,
        missing=missing,
        encoding=encoding,
        repeats=repeats,
        allow_invalid=allow_invalid or None,
        **flags,
    )
    if scene:
        user_mapping = structs.replace(user_mapping, constants=user_mapping.constants | {"scene": scene})
    counter = SwipeCounter(parse_step(count), user_mapping.timezone) if count else None
    if count and kind not in ("table", "tides"):
        raise CityaheadError("--count counts the swipes of a table, or of TIDES fare transactions")
    map_options = structs.replace(user_mapping, job=None)
    if kind in ("lanelet2", "geojson"):
        read_map = read_lanelet2 if kind == "lanelet2" else read_geojson
        _run_import(partial(read_map, scene, _parse_origin(origin)), files, out, map_options)
        return
    maps = [path for path in files if kind == "argoverse2" and ".json" in path.suffixes]
    if tables := [path for path in files if path not in maps]:
        reader, full_mapping = _create_reader(kind, user_mapping, tables, bool(count), allow_incomplete)
        _run_import(reader, tables, out, full_mapping, partial(count_swipes, counter) if counter else None)
    for line in describe_counting(counter) if counter else ():
        print(line)
    if maps:
        lanes_path = out.with_stem(f"{out.stem}-lanes") if tables else out
        _run_import(partial(read_argoverse2_map, scene), maps, lanes_path, map_options)


def _parse_origin(text: str | None) -> tuple[float, float] | None:
    try:
        latitude, longitude = map(float, text.split(",")) if text else (0, 0)
    except ValueError:
        raise CityaheadError(f"--origin takes LATITUDE,LONGITUDE, not {text!r}") from None
    return (latitude, longitude) if text else None


def _create_reader(
    kind: str, user_mapping: "Mapping", paths: list[Path], is_counting: bool, allow_incomplete: bool
) -> tuple["ImportReader", "Mapping"]:
    """Return the reader of the format `kind`, and the mapping with the format's own settings."""
    from msgspec import structs

    from cityahead.pipeline.importers import argoverse, sensorthings, tables, tides

    if kind.startswith("argoverse"):
        read_scene = argoverse.read_argoverse1 if kind == "argoverse1" else argoverse.read_argoverse2
        return partial(read_scene, user_mapping), structs.replace(user_mapping, job="motion")
    if kind == "sensorthings":
        mapping = tables.merge_mappings(sensorthings.OBSERVATIONS, user_mapping)
        return sensorthings.SensorThingsReader(mapping, paths, allow_incomplete).read_page, mapping
    mapping = (
        tides.detect_tides_mapping(paths[0], user_mapping, is_counting) if kind == "tides" else user_mapping
    )
    tables.create_mapper(mapping, is_counting)  # Report an invalid mapping without a file's name.
    if kind == "tides" and mapping.job == "flow":
        return partial(tides.read_station_activities, mapping), mapping
    return partial(tables.read_table, mapping, is_counting), mapping


def _run_import(
    reader: "ImportReader",
    files: list[Path],
    out: Path,
    mapping: "Mapping",
    aggregate: "Aggregation | None" = None,
) -> None:
    from cityahead.cli.display import create_progress_bar, make_printable
    from cityahead.pipeline.importers.run import run_import

    with create_progress_bar() as bar:
        task = bar.add_task("Importing", total=None)

        def show_progress(report: "ImportReport") -> None:
            counts = f"{report.read.row_count:,} rows read, {report.written_count:,} written"
            bar.update(task, description=f"Importing: {counts}")

        report = run_import(reader, files, out, mapping, aggregate, show_progress)
    read, rejected_count = report.read, report.read.rejected.total()
    lines = [
        f"{read.row_count:,} rows read, {read.row_count - rejected_count:,} kept, {rejected_count:,} rejected"
    ]
    lines[0] += f" (written to {report.rejected_path})" if rejected_count else ""
    lines += [f"{n:>12,}  {cause}: {detail}" for (cause, detail), n in read.rejected.most_common(50)]
    lines += read.findings.format_lines()
    content = "lane points" if not mapping.job else "flow events" if aggregate else f"{mapping.job} events"
    lines.append(f"Wrote {report.written_count:,} {content} to {out}: {', '.join(report.columns)}")
    print(*map(make_printable, lines), sep="\n")


def bridge(
    job_name: JobName,
    mapping: Annotated[Path, Option(exists=True, dir_okay=False, help="The mapping file.")],
    topic: Annotated[str | None, Option(help="The topic to read; by default the mapping's.")] = None,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Map an external topic to the job's input topic, exactly once."""
    from cityahead.pipeline.bridge import run_bridge
    from cityahead.pipeline.importers.mapping import load_mapping
    from cityahead.pipeline.logs import configure_logs
    from cityahead.pipeline.settings import load_settings

    job, settings = find_job(job_name), load_settings(brokers=brokers, prefix=prefix)
    rules = load_mapping(mapping, topic=topic)
    configure_logs(settings.log_level)
    run_async(run_bridge(job, rules, settings))
