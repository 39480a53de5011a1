"""A dictionary of bounded size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class LruCache(OrderedDict[Key, Value], Generic[Key, Value]):
    """An LRU cache of at most `max_size` entries."""

    def __init__(self, max_size: int, create_value: Callable[[], Value]) -> None:
        super().__init__()
        self._max_size, self._create_value = max_size, create_value

    def get_or_create(self, key: Key) -> Value:
        """Return the value of `key`, created if missing, and mark it as the most recently used."""
        if key in self:
            self.move_to_end(key)
        else:
            self[key] = self._create_value()
            if len(self) > self._max_size:
                self.popitem(last=False)
        return self[key]
