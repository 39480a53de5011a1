"""What is fixed about each sensor: its neighbours, its static columns and the scale of its readings.

Row 0 of every table stands for a sensor that the model does not know.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array
from cityahead.operators.metadata import ModelMetadata

KM_PER_DEGREE = 111.2
CORRELATED_STEPS = 4000
MIN_READINGS = 24


def _get_site_columns(sites: dict[str, Array] | None, names: list[str]) -> dict[str, Array]:
    """Return the numeric columns of `sites` by the model's indices of `names`, with NaN if not listed."""
    sites = sites or {"sensor": np.zeros(0, object), "latitude": np.zeros(0), "longitude": np.zeros(0)}
    rows = {name: row for row, name in enumerate(sites["sensor"].tolist())}
    if len(rows) < len(sites["sensor"]):
        raise CityaheadError("--sites lists a sensor twice")
    if rows and not rows.keys() & set(names):
        raise CityaheadError(f"--sites names none of the recording's sensors, such as {names[0]!r}")
    if (np.abs(sites["latitude"]) > 90).any() or (np.abs(sites["longitude"]) > 360).any():
        raise CityaheadError(
            "--sites takes `latitude` and `longitude` in degrees: are they swapped, or in metres?"
        )
    order = [-1, *(rows.get(name, -1) for name in names)]
    return {name: np.append(column, np.nan)[order] for name, column in sites.items() if name != "sensor"}


def _standardise_columns(columns: Array) -> Array:
    """Standardise `columns` along the first axis, with zero for a missing value."""
    with warnings.catch_warnings(action="ignore"):
        result = (columns - np.nanmean(columns, 0)) / (np.nanstd(columns, 0) + 1e-12)
    return np.asarray(np.nan_to_num(result).clip(-5, 5), np.float32)


def _find_neighbours(columns: dict[str, Array], series: Array, max_count: int) -> tuple[Array, Array]:
    """Return [sensors, k] neighbour indices, and [sensors, k, 3] of the prior and the heading.

    Sensors without coordinates come after those with them, by correlation of `series` [steps, sensors].
    """
    latitude, longitude = columns["latitude"], columns["longitude"]
    series = _standardise_columns(series[:: -(-len(series) // CORRELATED_STEPS)])
    neighbour_count = max(1, min(max_count, len(latitude) - 2))
    neighbours, pairs = (
        np.zeros((len(latitude), neighbour_count), np.int32),
        np.zeros((len(latitude), neighbour_count, 3), np.float32),
    )
    correlation = np.abs(series.T @ series) / len(series)
    for sensor in range(1, len(latitude)):
        east = ((longitude - longitude[sensor] + 180) % 360 - 180) * np.cos(np.radians(latitude[sensor]))
        offset = KM_PER_DEGREE * (east + 1j * (latitude - latitude[sensor]))
        rank = np.where(np.isnan(offset), 1e6 - correlation[sensor], np.abs(offset))
        rank[[0, sensor]] = np.inf
        nearest = np.argsort(rank, kind="stable")[:neighbour_count]
        distance = np.abs(offset[nearest]) + 0.01
        heading = offset[nearest] * (1 / distance)
        neighbours[sensor] = nearest * (nearest != sensor)
        pairs[sensor] = np.nan_to_num(np.stack([distance[0] / distance, heading.real, heading.imag], -1))
    return neighbours, pairs


@dataclass(frozen=True)
class SiteTables:
    neighbours: Array
    """[sensors + 1, k] indices, with 0 for none."""
    pairs: Array
    """[sensors + 1, k, 3]: the geographic prior and the heading of each neighbour."""
    static: Array
    """[sensors + 1, columns]"""

    @classmethod
    def from_sites(
        cls, sites: dict[str, Array] | None, names: list[str], series: Array, max_neighbours: int
    ) -> "SiteTables":
        """`series` [steps, sensors + 1] ranks the neighbours that have no coordinates."""
        columns = _get_site_columns(sites, names)
        static = _standardise_columns(np.column_stack(list(columns.values())))
        return cls(*_find_neighbours(columns, series, max_neighbours), static)

    def inherit_sites(self, names: list[str], directory: Path, metadata: ModelMetadata) -> "SiteTables":
        """Return these tables with the rows of the version in `directory`, if it was trained with sites."""
        weights = load_file(directory / "weights.safetensors")
        if not weights["static"].any():
            return self
        initial_indices = {name: index for index, name in enumerate(metadata.stations, start=1)}
        initial_rows = np.array([0, *(initial_indices.get(name, 0) for name in names)])
        rows = np.flatnonzero(initial_rows)
        new_indices = np.zeros(len(metadata.stations) + 1, np.int32)
        new_indices[initial_rows[rows]] = rows
        initial_neighbours = metadata.arrays["neighbours"].unpack()
        neighbours, pairs = self.neighbours.copy(), self.pairs.copy()
        count = min(neighbours.shape[1], initial_neighbours.shape[1])
        neighbours[rows] = 0
        neighbours[rows, :count] = new_indices[initial_neighbours[initial_rows[rows], :count]]
        pairs[rows, :count] = weights["pairs"][initial_rows[rows], :count]
        return SiteTables(neighbours, pairs, weights["static"][initial_rows])


@dataclass(frozen=True)
class Scales:
    """[sensors + 1, channels]. The spread is 0 where a sensor has too few readings to tell."""

    centre: Array
    spread: Array
    pace: Array
    """How far a reading moves in a few steps."""
    logged: Array
    """By channel: whether it is positive and skewed, like a concentration."""

    @classmethod
    def from_history(cls, history: Array) -> "Scales":
        """`history` is [steps, sensors + 1, channels]. Its extremes are trimmed, since they may be faults."""
        with warnings.catch_warnings(action="ignore"):
            low, middle, high = np.nanquantile(history, [0.005, 0.5, 0.995], axis=0).astype(np.float32)
            history = history.clip(2 * low - middle, 2 * high - middle)
            centre, spread = np.nanmean(history, 0), np.nanstd(history, 0)
            pace = np.nanmean(np.abs(history[3:] - history[:-3]), 0)
            logged = (np.nanmedian(low / spread, 0) > -0.01) & (
                np.nanmedian((high - middle) / (middle - low), 0) > 2
            )
        spread = np.where((~np.isnan(history)).sum(0) >= MIN_READINGS, spread, 0)
        return cls(np.nan_to_num(centre), spread, np.fmax(pace, 0.02 * spread), logged)
