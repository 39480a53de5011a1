"""The base classes of the views, which hold one job's predictions and explanations."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import msgspec

from cityahead.pipeline.dashboard.message_log import MessageLog
from cityahead.pipeline.http.errors import RequestError

Kind = Literal["destinations", "timeseries", "scenes"]
Time = Annotated[datetime, msgspec.Meta(tz=True)]
EPOCH, MILLISECOND = datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1)
EXPLANATION_BYTES_DIVISOR = 4


def to_epoch_ms(time: datetime) -> int:
    return (time - EPOCH) // MILLISECOND


def format_time(time_ms: int) -> str:
    """Return `time_ms` as the messages write it."""
    return (EPOCH + time_ms * MILLISECOND).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class MessageHeader(msgspec.Struct, gc=False):
    """The fields that identify a prediction or an explanation."""

    entity: str
    time: Time
    scene: str | None = None


decode_header = msgspec.json.Decoder(MessageHeader).decode


class View:
    """Takes JSON messages. An invalid one raises `ValueError` and leaves the view unchanged."""

    kind: Kind | None = None
    backlog = 20_000
    """The number of messages before each partition's end offset at which reading starts."""
    version: int | None = None
    """The model version of the newest prediction."""
    step_ms: int | None = None

    def __init__(self, max_bytes: int | None) -> None:
        """`max_bytes` limits the stored predictions. With None, all are retained."""

    def add_prediction(self, message: bytes) -> None:
        pass

    def add_explanation(self, message: bytes) -> None:
        pass


class EntityView(View):
    """Retains the messages themselves, which is only allowed if an entity is not a person."""

    latest_time_ms: int | None = None
    """The time of the newest prediction."""

    def __init__(self, max_bytes: int | None) -> None:
        self.predictions = MessageLog(max_bytes)
        self.explanations = MessageLog(max_bytes and max_bytes // EXPLANATION_BYTES_DIVISOR)

    def add_explanation(self, message: bytes) -> None:
        header = decode_header(message)
        self.explanations.add_message(
            header.scene or header.entity, to_epoch_ms(header.time), header.entity, message
        )

    def locate_entity(self, entity: str, scene: str | None) -> tuple[str, int, int]:
        """Return the log key of `entity`, its key's latest time and the step in milliseconds.

        Raise `RequestError` if it is unknown.
        """
        raise NotImplementedError

    def find_prediction(self, entity: str, scene: str | None, at: datetime | None) -> tuple[str, int, bytes]:
        """Return the key, time and value of the latest prediction, or of the one whose step contains `at`."""
        key, latest_time_ms, step_ms = self.locate_entity(entity, scene)
        end_ms = latest_time_ms if at is None else to_epoch_ms(at)
        row = self.predictions.find_message(key, entity, end_ms)
        if row and (at is None or end_ms < row[0] + step_ms):
            return key, *row
        if row:
            hint = f"the previous one is of {format_time(row[0])}"
        else:
            hint = f"the retained span starts at {format_time(self.predictions.get_oldest_time() or 0)}"
        if at is None:
            raise RequestError(404, f"there is no prediction for {entity!r}: {hint}", "entity")
        raise RequestError(404, f"there is no prediction for {entity!r} at {at.isoformat()}: {hint}", "at")
