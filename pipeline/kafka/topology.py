"""Describes what a consumer group runs: one input topic, a processor per task, and output topics."""

import zlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from cityahead.operators.interfaces import StateMigration
from cityahead.operators.state.store import StateManager
from cityahead.pipeline.codecs.output_encoder import OutputEncoder
from cityahead.pipeline.interfaces import Processor, Source
from cityahead.pipeline.kafka.partitioner import KeyHash
from cityahead.pipeline.kafka.reader import GetEventTimes
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata


@dataclass(frozen=True)
class OutputTopic:
    name: str
    key_field: str | None
    """None if the messages are already encoded, as the binary columns `key` and `value`."""
    hash_key: KeyHash = zlib.crc32
    encoder: OutputEncoder | None = None
    """Converts the messages from JSON to Avro or Protobuf."""


@dataclass(frozen=True)
class KeyRouting:
    migration: StateMigration
    get_event_times: GetEventTimes
    """Orders the records that a task reads from several partitions."""


@dataclass(frozen=True)
class Topology:
    name: str
    """The group is `PREFIX.NAME`, and the state topic `PREFIX.NAME.state`."""
    input: str
    outputs: dict[str, OutputTopic]
    """By the names that the processor uses. One of them is `dead-letters`."""
    partition_count: int
    """For the topics that do not exist yet."""
    create_processor: Callable[[StateManager, dict[str, TopicMetadata]], Processor]
    """Takes a task's restored state, and the topology's topics by name."""
    get_event_times: GetEventTimes | None = None
    """With this, one task reads every partition, and merges their records by these times."""
    key_routing: KeyRouting | None = None
    """With this, a task gets the records of its keys from all partitions, and no other records."""
    max_in_flight: int = 1
    run_in_background: Callable[[], Coroutine[Any, Any, None]] | None = None
    prepare_task: Callable[[StateManager, Source], Coroutine[Any, Any, None]] | None = None
    """Runs before `create_processor`. The task reads the source again from the same offsets."""

    @property
    def topic_names(self) -> list[str]:
        """Of the input and the outputs."""
        return [self.input, *(output.name for output in self.outputs.values())]

    @property
    def reset_command(self) -> str:
        return f"cityahead reset {self.name.replace('.bridge', ' --bridge')}"

    def count_tasks(self, input_topic: TopicMetadata) -> int:
        return 1 if self.get_event_times else input_topic.partition_count
