"""The job's constants, and the settings of `train --set`."""

from typing import Annotated, Literal

import msgspec

TICK_MS = 100
TICKS_PER_SECOND = 10
TICK_SECONDS = 1 / TICKS_PER_SECOND
HISTORY = 20
"""The context length in ticks."""
HORIZON = 30
"""The prediction length in ticks."""
MODES = 6
MAX_AGENTS = 1000


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    preset: Literal["default", "paper"] = "default"
    width: Annotated[int, msgspec.Meta(ge=16, le=256, multiple_of=8)] = 64
    steps: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """Training steps; by default they grow with the recording."""

    @property
    def is_paper(self) -> bool:
        return self.preset == "paper"
