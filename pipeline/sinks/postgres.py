"""Writes tables to PostgreSQL with COPY, and the checkpoint in the same transaction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import psycopg
import pyarrow as pa
import pyarrow.csv
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Identifier

from cityahead.errors import CityaheadError
from cityahead.pipeline.sinks.erasures import CardErasure
from cityahead.pipeline.sinks.rows import Tables
from cityahead.pipeline.sinks.store import Checkpoint
from cityahead.pipeline.sinks.tables import INTEGER, NUMBER, TABLES, TEXT, TIME

COLUMN_TYPES = {TEXT: "text", INTEGER: "bigint", NUMBER: "double precision", TIME: "timestamptz"}
CONNECT_TIMEOUT_S = 15
COPY_BATCH_ROWS = 16_384
NUL_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
"""PostgreSQL's text cannot hold NUL."""


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:  # The full message may quote a row, and so a card id.
        raise CityaheadError(f"PostgreSQL: {error.diag.message_primary or error}") from None


class PostgresStore:
    """The tables are in the schema `prefix`, and are shared by the jobs."""

    default_flush_s = 1.0

    def __init__(self, url: str, prefix: str, job: str) -> None:
        self._prefix, self._job, self._commit_count = prefix, job, 0
        try:
            options = {
                "connect_timeout": CONNECT_TIMEOUT_S,
                **conninfo_to_dict(url),
                "client_encoding": "UTF8",
            }
        except psycopg.Error:  # Its message may quote the password.
            raise CityaheadError("--to is not a valid PostgreSQL URL: percent-encode its parts") from None
        with _convert_errors():
            self._connection = psycopg.connect(**options, autocommit=True)  # type: ignore[arg-type]

    def _execute(self, statement: str, table: str, *parameters: object) -> psycopg.Cursor[tuple[Any, ...]]:
        """Run `statement`, in which `{}` stands for `table`."""
        query = SQL(statement).format(Identifier(self._prefix, table))
        return self._connection.execute(query, parameters or None)

    def _create_tables(self) -> None:
        """Only what is missing is created, so a role without CREATE can write to existing tables."""
        execute = self._connection.execute
        execute(
            "SELECT pg_advisory_xact_lock(hashtext('cityahead'))"
        )  # Other jobs' sinks start concurrently.
        if not execute("SELECT 1 FROM pg_namespace WHERE nspname = %s::name", [self._prefix]).fetchone():
            execute(SQL("CREATE SCHEMA {}").format(Identifier(self._prefix)))
        existing = execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = %s::name", [self._prefix]
        ).fetchall()
        if ("checkpoints",) not in existing:
            columns = "job text PRIMARY KEY, commit_count bigint NOT NULL, checkpoint text"
            self._execute(f"CREATE TABLE {{}} ({columns})", "checkpoints")
        for name, spec in TABLES.items():
            if name != "inputs" and (name,) not in existing:
                columns = ", ".join(f'"{field.name}" {COLUMN_TYPES[field.type]}' for field in spec.schema)
                self._execute(f"CREATE TABLE {{}} (job text, {columns})", name)
                self._execute(f"CREATE INDEX ON {{}} (job, {', '.join(spec.index_columns)})", name)

    def read_checkpoint(self) -> Checkpoint | None:
        with _convert_errors(), self._connection.transaction():
            self._create_tables()
            # The update waits for a commit that a killed sink has in flight, and fences a running one.
            [(self._commit_count, stored)] = self._execute(
                "INSERT INTO {} AS stored VALUES (%s, 0, NULL) ON CONFLICT (job) "
                "DO UPDATE SET commit_count = stored.commit_count + 1 RETURNING commit_count, checkpoint",
                "checkpoints",
                self._job,
            )
        return msgspec.json.decode(stored, type=Checkpoint) if stored else None

    def commit_tables(self, tables: Tables, erasures: Sequence[CardErasure], checkpoint: Checkpoint) -> None:
        with _convert_errors(), self._connection.transaction():
            if not self._execute(
                "UPDATE {} SET commit_count = commit_count + 1, checkpoint = %s "
                "WHERE job = %s AND commit_count = %s",
                "checkpoints",
                msgspec.json.encode(checkpoint).decode(),
                self._job,
                self._commit_count,
            ).rowcount:
                raise CityaheadError(f"another sink of {self._job} has taken over schema {self._prefix}")
            for erasure in erasures:
                self._execute(
                    "DELETE FROM {} WHERE job = %s AND card = %s "
                    "AND extract(epoch FROM least(time, published_time)) * 1000 <= %s",
                    "destinations",
                    self._job,
                    erasure.card.decode(errors="replace").replace("\0", NUL_REPLACEMENT),
                    erasure.time_ms,
                )
            for name, table in tables.items():
                self._copy_table(name, table)
        self._commit_count += 1

    def _copy_table(self, name: str, table: pa.Table) -> None:
        table = table.add_column(0, "job", pa.repeat(self._job, len(table)))
        statement = SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(
            Identifier(self._prefix, name), SQL(", ").join(map(Identifier, table.column_names))
        )
        with self._connection.cursor().copy(statement) as copy:
            for batch in table.to_batches(COPY_BATCH_ROWS):
                pa.csv.write_csv(
                    batch, buffer := pa.BufferOutputStream(), pa.csv.WriteOptions(include_header=False)
                )
                copy.write(buffer.getvalue().to_pybytes().replace(b"\0", NUL_REPLACEMENT.encode()))

    def close(self) -> None:
        self._connection.close()
