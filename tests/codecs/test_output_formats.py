import asyncio
import base64
import json
from types import SimpleNamespace

import msgspec
import pytest
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from msgspec import inspect

from cityahead.errors import CityaheadError
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.codecs.output_encoder import OutputEncoder
from cityahead.pipeline.recordings.outputs import get_message_types
from cityahead.pipeline.settings import Settings
from tests.codecs.serializers import CONFIG, deserialize_avro
from tests.codecs.test_transcoder import transcode_records
from tests.driver import cli

SCALARS = {
    inspect.BoolType: True,
    inspect.IntType: 0,
    inspect.FloatType: 0.1,
    inspect.StrType: "é",
    inspect.BytesType: "/wA=",
}


def make_example(type_info, alternative):
    """Return a JSON value of the type, with the first (0) or last (-1) `alternative` of each union."""
    match type_info:
        case inspect.StructType(fields=fields):
            return {field.encode_name: make_example(field.type, alternative) for field in fields}
        case inspect.DictType(value_type=value):
            return {"a": make_example(value, alternative), "b": make_example(value, 0)}
        case inspect.CollectionType(item_type=item) | inspect.TupleType(item_types=[item, *_]):
            return [make_example(item, alternative)] * 2
        case inspect.UnionType(types=types):
            return make_example(types[alternative], alternative)
        case inspect.LiteralType(values=values):
            return values[0]
    return SCALARS.get(type(type_info))


def encode_example(registry, format_name, message_type, alternative=0):
    """Return an example message, and its record value in `format_name`."""
    message = msgspec.convert(make_example(inspect.type_info(message_type), alternative), message_type)
    settings = Settings(schema_registry=registry.url, output_format=format_name)
    encoder = OutputEncoder(settings, "output", message_type)
    asyncio.run(encoder.register_schema(asyncio.Event()))
    [(_, value)] = encoder.encode_records([(None, msgspec.json.encode(message))])
    return message, value


@pytest.mark.parametrize("format_name", ["avro", "protobuf"])
@pytest.mark.parametrize("job", JOB_NAMES)
def test_every_output_is_read_back_unchanged(registry, job, format_name):
    for message_type in get_message_types(find_job(job)).values():
        for alternative in (0, -1):
            message, value = encode_example(registry, format_name, message_type, alternative)
            [record] = transcode_records(registry, SimpleNamespace(key=None, value=value, headers=()))
            assert msgspec.json.decode(record.value, type=message_type) == message


def test_confluent_deserializers_read_a_forecast(registry):
    message, value = encode_example(registry, "avro", find_job("flow").prediction)
    assert deserialize_avro(registry, value) == msgspec.to_builtins(message)
    message, value = encode_example(registry, "protobuf", find_job("flow").prediction)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(registry.schemas[-1]["schema"])))
    forecast_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("cityahead.Forecast"))
    forecast = ProtobufDeserializer(forecast_class, CONFIG)(
        value, SerializationContext("output", MessageField.VALUE)
    )
    assert (forecast.entity, list(forecast.forecast["a"].values)) == (message.entity, message.forecast["a"])


def test_schema_command_prints_both_formats():
    avro, protobuf = (
        json.loads(cli("schema", "flow", "--format", name).out) for name in ("avro", "protobuf")
    )
    assert {
        "name": "forecast",
        "type": {"type": "map", "values": {"type": "array", "items": "double"}},
    } in avro["predictions"]["fields"]
    assert "map<string, DoubleListWrapper> forecast = " in protobuf["predictions"]


def test_output_format_needs_a_registry():
    with pytest.raises(CityaheadError, match="output_format=avro needs the setting schema_registry"):
        OutputEncoder(Settings(output_format="avro"), "output", find_job("flow").prediction)
