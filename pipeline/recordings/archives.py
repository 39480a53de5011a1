"""Opens zip archives, within a limit on their unpacked size."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cityahead.errors import CityaheadError

MAX_ARCHIVE_BYTES = 4 << 30
MAX_ARCHIVE_FILES = 10_000
_TABLE_NAME = re.compile(
    r"(?!readme|licen[cs]e).*\.(csv|tsv|txt|dat|rdb|json|jsonl|ndjson|parquet|xlsx)(\.(gz|bz2|zst))?", re.I
)


@contextmanager
def open_archive(path: Path, max_bytes: int = MAX_ARCHIVE_BYTES) -> Iterator[zipfile.ZipFile]:
    """Open `path` unless it unpacks to over `max_bytes`. zipfile reads no file past its declared size."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (byte_count := sum(member.file_size for member in archive.infolist())) > max_bytes:
                raise CityaheadError(
                    f"it unpacks to {byte_count >> 20:,} MiB, and the limit is {max_bytes >> 20:,} MiB: "
                    "pass its tables as CSV files"
                )
            if len(archive.infolist()) > MAX_ARCHIVE_FILES:
                raise CityaheadError(f"it has over {MAX_ARCHIVE_FILES:,} files: unpack it")
            if any(member.flag_bits & 1 for member in archive.infolist()):
                raise CityaheadError("it is encrypted: unpack it")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CityaheadError(f"the zip archive cannot be read: {error}") from None


def extract_tables(archive: zipfile.ZipFile) -> Iterator[tuple[str, Path | None]]:
    """Yield the name of each file that is not hidden, and a temporary copy if it is a table."""
    for member in archive.infolist():
        name = member.filename.rpartition("/")[2]
        if member.is_dir() or name.startswith("."):
            continue
        if not member.file_size or not _TABLE_NAME.fullmatch(name):
            yield member.filename, None
            continue
        with tempfile.NamedTemporaryFile(suffix="".join(Path(name).suffixes[-2:])[-20:]) as copy:
            with archive.open(member) as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            yield member.filename, Path(copy.name)
