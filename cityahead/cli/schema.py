from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from cityahead.operators.registry import JOB_NAMES, find_job

SchemaFormat = StrEnum("SchemaFormat", "json avro protobuf")


def schema(
    job_name: Annotated[str | None, Argument(metavar="[JOB]")] = None,
    schema_format: Annotated[SchemaFormat, Option("--format", help="The schema language.")] = SchemaFormat[
        "json"
    ],
) -> None:
    """Print the schemas of each job's messages. Avro and Protobuf have those of the outputs."""
    import msgspec

    from cityahead.operators.arrivals.messages import Arrival
    from cityahead.pipeline.codecs.event_parser import build_event_type
    from cityahead.pipeline.codecs.formats import create_writer
    from cityahead.pipeline.recordings.outputs import get_message_types

    schemas = {}
    for job in map(find_job, [job_name] if job_name else JOB_NAMES):
        output_types = get_message_types(job) | ({"arrivals": Arrival} if job.name == "destination" else {})
        if schema_format == "json":
            event: Any = build_event_type(job.schema)
            types_by_name = {"input": event | list[event], **output_types}
            schemas[job.name] = {name: msgspec.json.schema(type_) for name, type_ in types_by_name.items()}
        else:
            schemas[job.name] = {
                name: create_writer(schema_format, type_).schema for name, type_ in output_types.items()
            }
    print(msgspec.json.format(msgspec.json.encode(schemas[job_name] if job_name else schemas)).decode())
