"""Three brokers, of which one is stopped or frozen."""

import asyncio
import os
import time
import uuid
from pathlib import Path

import pytest
from aiokafka.admin import NewTopic

from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.topics import get_partition_counts
from tests.driver import cli
from tests.kafka.swipes import make_swipe
from tests.live import KafkaTestEnvironment
from tests.operations.probes import metric
from tests.services.kafka import KafkaCluster
from tests.services.process import find_free_port, wait_until
from tests.services.triton import Triton

RECOVERY_TIMEOUT_S = 30


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("cluster"), broker_count=3) as cluster:
        yield cluster


@pytest.fixture
def city(cluster, tmp_path):
    with KafkaTestEnvironment(cluster.address, f"t{uuid.uuid4().hex[:8]}", tmp_path) as city:
        city.wait_until_in_sync(len(cluster.brokers))
        yield city


def test_topic_created_while_a_broker_is_down_has_three_replicas(cluster, city):
    cluster.brokers[2].stop()
    try:
        city.create_topic("card-swipes", partitions=2)
        assert [len(partition["replicas"]) for partition in city.describe_partitions("card-swipes")] == [3, 3]
        assert city.get_topic_config("card-swipes")["min.insync.replicas"] == "2"
    finally:
        cluster.brokers[2].start()


def test_connections_succeed_while_a_bootstrap_broker_is_frozen(cluster, city):
    async def count_partitions():
        async with clients.open_admin(city.settings) as admin:
            return (await get_partition_counts(admin))[city.settings.get_topic("card-swipes")]

    async def connect_many():
        return await asyncio.gather(*(count_partitions() for _ in range(30)), return_exceptions=True)

    city.create_topic("card-swipes", partitions=2)
    with cluster.brokers[0].process.freeze():
        assert asyncio.run(connect_many()) == [2] * 30


@pytest.mark.parametrize("role", ["input leader", "transaction coordinator"])
def test_task_recovers_while_a_broker_stays_frozen(cluster, city, role):
    def get_last_poll_time():
        return metric(port, "last_poll_timestamp_seconds")

    port = find_free_port()
    city.create_topic("card-swipes", partitions=1)
    worker = city.start_worker("destination", http_port=port, session_timeout_ms=15_000)
    city.produce("card-swipes", [make_swipe("before")])
    city.read_messages("destination.predictions", at_least=1)
    if role == "input leader":
        node_id = city.describe_partitions("card-swipes")[0]["leader"]
    else:
        node_id = city.find_transaction_coordinator("destination.0")

    with cluster.brokers[node_id].process.freeze():
        frozen_at = time.time()
        city.produce("card-swipes", [make_swipe("during")])
        predictions = city.read_messages("destination.predictions", at_least=2)
        # The timeouts bound this, not the speed of the machine: a request used to wait for 30 s, repeatedly.
        [_, record] = city.read_records("destination.predictions")
        assert record.timestamp / 1000 - frozen_at < RECOVERY_TIMEOUT_S
        wait_until(lambda: get_last_poll_time() > frozen_at + 1, "a successful poll")
    assert [prediction["entity"] for prediction in predictions] == ["before", "during"]
    assert worker.terminate() == 0


def test_commit_reaches_a_partition_that_has_no_leader(cluster, city):
    """Kafka 4.3 and 4.4.0 drop that partition's commit marker, and the next abort deletes its record."""
    topic, transactional_id = city.settings.get_topic("output"), f"{city.settings.prefix}.writer"

    async def commit_then_abort():
        async with (
            clients.open_admin(city.settings) as admin,
            clients.open_producer(city.settings, transactional_id) as producer,
        ):
            leader = cluster.brokers[(await admin.find_coordinator(transactional_id, 1) + 1) % 3]
            await admin.create_topics([NewTopic(topic, -1, -1, {0: [leader.node_id]})])
            await producer.begin_transaction()
            await producer.send_and_wait(topic, b"committed")
            await asyncio.to_thread(leader.stop)
            try:
                await producer.commit_transaction()
            finally:
                await asyncio.to_thread(leader.start)
            await producer.begin_transaction()
            await producer.send_and_wait(topic, b"aborted")
            await producer.abort_transaction()

    asyncio.run(commit_then_abort())
    city.produce("output", [(None, b"last")])
    wait_until(lambda: b"last" in city.read_values("output"), "the abort marker")
    assert city.read_values("output") == [b"committed", b"last"]


@pytest.mark.timeout(3600)
def test_mibici_through_three_brokers_and_triton_equals_its_replay(city, data, tmp_path):
    """One of the two workers is killed on the way."""
    recording, repo = (
        data / "recordings/mibici.parquet",
        Path(os.environ.get("TEST_MIBICI_REPO", BUNDLED_REPOSITORY)),
    )
    flags = ["--from", "2016-02-12T02:03:10Z", "--explain", "none"]
    cli("replay", "destination", recording, "--repo", repo, "--out", tmp_path / "replay", *flags)
    with Triton(tmp_path / "triton", repo) as triton:
        flags += ["--triton", triton.address]
        killed, survivor = (city.start_worker("destination", *flags, repo=repo) for _ in range(2))
        publisher = city.start("publish", "destination", recording)
        wait_until(
            lambda: city.read_values("destination.predictions"), "the first predictions", 900, pause=0.5
        )
        killed.kill()
        count_at_kill = len(city.read_values("destination.predictions"))
        assert publisher.child.wait() == 0
        survivor.wait_until(lambda: not city.get_lag("destination"), "no lag", seconds=900, pause=1)
    predictions = city.read_values("destination.predictions")
    assert count_at_kill < len(predictions)
    (tmp_path / "live").mkdir()
    (tmp_path / "live/predictions.jsonl").write_bytes(b"\n".join(predictions))
    print(cli("diff", tmp_path / "replay", tmp_path / "live").out)
