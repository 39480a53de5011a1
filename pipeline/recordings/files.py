"""Opens Parquet, CSV and JSON files, workbooks and zip archives, and reads them in batches of rows."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from cityahead.errors import CityaheadError
from cityahead.pipeline.recordings.archives import extract_tables, open_archive
from cityahead.pipeline.recordings.csv_rows import read_csv_rows
from cityahead.pipeline.recordings.headers import MissingColumnsError, require_columns
from cityahead.pipeline.recordings.json_rows import read_json_rows
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.recordings.workbooks import is_workbook, read_first_sheet

FORMAT = 1
FORMAT_KEY, JOB_KEY = b"cityahead.format", b"cityahead.job"
PARQUET_BATCH_ROWS = 65_536
HEAD_BYTES = 1 << 20
ZIP_MAGIC, OLD_WORKBOOK_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_open_parquet_file = partial(pa.parquet.ParquetFile, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise any error in the content of `path` as a `CityaheadError` that names the file."""
    try:
        yield
    except UnicodeError:
        raise CityaheadError(
            f"{path} is in another encoding: name it with --encoding, such as cp1252, gb18030 or utf-16"
        ) from None
    except (CityaheadError, pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise CityaheadError(f"{path}: {error}") from None


def build_recording_metadata(job: str | None) -> dict[bytes, bytes]:
    """Return the Parquet metadata of a recording of `job`."""
    return {FORMAT_KEY: str(FORMAT).encode()} | ({JOB_KEY: job.encode()} if job else {})


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def is_own_recording(path: Path) -> bool:
    """Return whether cityahead wrote `path`, so that its channels have been chosen and checked."""
    if not (parquet := open_parquet(path)):
        return False
    with parquet:
        return FORMAT_KEY in (parquet.schema_arrow.metadata or {})


def open_parquet(path: Path) -> pa.parquet.ParquetFile | None:
    """Return None if `path` is not Parquet. A file without `FORMAT_KEY` is read as format 1."""
    if not path.is_file():
        raise CityaheadError("this is not a regular file: save it to one first")
    if _read_magic(path) != b"PAR1":
        return None
    parquet = _open_parquet_file(path)
    file_format = (parquet.schema_arrow.metadata or {}).get(
        FORMAT_KEY, build_recording_metadata(None)[FORMAT_KEY]
    )
    if file_format != build_recording_metadata(None)[FORMAT_KEY]:
        raise CityaheadError(
            f"the recording has format {file_format.decode(errors='replace')}, "
            f"and this release reads {FORMAT}: upgrade cityahead"
        )
    return parquet


def open_text(path: Path, encoding: str) -> pa.NativeFile:
    """Return the content of `path`, decompressed and transcoded from `encoding` to UTF-8."""
    stream = pa.input_stream(path, compression=COMPRESSIONS.get(path.suffix.lower()))
    if codecs.lookup(encoding).name == "utf-8":
        return stream
    return pa.transcoding_input_stream(stream, encoding, "utf-8")


def read_rows(
    path: Path, options: ParseOptions, required_columns: Sequence[str], dictionary_columns: Sequence[str] = ()
) -> Iterator[Rows]:
    """Yield the rows of `path` in batches. `required_columns` also identify the header of a CSV file.

    Those of `dictionary_columns` that Parquet stores in a dictionary stay encoded.
    """
    if parquet := open_parquet(path):
        with parquet:
            require_columns(parquet.schema_arrow.names, required_columns)
            return _read_parquet_rows(path, _find_dictionary_columns(parquet.metadata, dictionary_columns))
    magic = _read_magic(path)
    if magic == OLD_WORKBOOK_MAGIC:
        raise CityaheadError("this is an .xls or encrypted workbook: save it as .xlsx or CSV")
    if magic == ZIP_MAGIC:
        with open_archive(path) as archive:
            read = _read_workbook_rows if is_workbook(archive) else _read_archive_rows
        return read(path, options, required_columns)
    open_stream = partial(open_text, path, options.encoding)
    head = _read_head(open_stream)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".jsonl", ".ndjson", ".json"} or (head.lstrip()[0] in "{[" and ".csv" not in suffixes):
        return read_json_rows(open_stream, head, required_columns, options.records)
    return read_csv_rows(open_stream, head, required_columns, options)


def _read_head(open_stream: Callable[[], pa.NativeFile]) -> str:
    with open_stream() as stream:
        head = codecs.getincrementaldecoder("utf-8-sig")().decode(stream.read(HEAD_BYTES))
    if not head.strip():
        raise CityaheadError("the file is empty")
    if head[:100].count("\0") > 20:
        raise UnicodeError
    return head


def _read_workbook_rows(path: Path, options: ParseOptions, required_columns: Sequence[str]) -> Iterator[Rows]:
    content, other_sheets = read_first_sheet(path)
    open_stream = partial(pa.BufferReader, content)
    try:
        for rows in read_csv_rows(open_stream, _read_head(open_stream), required_columns, options):
            rows.findings.names["Sheets after the first, which were not read"], other_sheets = (
                other_sheets,
                [],
            )
            yield rows
    except CityaheadError as error:
        raise type(error)(f"in the first sheet, which is the only one that is read: {error}") from None


def _read_archive_rows(path: Path, options: ParseOptions, required_columns: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows of each table that has `required_columns`. The last batch names the other files."""
    skipped_names, previous, error = [], None, "the archive has no table"
    with open_archive(path) as archive:
        for name, copy_path in extract_tables(archive):
            has_rows = False
            try:
                for rows in read_rows(copy_path, options, required_columns) if copy_path else ():
                    if not has_rows:  # JSON has no header, so its first rows stand for one.
                        require_columns(rows.table.column_names, required_columns)
                    if previous is not None:
                        yield previous
                    previous, rows.member, has_rows = rows, name, True
            except MissingColumnsError as missing:
                error = f"{name}: {missing}"
            except CityaheadError as other:
                raise CityaheadError(f"{name}: {other}") from None
            skipped_names += [] if has_rows else [name]
    if previous is None:
        raise CityaheadError(error)
    previous.findings.names["Files in the archive that are no such table, and were not read"] = skipped_names
    yield previous


def _find_dictionary_columns(metadata: pa.parquet.FileMetaData, names: Sequence[str]) -> list[str]:
    """Return those of `names` whose dictionaries are small, since each batch gets a copy of its row group's.

    A plain string takes at least 4 bytes, so a smaller average means that values repeat.
    """
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return [
        path
        for index in range(metadata.num_columns)
        if (path := metadata.schema.column(index).path) in names
        and sum(group.column(index).total_uncompressed_size for group in groups) < 4 * metadata.num_rows
    ]


def _read_parquet_rows(path: Path, dictionary_columns: Sequence[str]) -> Iterator[Rows]:
    row_count, is_own = 0, is_own_recording(path)
    with _open_parquet_file(path, read_dictionary=dictionary_columns) as parquet:
        for batch in parquet.iter_batches(PARQUET_BATCH_ROWS, use_threads=False):
            yield Rows(
                pa.Table.from_batches([batch]),
                np.arange(row_count + 1, row_count + 1 + len(batch)),
                is_own_recording=is_own,
            )
            row_count += len(batch)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` atomically if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
