"""The metadata of a model version, stored as `card.json`."""

from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array

METADATA_FORMAT = 1
PRETRAINED_VERSION = 0
"""The version under which a job serves its pretrained model. Trained versions start at 1."""
Settings = TypeVar("Settings", bound=msgspec.Struct)


class PackedArray(msgspec.Struct):
    """A NumPy array in a form that can be serialized as JSON."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def from_array(cls, array: Array) -> Self:
        return cls(array.dtype.str, array.shape, array.tobytes())

    def unpack(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()


class ModelMetadata(msgspec.Struct, kw_only=True):
    format: int = METADATA_FORMAT
    job: str
    version: int = 0
    timezone: str = "UTC"
    step_ms: int = 0
    channels: list[str] = []
    settings: dict[str, Any] = {}
    trained_from: str = ""
    validated_from: str = ""
    trained_until: str = ""
    training_seconds: float = 0
    validation: dict[str, float] = {}
    baseline: dict[str, float] = {}
    stations: list[str] = []
    weekend: list[int] = msgspec.field(default_factory=lambda: [5, 6])
    """Monday is 0."""
    holidays: list[str] = []
    working_weekends: list[str] = []
    """Weekend dates that are workdays, in exchange for a holiday."""
    facts: dict[str, Any] = {}
    """Job-specific configuration."""
    arrays: dict[str, PackedArray] = {}

    def convert_settings(self, settings_type: type[Settings]) -> Settings:
        """Return `settings` converted to `settings_type`."""
        return msgspec.convert(self.settings, settings_type)


def parse_metadata(text: bytes) -> ModelMetadata:
    """Decode the JSON `text`. Raise `CityaheadError` if its format is not `METADATA_FORMAT`."""

    class Header(msgspec.Struct):
        format: int

    actual_format = msgspec.json.decode(text, type=Header).format
    if actual_format != METADATA_FORMAT:
        raise CityaheadError(
            f"card.json has format {actual_format}, and this release reads {METADATA_FORMAT}: "
            "upgrade cityahead"
        )
    return msgspec.json.decode(text, type=ModelMetadata)
