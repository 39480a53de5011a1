"""Records as confluent-kafka's serializers write and read them."""

import json
from types import SimpleNamespace

from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

CONFIG = {"subject.name.strategy": topic_subject_name_strategy}
AVRO_SWIPE = {
    "type": "record",
    "name": "Swipe",
    "fields": [
        {"name": "card", "type": "string"},
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "station", "type": ["null", "string"]},
        {"name": "action", "type": {"type": "enum", "name": "Action", "symbols": ["enter", "exit"]}},
    ],
}
PROTOBUF_FILES = [
    """name: "action.proto" package: "fare" syntax: "proto3"
    enum_type {name: "Action" value {name: "enter" number: 0} value {name: "exit" number: 1}}""",
    """name: "swipe.proto" package: "fare" syntax: "proto3"
    dependency: ["action.proto", "google/protobuf/timestamp.proto"]
    message_type {
      name: "Swipe"
      field {name: "card" number: 1 type: TYPE_STRING}
      field {name: "time" number: 2 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp"}
      field {name: "station" number: 3 type: TYPE_STRING}
      field {name: "action" number: 4 type: TYPE_ENUM type_name: ".fare.Action"}
    }
    message_type {
      name: "Depot"
      nested_type {
        name: "Count"
        field {name: "time" number: 1 type: TYPE_INT64}
        field {name: "entries" number: 2 type: TYPE_INT32}
        field {name: "exits" number: 3 type: TYPE_INT32 oneof_index: 0 proto3_optional: true}
        oneof_decl {name: "_exits"}
      }
    }""",
]


def get_protobuf_class(name):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in PROTOBUF_FILES:
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"fare.{name}"))


def create_client(registry):
    return SchemaRegistryClient({"url": registry.url})


def serialize_record(serializer, value, key=None):
    context = SerializationContext("input", MessageField.VALUE, [])
    return SimpleNamespace(key=key, value=serializer(value, context), headers=context.headers)


def create_swipe_serializer(registry, format_name, **config):
    """Return a serializer of swipes whose time is in epoch milliseconds."""
    client, config = create_client(registry), CONFIG | config
    if format_name == "avro":
        return AvroSerializer(client, json.dumps(AVRO_SWIPE), conf=config)
    if format_name == "json":
        return JSONSerializer(json.dumps({"title": "Swipe", "type": "object"}), client, conf=config)
    swipe_class = get_protobuf_class("Swipe")
    serializer = ProtobufSerializer(swipe_class, client, config)

    def serialize_swipe(swipe, context):
        time = {"seconds": swipe["time"] // 1000, "nanos": swipe["time"] % 1000 * 10**6}
        return serializer(swipe_class(**swipe | {"time": time}), context)

    return serialize_swipe


def deserialize_avro(registry, value):
    return AvroDeserializer(create_client(registry), conf=CONFIG)(
        value, SerializationContext("output", MessageField.VALUE)
    )
