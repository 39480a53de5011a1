"""Dense indices for the names of stations or sensors, and how long each has been reporting."""

import heapq

MAX_ENTITIES = 10_000


class EntityIndex:
    """A new entity takes the smallest unused index. An age is `AdmissionController.elapsed_steps`."""

    def __init__(self, indices: dict[str, int]) -> None:
        self.indices = indices
        self.names = [""] * (max(indices.values(), default=-1) + 1)
        """By index, with "" for an unused one."""
        for name, index in indices.items():
            self.names[index] = name
        self._unused = [index for index, name in enumerate(self.names) if not name]
        self.first_seen: dict[str, int] = {}
        """The job's age at the entity's first event."""
        self.last_seen: dict[str, int] = {}
        """The job's age at its last event."""

    def add_entity(self, name: str, age: int) -> None:
        """Assign an index to the new entity `name`, which is first seen at the job's `age`."""
        index = self.indices[name] = heapq.heappop(self._unused) if self._unused else len(self.names)
        self.names[index : index + 1] = [name]
        self.first_seen[name] = self.last_seen[name] = age

    def delete_entity(self, name: str) -> None:
        """Make the index of `name` available to another entity."""
        index = self.indices.pop(name)
        del self.first_seen[name], self.last_seen[name]
        self.names[index] = ""
        heapq.heappush(self._unused, index)
