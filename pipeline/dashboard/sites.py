"""The coordinates of stations or sensors."""

import msgspec
import numpy as np

from cityahead.operators.events import Array


class Site(msgspec.Struct):
    entity: str
    latitude: float
    longitude: float


def build_sites(columns: dict[str, Array]) -> list[Site]:
    """`columns` are those of a sites file. A row without coordinates is left out."""
    missing = np.full(len(columns["sensor"]), np.nan)
    rows = zip(
        columns["sensor"], columns.get("latitude", missing), columns.get("longitude", missing), strict=True
    )
    return [Site(name, float(north), float(east)) for name, north, east in rows if not np.isnan(north + east)]
