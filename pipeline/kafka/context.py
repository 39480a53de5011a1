"""What the tasks of one topology share on a worker, for as long as it stays in the consumer group."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cityahead.pipeline.kafka.input_monitor import InputMonitor
from cityahead.pipeline.kafka.topic_metadata import TopicMetadata, describe_topic
from cityahead.pipeline.kafka.topology import Topology
from cityahead.pipeline.settings import Settings

INPUT_CHECK_INTERVAL_S = 1


class TopicChangedError(Exception):
    """The tasks must be restarted with the topic's current metadata."""


@dataclass
class ConsumerGroupContext:
    topology: Topology
    settings: Settings
    admin: Any
    topics: dict[str, TopicMetadata]
    stopping: asyncio.Event
    stable: asyncio.Event = field(default_factory=asyncio.Event)
    """Clear during a rebalance, when no commit begins."""
    open_commit_count: int = 0
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    input_check_time: float = 0

    @property
    def group_id(self) -> str:
        return f"{self.settings.prefix}.{self.topology.name}"

    @property
    def input_topic(self) -> TopicMetadata:
        return self.topics[self.topology.input]

    @property
    def state_topic(self) -> TopicMetadata:
        return self.topics[self.settings.get_state_topic(self.topology.name)]

    @cached_property
    def input_monitor(self) -> InputMonitor:
        return InputMonitor(self.admin, self.group_id, self.input_topic, self.state_topic)

    async def verify_input(self) -> None:
        """Raise `TopicChangedError` if the input topic has been recreated or reconfigured."""
        expected, now = self.input_topic, time.monotonic()
        if now - self.input_check_time > INPUT_CHECK_INTERVAL_S:
            if await describe_topic(self.admin, expected.name, bool(expected.cleanup_policy)) != expected:
                raise TopicChangedError(expected.name)
            self.input_check_time = now
