"""Writes tables as Parquet files, in `TABLE/job=JOB/day=DAY/`.

A commit stages its files, atomically replaces a manifest with the checkpoint and their final paths, and then
moves them there. After a crash, the next run finishes the moves and deletes any other staged file.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from cityahead.errors import CityaheadError
from cityahead.operators.events import DAY_MS
from cityahead.pipeline.recordings.files import build_recording_metadata
from cityahead.pipeline.sinks.erasures import CARD_COLUMNS, CardErasure, drop_erased_rows, find_card_rows
from cityahead.pipeline.sinks.rows import Tables
from cityahead.pipeline.sinks.store import Checkpoint
from cityahead.pipeline.sinks.tables import TABLES


class _Manifest(msgspec.Struct):
    commit_count: int = 0
    checkpoint: Checkpoint | None = None
    moves: dict[str, str] = {}
    """The final path under the directory, by the name of the staged file."""


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _split_by_day(name: str, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    days = table[TABLES[name].time_column].cast(pa.int64()).to_numpy() // DAY_MS
    if name == "inputs":  # A recording's order must be kept, so a commit is one file.
        days[:] = days[-1]
    for day in np.unique(days):
        yield str(np.datetime64(int(day), "D")), table.filter(days == day)


class ParquetStore:
    """Writes the archive of inputs if `is_archive`, and otherwise the other tables."""

    default_flush_s = 300.0

    def __init__(self, directory: Path, job: str, is_archive: bool) -> None:
        self._directory, self._job = directory, job
        self._card_table = "inputs" if is_archive else "destinations"
        self._work_directory = directory / "_checkpoints" / (f"{job}.inputs" if is_archive else job)
        self._manifest_path, self._manifest = self._work_directory / "manifest.json", _Manifest()
        self._work_directory.mkdir(parents=True, exist_ok=True)
        self._lock_file = (self._work_directory / "lock").open("w")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise CityaheadError(f"another sink of {job} is writing to {directory}") from None

    def read_checkpoint(self) -> Checkpoint | None:
        if self._manifest_path.exists():
            try:
                self._manifest = msgspec.json.decode(self._manifest_path.read_bytes(), type=_Manifest)
            except msgspec.DecodeError as error:
                raise CityaheadError(f"{self._manifest_path} is damaged: {error}") from None
        elif path := next(self._list_own_files(), None):
            raise CityaheadError(
                f"{path} has no checkpoint in {self._work_directory}: use an empty directory"
            )
        self._move_staged_files()
        for path in self._work_directory.glob("*.staged"):
            path.unlink()
        return self._manifest.checkpoint

    def _list_files(self, name: str) -> Iterator[Path]:
        return self._directory.glob(f"{name}/job={self._job}/day=*/*.parquet")

    def _list_own_files(self) -> Iterator[Path]:
        for name in TABLES:
            if (name == "inputs") == (self._card_table == "inputs"):
                yield from self._list_files(name)

    def commit_tables(self, tables: Tables, erasures: Sequence[CardErasure], checkpoint: Checkpoint) -> None:
        manifest = _Manifest(self._manifest.commit_count + 1, checkpoint)
        for path in self._list_files(self._card_table) if erasures else ():
            self._stage_erased_file(manifest, path, erasures)
        for name, table in tables.items():
            metadata = build_recording_metadata(self._job) if name == "inputs" else None
            for day, rows in _split_by_day(name, table.replace_schema_metadata(metadata)):
                self._stage_file(
                    manifest, f"{name}/job={self._job}/day={day}/{manifest.commit_count:010}.parquet", rows
                )
        staged_manifest = self._work_directory / "manifest.staged"
        staged_manifest.write_bytes(msgspec.json.encode(manifest))
        _sync_path(staged_manifest)
        staged_manifest.replace(self._manifest_path)
        _sync_path(self._work_directory)
        self._manifest = manifest
        self._move_staged_files()

    def _stage_erased_file(self, manifest: _Manifest, path: Path, erasures: Sequence[CardErasure]) -> None:
        with pa.parquet.ParquetFile(path) as file:
            cards = file.read([CARD_COLUMNS[self._card_table]])[0]
            if find_card_rows(cards, [erasure.card for erasure in erasures]):
                rows = drop_erased_rows(self._card_table, file.read(), erasures)
                self._stage_file(manifest, str(path.relative_to(self._directory)), rows)

    def _stage_file(self, manifest: _Manifest, final_path: str, table: pa.Table) -> None:
        path = self._work_directory / f"{manifest.commit_count}-{len(manifest.moves)}.staged"
        pa.parquet.write_table(table, path, compression="zstd")
        _sync_path(path)
        manifest.moves[path.name] = final_path

    def _move_staged_files(self) -> None:
        for name, final_path in self._manifest.moves.items():
            if (source := self._work_directory / name).exists():
                (self._directory / final_path).parent.mkdir(parents=True, exist_ok=True)
                source.replace(self._directory / final_path)
                for parent in Path(final_path).parents:
                    _sync_path(self._directory / parent)

    def close(self) -> None:
        self._lock_file.close()
