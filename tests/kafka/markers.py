"""Writes a commit marker to one partition, as a transaction coordinator does."""

from aiokafka import TopicPartition
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    TaggedFields,
)

TOPIC, TAGS = ("topic", CompactString("utf-8")), ("tags", TaggedFields)
COORDINATOR_EPOCH = 0


class WriteTxnMarkersResponseV1(Response):
    API_KEY, API_VERSION = 27, 1
    _TOPICS = CompactArray(
        TOPIC, ("partitions", CompactArray(("index", Int32), ("error", Int16), TAGS)), TAGS
    )
    SCHEMA = Schema(("markers", CompactArray(("producer_id", Int64), ("topics", _TOPICS), TAGS)), TAGS)


class WriteTxnMarkersRequestV1(RequestStruct):
    API_KEY, API_VERSION, FLEXIBLE_VERSION = 27, 1, True
    RESPONSE_TYPE = WriteTxnMarkersResponseV1
    _MARKER = (
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("is_commit", Boolean),
        ("topics", CompactArray(TOPIC, ("partitions", CompactArray(Int32)), TAGS)),
        ("coordinator_epoch", Int32),
        TAGS,
    )
    SCHEMA = Schema(("markers", CompactArray(*_MARKER)), TAGS)


class CommitMarkerRequest(Request[WriteTxnMarkersRequestV1]):
    API_KEY = 27

    def __init__(self, producer_id, producer_epoch, topic, partition):
        self._marker = producer_id, producer_epoch, True, [(topic, [partition], {})], COORDINATOR_EPOCH, {}

    def build(self, request_class):
        return request_class([self._marker], {})


async def write_commit_marker(producer, topic, partition):
    """Commit the open transaction of `producer` on one partition, without its coordinator."""
    manager, client = producer._txn_manager, producer.client
    request = CommitMarkerRequest(manager.producer_id, manager.producer_epoch, topic, partition)
    response = await client.send(
        client.cluster.leader_for_partition(TopicPartition(topic, partition)), request
    )
    assert response.to_object()["markers"][0]["topics"][0]["partitions"][0]["error"] == 0
