"""Recent messages by key and time, in a temporary SQLite file. Only its page cache takes memory."""

import sqlite3
import weakref
from collections.abc import Iterator

from cityahead.errors import CityaheadError

MIN_TIME_MS = -(2**62)
EVICTION_DIVISOR = 16
"""The size is checked each time this fraction of `max_bytes` was added, and this fraction is evicted."""

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE messages (key TEXT, time INTEGER, entity TEXT, value BLOB, UNIQUE (key, time, entity));
"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()
"""


class StorageError(CityaheadError):
    """The temporary file cannot be written."""


class MessageLog:
    """The key is the entity, or for motion the scene. Past `max_bytes`, the oldest messages are evicted."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes, self._unchecked_bytes = max_bytes, 0
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.executescript(_SCHEMA)
        weakref.finalize(self, self._connection.close)

    def add_message(self, key: str, time_ms: int, entity: str, value: bytes) -> None:
        try:
            self._connection.execute(
                "INSERT OR REPLACE INTO messages VALUES (?, ?, ?, ?)", (key, time_ms, entity, value)
            )
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"cannot write a temporary file ({error}): set TMPDIR to a directory with more space"
            ) from None
        self._unchecked_bytes += len(value)
        if self._max_bytes and self._unchecked_bytes > self._max_bytes // EVICTION_DIVISOR:
            self._unchecked_bytes = 0
            self._evict_messages(self._max_bytes)

    def _evict_messages(self, max_bytes: int) -> None:
        while self._select_value(_USED_BYTES) > max_bytes:
            first, last = (self._select_value(f"SELECT {f}(rowid) FROM messages") for f in ("min", "max"))
            end = first + (last - first) // EVICTION_DIVISOR
            if not self._connection.execute("DELETE FROM messages WHERE rowid <= ?", (end,)).rowcount:
                return

    def _select_value(self, query: str) -> int:
        return int(self._connection.execute(query).fetchone()[0] or 0)

    def get_oldest_time(self) -> int | None:
        """Return the time of the message that will be evicted first."""
        row = self._connection.execute("SELECT time FROM messages ORDER BY rowid LIMIT 1").fetchone()
        return row[0] if row else None

    def find_message(self, key: str, entity: str, end_ms: int) -> tuple[int, bytes] | None:
        """Return the time and value of the newest message of `entity` up to `end_ms`."""
        row: tuple[int, bytes] | None = self._connection.execute(
            "SELECT time, value FROM messages WHERE key = ? AND time <= ? AND entity = ? "
            "ORDER BY time DESC LIMIT 1",
            (key, end_ms, entity),
        ).fetchone()
        return row

    def find_time(self, key: str, time_ms: int, is_forward: bool) -> int | None:
        """Return the nearest time of `key` from `time_ms` inclusive, in the given direction."""
        condition = "time >= ? ORDER BY time" if is_forward else "time <= ? ORDER BY time DESC"
        row = self._connection.execute(
            f"SELECT time FROM messages WHERE key = ? AND {condition} LIMIT 1", (key, time_ms)
        ).fetchone()
        return row[0] if row else None

    def read_messages(
        self, key: str, start_ms: int, end_ms: int, limit: int = -1
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the entity and value of up to `limit` messages in the inclusive span, newest first."""
        return self._connection.execute(
            "SELECT entity, value FROM messages WHERE key = ? AND time BETWEEN ? AND ? "
            "ORDER BY time DESC, entity DESC LIMIT ?",
            (key, start_ms, end_ms, limit),
        )
