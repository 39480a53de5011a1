import msgspec

NAME = "arrivals"


class Arrival(msgspec.Struct):
    """The expected exits at the station `entity`, of the riders who are travelling at `time`."""

    job: str
    entity: str
    time: str
    version: int
    step: int
    """Seconds."""
    exits: list[float]
    """For each step from `time` on."""
    origins: dict[str, float]
    """The expected exits in all those steps, by the station of entry."""
