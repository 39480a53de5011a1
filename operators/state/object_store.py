"""Typed values under a key prefix of a `KeyValueStore`."""

from typing import Generic, TypeVar

import msgspec

from cityahead.operators.state.store import KeyValueStore

Value = TypeVar("Value")


class ObjectStore(Generic[Value]):
    """Read `values` directly, and call `put` after any change to one."""

    def __init__(self, store: KeyValueStore, prefix: str, value_type: type[Value], is_logged: bool) -> None:
        self._store, self._prefix, self._is_logged = store, f"{prefix}:", is_logged
        self.values = {
            key.removeprefix(self._prefix): msgspec.msgpack.decode(value, type=value_type)
            for key, value in store.values.items()
            if key.startswith(self._prefix)
        }

    def put(self, key: str, value: Value) -> None:
        self.values[key] = value
        if self._is_logged:
            self._store.put(self._prefix + key, msgspec.msgpack.encode(value))

    def pop(self, key: str) -> None:
        self.values.pop(key, None)
        self._store.pop(self._prefix + key)
