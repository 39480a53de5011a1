"""The files of a replay: messages as JSON Lines or Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet
from msgspec import inspect

from cityahead.operators.alerts.messages import ALERT_JOBS, ALERT_OUTPUTS
from cityahead.operators.columns import Messages
from cityahead.operators.interfaces import Job
from cityahead.operators.messages import DeadLetter, Score
from cityahead.pipeline.codecs.json_encoder import encode_lines

FORMATS = ("jsonl", "parquet")
ROW_GROUP_SIZE = 8192
_SCALAR_TYPES = {
    inspect.BoolType: pa.bool_(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BytesType: pa.binary(),
}
_encoder = msgspec.json.Encoder()


def _get_arrow_type(type_info: inspect.Type) -> pa.DataType:
    match type_info:
        case inspect.StructType(fields=fields):
            return pa.struct({field.encode_name: _get_arrow_type(field.type) for field in fields})
        case inspect.DictType(value_type=value):
            return pa.map_(pa.string(), _get_arrow_type(value))
        case inspect.CollectionType(item_type=item) | inspect.TupleType(item_types=[item, *_]):
            return pa.list_(_get_arrow_type(item))
        case inspect.UnionType(types=types):
            first, *others = {_get_arrow_type(t) for t in types if not isinstance(t, inspect.NoneType)}
            return pa.string() if others else first
    return _SCALAR_TYPES.get(type(type_info), pa.string())


def get_message_types(job: Job) -> dict[str, Any]:
    """Return the message type of each output of `job`, by output name."""
    factor: Any = job.factor
    explanation = msgspec.defstruct("Explanation", [("factors", list[factor])], bases=(job.explanation,))
    return {
        "predictions": job.prediction,
        "explanations": explanation,
        "scores": Score,
        "dead-letters": DeadLetter,
        **(ALERT_OUTPUTS if job.name in ALERT_JOBS else {}),
    }


class JsonLinesFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, messages: Messages) -> None:
        self._file.write(encode_lines(messages))


class ParquetFile:
    """Writes messages of `message_type` to `file`, with one column per field."""

    def __init__(self, file: BinaryIO, message_type: Any) -> None:
        self._type, self._buffered = _get_arrow_type(inspect.type_info(message_type)), list[pa.RecordBatch]()
        self._writer, self._buffered_row_count = pa.parquet.ParquetWriter(file, pa.schema(self._type)), 0

    def write(self, messages: Messages) -> None:
        if isinstance(messages, pa.RecordBatch):
            structs = messages.to_struct_array().cast(self._type)
        else:
            rows = msgspec.to_builtins(messages, builtin_types=[bytes])
            for row in rows if isinstance(messages[0], DeadLetter) else ():
                row["source"] = {name: str(value) for name, value in row["source"].items()}
            structs = pa.array(rows, self._type)
        self._buffered.append(pa.RecordBatch.from_struct_array(structs))
        self._buffered_row_count += len(structs)
        if self._buffered_row_count >= ROW_GROUP_SIZE:
            self._flush()

    def _flush(self) -> None:
        if self._buffered:
            self._writer.write_table(pa.Table.from_batches(self._buffered))
        self._buffered, self._buffered_row_count = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()


def find_output_file(directory: Path, name: str) -> Path | None:
    """Return the file of the output `name` in `directory`, in either format, or None."""
    return next((path for extension in FORMATS if (path := directory / f"{name}.{extension}").exists()), None)


def read_messages(path: Path | None) -> Iterator[bytes]:
    """Yield each message in `path` as JSON. In messages from Parquet, omitted fields are null."""
    if path and path.suffix == ".parquet":
        with pa.parquet.ParquetFile(path, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(1024):
                yield from map(_encoder.encode, batch.to_pylist(maps_as_pydicts="strict"))
    elif path:
        with path.open("rb") as file:
            yield from filter(None, map(bytes.strip, file))
