"""Workers as real processes on a real broker."""

import asyncio
import math

import msgspec
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import GroupCoordinatorNotAvailableError

from cityahead.operators.registry import find_job
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.buffer import ProducerBuffer
from cityahead.pipeline.kafka.publish import publish
from cityahead.pipeline.kafka.subscribe import list_topic_partitions, read_topics
from cityahead.pipeline.kafka.topic_metadata import describe_topic
from cityahead.pipeline.kafka.topics import ensure_topic, get_partition_counts
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.settings import Settings
from tests.driver import CITYAHEAD
from tests.services.process import Process, wait_until


class KafkaTestEnvironment:
    def __init__(self, brokers, prefix, folder):
        self.settings = Settings(brokers=brokers, prefix=prefix, partitions=2)
        self.flags = ["--brokers", brokers, "--prefix", prefix]
        self.folder = folder
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def start(self, *words, program=(CITYAHEAD,), **settings):
        """Any command on these topics. `settings` go in as variables."""
        settings = {"partitions": self.settings.partitions, "session_timeout_ms": 4000, **settings}
        variables = {f"CITYAHEAD_{name.upper()}": str(value) for name, value in settings.items()}
        log = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(Process([*program, *words, *self.flags], log, variables))
        return self.processes[-1]

    def start_worker(self, *words, repo=BUNDLED_REPOSITORY, **settings):
        """Returns once it has joined its group."""
        worker = self.start("run", *words, "--repo", repo, **settings)
        worker.wait_until(lambda: "units assigned" in worker.output(), "the worker to join")
        return worker

    def call_admin(self, act):
        async def run():
            async with clients.open_admin(self.settings) as admin:
                return await act(admin)

        return asyncio.run(run())

    def create_topic(self, name, partitions):
        return self.call_admin(
            lambda admin: ensure_topic(admin, self.settings, self.settings.get_topic(name), partitions)
        )

    def describe_partitions(self, name):
        [topic] = self.call_admin(lambda admin: admin.describe_topics([self.settings.get_topic(name)]))
        return sorted(topic["partitions"], key=lambda partition: partition["partition"])

    def get_topic_config(self, name):
        resource = ConfigResource(ConfigResourceType.TOPIC, self.settings.get_topic(name))
        [response] = self.call_admin(lambda admin: admin.describe_configs([resource]))
        return {entry[0]: entry[1] for entry in response.resources[0][-1]}

    def set_topic_config(self, name, changes):
        changes = {key: str(value) for key, value in changes.items()}
        # AlterConfigs resets every key that the request omits.
        config = {"cleanup.policy": self.get_topic_config(name)["cleanup.policy"], **changes}
        resource = ConfigResource(ConfigResourceType.TOPIC, self.settings.get_topic(name), config)
        self.call_admin(lambda admin: admin.alter_configs([resource]))
        wait_until(lambda: self.get_topic_config(name).items() >= changes.items(), f"the config of {name}")

    def find_transaction_coordinator(self, task_name):
        """Return the node id for a task such as `flow.0`."""
        return self.call_admin(lambda admin: admin.find_coordinator(f"{self.settings.prefix}.{task_name}", 1))

    def wait_until_in_sync(self, broker_count):
        """Wait until every broker is unfenced and every replica is in sync."""

        async def is_in_sync(admin):
            partitions = [p for topic in await admin.describe_topics() for p in topic["partitions"]]
            brokers = (await admin.describe_cluster())["brokers"]
            return len(brokers) == broker_count and all(
                len(p["isr"]) == len(p["replicas"]) for p in partitions
            )

        wait_until(lambda: self.call_admin(is_in_sync), "all replicas to be in sync", seconds=240, pause=0.5)

    def publish(self, job, events):
        asyncio.run(publish(self.settings, find_job(job), split_into_batches(events, "test")))

    def produce(self, name, pairs, partition=0):
        """Raw keys and values, to a topic such as `card-swipes`."""
        self.produce_to_partitions({(name, partition): pairs})

    def produce_to_partitions(self, outgoing):
        async def run():
            async with (
                clients.open_admin(self.settings) as admin,
                clients.open_producer(self.settings) as producer,
            ):
                buffer = ProducerBuffer(producer)
                for (name, partition), records in outgoing.items():
                    buffer.add_records(
                        await describe_topic(admin, self.settings.get_topic(name)), partition, records
                    )
                await buffer.flush_records()

        asyncio.run(run())

    def get_lag(self, job, group=None):
        """By the group's offsets, as a lag tool sees it."""

        async def measure(admin):
            offsets = await admin.list_consumer_group_offsets(group or f"{self.settings.prefix}.{job}")
            partitions = await list_topic_partitions(
                self.settings, [self.settings.get_topic(find_job(job).topic)]
            )
            async with clients.open_consumer(self.settings) as consumer:
                ends = await consumer.end_offsets(partitions)
            return sum(end - (max(0, offsets[p].offset) if p in offsets else 0) for p, end in ends.items())

        try:
            return self.call_admin(measure)
        except GroupCoordinatorNotAvailableError:  # A new broker elects one on first use.
            return math.inf

    def has_topic(self, name):
        return self.settings.get_topic(name) in self.call_admin(get_partition_counts)

    def read_values(self, name):
        """Return the committed values of a topic, undecoded."""

        async def run():
            parts = read_topics(self.settings, [self.settings.get_topic(name)], True, True)
            return [record.value async for part in parts for record in part]

        return asyncio.run(run())

    def read_records(self, name):
        """All that is committed so far to a topic such as `flow.scores`."""

        async def run():
            return [
                record async for part in read_topics(self.settings, [topic], True, True) for record in part
            ]

        topic = self.settings.get_topic(name)
        return asyncio.run(run()) if self.has_topic(name) else []

    def read_predictions(self, job, at_least=0):
        """Return the committed predictions as dicts, with the default of each field that they omit."""
        messages = self.read_messages(f"{job}.predictions", at_least)
        return msgspec.to_builtins(msgspec.convert(messages, list[find_job(job).prediction]))

    def read_messages(self, name, at_least=0):
        """The decoded messages, once there are that many."""

        def enough():
            return len(records := self.read_records(name)) >= at_least and [records]

        [records] = wait_until(enough, f"{at_least} messages on {name}")
        return [msgspec.json.decode(record.value) for record in records]
