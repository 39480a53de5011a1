"""The records of a state topic: one per state entry, and a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from aiokafka import TopicPartition

from cityahead.errors import CityaheadError
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.kafka.partitioner import KeyValue

CHECKPOINT_KEY = b"checkpoint"
CHUNK_PREFIX = b"chunk:"
MAX_CHUNK_PREFIX_BYTES = 16
PLAIN_FORMAT, CHUNKED_FORMAT = 1, 2


class Routing(msgspec.Struct, kw_only=True):
    """What a task that routes by key tells its peers, in its checkpoint and as group offset metadata."""

    scope: str
    """Identifies the state topic and the input topic. Group offsets outlive both."""
    partitioner: str
    """The key hash that assigns each key to its task."""
    partition: int
    """The task's own input partition."""
    start_offset: int
    """In `partition`, where routing began. The state held the effect of every earlier record."""
    misplaced_end_offset: int = 0
    """From this offset up to the checkpoint's, `partition` holds no record of another task."""
    has_foreign_entries: bool = False
    """Whether the state still holds keys that other tasks must copy."""


class Checkpoint(msgspec.Struct, kw_only=True):
    format: int = PLAIN_FORMAT
    """`CHUNKED_FORMAT` while any value is stored in chunks."""
    input: str
    input_id: str | None = None
    partitions: int
    offsets: dict[int, int]
    version: int
    routing: Routing | None = None

    def build_group_offsets(self) -> dict[TopicPartition, tuple[int, str]]:
        """Return the offset and the metadata to commit for each of the task's own partitions."""
        partitions = [self.routing.partition] if self.routing else self.offsets
        metadata = msgspec.json.encode(self.routing).decode() if self.routing else ""
        return {TopicPartition(self.input, p): (self.offsets[p], metadata) for p in partitions}

    def is_input_recreated(self, topic_id: str | None) -> bool:
        """Return whether the offsets belong to a deleted topic that had the name of topic `topic_id`."""
        return (
            None not in (self.input_id, topic_id) and self.input_id != topic_id and any(self.offsets.values())
        )


def parse_checkpoint(value: bytes) -> Checkpoint:
    state_format = msgspec.json.decode(value).get("format")
    if state_format not in (PLAIN_FORMAT, CHUNKED_FORMAT):
        raise CityaheadError(
            f"the state has format {state_format}, and this release reads up to {CHUNKED_FORMAT}: "
            "upgrade cityahead"
        )
    return msgspec.json.decode(value, type=Checkpoint)


class Changelog:
    """Converts between one task's state and the records of its partition.

    A value too large for one record is stored under the keys `chunk:INDEX:KEY`, and `KEY` is deleted.
    """

    def __init__(self, max_record_bytes: int) -> None:
        self._max_record_bytes = max_record_bytes
        self._chunk_counts: dict[bytes, int] = {}
        self._restored_chunks: dict[bytes, dict[int, bytes | None]] = defaultdict(dict)
        self._restored_state = StateManager()
        self._restored_checkpoint: bytes | None = None

    def restore_record(self, key: bytes, value: bytes | None) -> None:
        """Apply the partition's next record."""
        if key == CHECKPOINT_KEY:
            self._restored_checkpoint = value
        elif key.startswith(CHUNK_PREFIX):
            _, index, entry_key = key.split(b":", 2)
            self._restored_chunks[entry_key][int(index)] = value
        else:
            self._restored_state.restore_record(key, value)

    def finish_restore(self) -> tuple[StateManager, Checkpoint | None]:
        """Return what the restored records hold. The checkpoint is None for a new task."""
        while self._restored_chunks:
            key, by_index = self._restored_chunks.popitem()
            if chunks := [chunk for _, chunk in sorted(by_index.items()) if chunk is not None]:
                self._chunk_counts[key] = len(chunks)
                self._restored_state.restore_record(key, b"".join(chunks))
        checkpoint = self._restored_checkpoint
        return self._restored_state, parse_checkpoint(checkpoint) if checkpoint else None

    def build_records(self, changes: Iterable[KeyValue], checkpoint: Checkpoint) -> Iterator[KeyValue]:
        """Yield the records that store `changes`, and then `checkpoint`."""
        max_bytes, chunk_counts = self._max_record_bytes, self._chunk_counts
        for key, value in changes:
            assert key is not None
            if key in chunk_counts or (value and len(key) + len(value) > max_bytes):
                yield from self._build_chunk_records(key, value)
            else:
                yield key, value
        state_format = CHUNKED_FORMAT if chunk_counts else PLAIN_FORMAT
        yield CHECKPOINT_KEY, msgspec.json.encode(msgspec.structs.replace(checkpoint, format=state_format))

    def _build_chunk_records(self, key: bytes, value: bytes | None) -> Iterator[KeyValue]:
        previous_count = self._chunk_counts.pop(key, 0)
        chunks = []
        if value and len(key) + len(value) > self._max_record_bytes:
            chunk_bytes = self._max_record_bytes - len(key) - MAX_CHUNK_PREFIX_BYTES
            chunks = [value[start : start + chunk_bytes] for start in range(0, len(value), chunk_bytes)]
            self._chunk_counts[key] = len(chunks)
        yield key, None if chunks else value
        for index in range(max(previous_count, len(chunks))):
            yield b"%b%d:%b" % (CHUNK_PREFIX, index, key), chunks[index] if index < len(chunks) else None
