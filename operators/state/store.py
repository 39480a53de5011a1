"""Named stores of byte entries, which report their changes for the changelog."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

ChangelogRecord = tuple[bytes, bytes | None]
"""The key `STORE:ENTRY`, and the entry's value or None if it was deleted."""


class StateStore(Protocol):
    def __len__(self) -> int:
        """Return the number of entries."""

    def drain_changelog(self) -> Iterable[tuple[str, bytes | None]]:
        """Return the entries that changed since the previous call, with None for a deleted one."""


class KeyValueStore:
    """A dictionary of bytes. Read `values` directly, and write through `put` and `pop`."""

    def __init__(self, values: dict[str, bytes], is_logged: bool) -> None:
        self.values, self._is_logged = values, is_logged
        self._dirty_keys: dict[str, bool] = {}
        """For each changed key, whether it existed at the previous drain."""

    def __len__(self) -> int:
        return len(self.values)

    def put(self, key: str, value: bytes) -> None:
        if self._is_logged and key not in self._dirty_keys:
            self._dirty_keys[key] = key in self.values
        self.values[key] = value

    def pop(self, key: str) -> bytes | None:
        value = self.values.pop(key, None)
        if self._is_logged and value is not None:
            self._dirty_keys.setdefault(key, True)
        return value

    def clear(self) -> None:
        for key in list(self.values):
            self.pop(key)

    def drain_changelog(self) -> list[tuple[str, bytes | None]]:
        dirty_keys, self._dirty_keys, values = self._dirty_keys, {}, self.values
        return [(key, values.get(key)) for key, existed in dirty_keys.items() if existed or key in values]


class StateManager:
    """The stores of one task. A store's name has no colon, and `chunk` is reserved."""

    def __init__(self, is_logged: bool = True) -> None:
        self.is_logged = is_logged
        """False in a replay and in training. The stores are then never drained, and track no changes."""
        self._restored: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._stores: dict[str, StateStore] = {}

    def __len__(self) -> int:
        return sum(map(len, self._restored.values())) + sum(map(len, self._stores.values()))

    def restore_record(self, key: bytes, value: bytes | None) -> None:
        """Apply a changelog record, before its store is opened."""
        name, _, entry_key = key.decode().partition(":")
        if value is None:
            self._restored[name].pop(entry_key, None)
        else:
            self._restored[name][entry_key] = value

    def get_restored_entry(self, name: str, key: str) -> bytes | None:
        """Return an entry of the store `name`, before that is opened."""
        return self._restored[name].get(key)

    def take_entries(self, name: str) -> dict[str, bytes]:
        """Remove and return the restored entries of a store, to build one for `register_store` from them."""
        return self._restored.pop(name, {})

    def register_store(self, name: str, store: StateStore) -> None:
        self._stores[name] = store

    def open_store(self, name: str) -> KeyValueStore:
        """Return the key-value store of that name, with its restored entries."""
        if name not in self._stores:
            self.register_store(name, KeyValueStore(self.take_entries(name), self.is_logged))
        store = self._stores[name]
        assert isinstance(store, KeyValueStore)
        return store

    def split_entries(self, prefixes: Iterable[str]) -> "StateManager":
        """Move restored entries to a new manager. A prefix is `STORE:` for all of it, or `STORE:ENTRY`."""
        other = StateManager(self.is_logged)
        for name, _, entry_key in (prefix.partition(":") for prefix in prefixes):
            if not entry_key:
                other._restored[name] = self.take_entries(name)
            elif entry_key in self._restored[name]:
                other._restored[name][entry_key] = self._restored[name].pop(entry_key)
        return other

    def drain_changelog(self) -> list[ChangelogRecord]:
        """Return the records that bring the changelog up to date with every store."""
        return [
            (f"{name}:{key}".encode(), value)
            for name, store in self._stores.items()
            for key, value in store.drain_changelog()
        ]
