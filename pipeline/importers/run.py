"""Runs an import: writes a recording and its rejected rows, and counts both."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.pipeline.importers.mapping import Mapping
from cityahead.pipeline.importers.tables import build_series_rules
from cityahead.pipeline.recordings.collector import EventCollector, ParsedBatch, ReadReport
from cityahead.pipeline.recordings.files import add_path_to_errors, replace_atomically
from cityahead.pipeline.recordings.rows import ROW_NUMBER, Rows
from cityahead.pipeline.recordings.write import require_writable, write_tables

ImportReader = Callable[[Path], Iterable[ParsedBatch]]
Aggregation = Callable[[Iterable[pa.Table]], Iterable[pa.Table]]


@dataclass
class ImportReport:
    output_path: Path
    read: ReadReport
    written_count: int = 0
    columns: list[str] = field(default_factory=list)

    @property
    def rejected_path(self) -> Path:
        return self.output_path.with_suffix(".rejected.jsonl")


class _RejectedLine(msgspec.Struct, gc=False):
    file: str
    row: int
    cause: str
    detail: str
    text: str


def _write_rejected_rows(file: BinaryIO, path: Path, rows: Rows, rejected_rows: pa.Table) -> None:
    row_numbers, causes, details, values = rejected_rows.to_pydict().values()
    name = str(path / rows.member).encode(errors="replace").decode()
    texts = (value.decode(errors="backslashreplace") for value in values)
    lines = list(map(partial(_RejectedLine, name), row_numbers, causes, details, texts))
    file.write(msgspec.json.Encoder().encode_lines(lines))


def run_import(
    reader: ImportReader,
    paths: Sequence[Path],
    output_path: Path,
    mapping: Mapping,
    aggregate: Aggregation | None = None,
    on_progress: Callable[[ImportReport], None] = lambda _: None,
) -> ImportReport:
    """Read `paths` with `reader`, and write their events to `output_path` in time order.

    Without `mapping.job`, the rows are lane points and keep their order. `aggregate` turns swipes into flows.
    """
    require_writable(output_path)
    with EventCollector(mapping, build_series_rules(mapping)) as collector:
        report = ImportReport(output_path, collector.report)
        outputs = [output for output in (output_path, report.rejected_path) if output.exists()]
        if any(output.samefile(path) for output in outputs for path in paths):
            raise CityaheadError(f"--out {output_path} would overwrite a file that is being imported")

        def track_batches(batches: Iterable[ParsedBatch]) -> Iterator[ParsedBatch]:
            for batch in batches:
                yield batch
                on_progress(report)

        def count_written(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            for table in tables:
                report.written_count += len(table)
                report.columns = [name for name in table.column_names if name != ROW_NUMBER]
                on_progress(report)
                yield table

        with replace_atomically(report.rejected_path) as partial_path, partial_path.open("wb") as file:
            for path in paths:
                with add_path_to_errors(path):
                    collector.add_file(
                        path.name, track_batches(reader(path)), partial(_write_rejected_rows, file, path)
                    )
        if not report.read.rejected:
            report.rejected_path.unlink()
        try:
            tables = collector.read_tables()
        except CityaheadError as error:
            advice = f" (the rejected rows are in {report.rejected_path})" if report.read.rejected else ""
            raise CityaheadError(f"{error}{advice}") from None
        write_tables(
            output_path,
            count_written(aggregate(tables) if aggregate else tables),
            "flow" if aggregate else mapping.job,
        )
    return report
