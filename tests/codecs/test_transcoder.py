import base64
import json
import ssl
from datetime import date, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

from cityahead.operators.registry import find_job
from cityahead.pipeline.codecs.json_decoder import JsonDecoder
from cityahead.pipeline.codecs.schema_registry import RegistryUnavailableError, SchemaRegistry
from cityahead.pipeline.codecs.transcoder import Transcoder
from cityahead.pipeline.recordings.batches import to_event_dicts
from cityahead.pipeline.settings import Settings
from tests.codecs.serializers import (
    AVRO_SWIPE,
    CONFIG,
    create_client,
    create_swipe_serializer,
    get_protobuf_class,
    serialize_record,
)
from tests.services.certificates import Certificates
from tests.services.schema_registry import serve_registry

SWIPE = {"card": "007", "time": 1_799_049_731_123, "station": "Opera", "action": "enter"}
JOB = find_job("destination")


def transcode_records(registry, *records, **settings):
    transcoder = Transcoder(SchemaRegistry(Settings(schema_registry=registry.url, **settings)))
    transcoder.load_schemas(transcoder.convert_records(records))
    assert transcoder.convert_records(records) == []
    return records


def decode_records(*records):
    return JsonDecoder(JOB, JOB.schema).decode(records)


@pytest.mark.parametrize("format_name", ["avro", "protobuf", "json"])
@pytest.mark.parametrize("framing", ["id", "guid", "header"])
def test_swipe_in_each_format_and_framing(registry, format_name, framing):
    config = {} if framing == "id" else {"schema.id.serializer": header_schema_id_serializer}
    record = serialize_record(create_swipe_serializer(registry, format_name, **config), SWIPE, b"007")
    if framing == "guid":
        record.value, record.headers = record.headers[0][1] + record.value, []
    if (format_name, framing) != ("json", "header"):  # That value is plain JSON.
        [rejected] = decode_records(record)
        assert "Avro, Protobuf" in rejected.detail and "set schema_registry" in rejected.detail
    [events] = decode_records(*transcode_records(registry, record))
    assert to_event_dicts(events) == [SWIPE]


def test_evolved_avro_schema_with_a_reference_and_an_avro_key(registry):
    client, context = create_client(registry), {"name": "gate", "type": ["null", "string"], "default": None}
    client.register_schema(
        "swipe", Schema(json.dumps(AVRO_SWIPE | {"fields": [context, *AVRO_SWIPE["fields"]]}), "AVRO")
    )
    array = Schema('{"type": "array", "items": "Swipe"}', "AVRO", [SchemaReference("Swipe", "swipe", 1)])
    prefix = b"\0" + client.register_schema("swipes", array).to_bytes(4)
    key = serialize_record(AvroSerializer(client, '"string"', conf=CONFIG), "007").value
    old, new = (serialize_record(create_swipe_serializer(registry, "avro"), SWIPE, key) for _ in range(2))
    new.value = prefix + b"\2" + b"\2\2A" + new.value[5:] + b"\0"  # One item, whose gate is "A".
    [events] = decode_records(*transcode_records(registry, old, new))
    assert to_event_dicts(events) == [SWIPE, SWIPE] and json.loads(new.value)[0]["gate"] == "A"


def test_avro_logical_types_and_null(registry):
    types = {
        "local": {"type": "long", "logicalType": "local-timestamp-micros"},
        "day": {"type": "int", "logicalType": "date"},
        "level": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2},
        "absent": ["null", "double"],
    }
    schema = {
        "type": "record",
        "name": "Reading",
        "fields": [{"name": n, "type": t} for n, t in types.items()],
    }
    value = {
        "local": datetime.fromisoformat("2027-03-02T10:00"),
        "day": date(2027, 3, 2),
        "level": Decimal("1.25"),
        "absent": None,
    }
    record = serialize_record(AvroSerializer(create_client(registry), json.dumps(schema), conf=CONFIG), value)
    transcode_records(registry, record)
    assert json.loads(record.value) == {
        "local": "2027-03-02T10:00:00",
        "day": "2027-03-02",
        "level": 1.25,
        "absent": None,
    }


def test_nested_protobuf_message_keeps_zeros_and_has_null_for_unset_fields(registry):
    count_class = get_protobuf_class("Depot.Count")
    serializer = ProtobufSerializer(count_class, create_client(registry), CONFIG)
    [record] = transcode_records(registry, serialize_record(serializer, count_class(time=SWIPE["time"])))
    assert json.loads(record.value) == {"time": SWIPE["time"], "entries": 0, "exits": None}


@pytest.mark.parametrize("format_name", ["avro", "protobuf", "json"])
def test_corrupt_payload_and_unknown_id_are_rejected_with_their_bytes(registry, format_name):
    cut, unknown = (serialize_record(create_swipe_serializer(registry, format_name), SWIPE) for _ in range(2))
    cut.value, unknown.value = values = cut.value[:-3], b"\0\0\0\1\0" + unknown.value[5:]
    first, second = decode_records(*transcode_records(registry, cut, unknown))
    assert (
        "does not fit" in first.detail and "id 256, but schema_registry has no such schema" in second.detail
    )
    assert (cut.value, unknown.value) == values


@pytest.mark.parametrize(
    ("settings", "authorization"),
    [
        (
            {"schema_registry_username": "u", "schema_registry_password": "p"},
            f"Basic {base64.b64encode(b'u:p').decode()}",
        ),
        ({"schema_registry_token": "t"}, "Bearer t"),
    ],
)
def test_authentication(registry, settings, authorization):
    record = serialize_record(create_swipe_serializer(registry, "avro"), SWIPE)
    registry.authorization = authorization
    with pytest.raises(RegistryUnavailableError, match="401"):
        transcode_records(registry, record)
    assert json.loads(transcode_records(registry, record, **settings)[0].value)["card"] == "007"


def test_tls_is_verified(tmp_path):
    certificates = Certificates(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificates.certificate, certificates.key)
    with serve_registry(context) as registry:
        with pytest.raises(RegistryUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            SchemaRegistry(Settings(schema_registry=registry.url)).register_schema("s", "AVRO", '"int"')
        settings = Settings(schema_registry=registry.url, schema_registry_ca=certificates.ca)
        assert SchemaRegistry(settings).register_schema("s", "AVRO", '"int"') == 1
