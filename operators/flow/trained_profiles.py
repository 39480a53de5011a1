"""Adds a version's profiles to the job's, for the part of the training period that the job has not seen."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.flow.profiles import MEAN, WEIGHT, ProfileStore
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import KeyValueStore


class TrainedProfileMerger:
    """In `store`, `first` is the time of the job's first event, and `merged` the start of what is merged.

    A replay of the training data starts with that data, so it merges nothing and sees no later values.
    """

    def __init__(self, profiles: ProfileStore, store: KeyValueStore) -> None:
        self._profiles, self._store = profiles, store
        self._metadata: ModelMetadata | None = None

    def use_model(self, metadata: ModelMetadata, names: list[str]) -> None:
        """Merge the profiles of `metadata` into those of the registered stations, by index in `names`."""
        self._metadata = metadata if "profiles" in metadata.arrays and metadata.trained_until else None
        if self._metadata and "first" in self._store.values:
            if "merged" in self._store.values:
                start_ms = int(self._store.values["merged"])
            else:  # State from before this entry has the profiles if it started after the training period.
                first_ms, (from_ms, until_ms) = int(self._store.values["first"]), _get_period(metadata)
                start_ms = from_ms if first_ms > until_ms else first_ms
            self._merge_stations(names, self._profiles.get_registered_stations(), start_ms)
            self._record_merge(start_ms)

    def record_start(self, time_ms: int) -> None:
        """Store `time_ms` if it is the time of the job's first event."""
        if "first" not in self._store.values:
            self._store.put("first", str(time_ms).encode())
            self._record_merge(time_ms)

    def _record_merge(self, start_ms: int) -> None:
        merged_ms = min(start_ms, _get_period(self._metadata)[0]) if self._metadata else start_ms
        self._store.put("merged", str(merged_ms).encode())

    def merge_new_stations(self, names: list[str], entities: Array) -> None:
        """Merge the version's profiles for the indices `entities` of `names`, which are new to the job."""
        if len(entities):
            self._merge_stations(names, entities, int(self._store.values["first"]))

    def _merge_stations(self, names: list[str], entities: Array, start_ms: int) -> None:
        """The job's profiles of `entities` hold the time from `start_ms` on."""
        if not (metadata := self._metadata):
            return
        from_ms, until_ms = _get_period(metadata)
        unseen_fraction = min(1, (start_ms - from_ms) / max(1, until_ms - from_ms))
        model_indices = {name: index for index, name in enumerate(metadata.stations)}
        known = [
            entity for entity in entities.tolist() if entity < len(names) and names[entity] in model_indices
        ]
        if known and start_ms >= from_ms + metadata.step_ms:
            columns = [model_indices[names[entity]] for entity in known]
            earlier = metadata.arrays["profiles"].unpack()[:, :, columns].astype(np.float32)
            earlier[:, MEAN] **= 2
            # A weight is 1 - (1 - rate) ** value_count, so this scales the number of values.
            earlier[:, WEIGHT] = 1 - (1 - earlier[:, WEIGHT]) ** unseen_fraction
            self._profiles.merge_earlier(known, metadata.channels, earlier)


def _get_period(metadata: ModelMetadata) -> tuple[int, int]:
    return parse_epoch_ms(metadata.trained_from), parse_epoch_ms(metadata.trained_until)
