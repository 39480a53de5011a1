"""Converts the destination model's outputs to each rider's whole distribution, which is not published."""

import numpy as np
import pyarrow as pa

from cityahead.operators.columns import build_lists, build_row_lists
from cityahead.operators.destination.adapter import DestinationAdapter
from cityahead.operators.destination.batches import TapInBatch
from cityahead.operators.events import Array
from cityahead.operators.interfaces import Tensors


class DistributionAdapter(DestinationAdapter):
    def build_predictions(self, samples: TapInBatch, inputs: Tensors, outputs: Tensors) -> pa.RecordBatch:
        """Return a row per sample, for `unpack_distributions`."""
        probabilities = self.compute_probabilities(inputs, outputs)
        (row_count, width), (_, names) = probabilities.shape, self.stations.map_stations(samples.stations)
        stations = pa.DictionaryArray.from_arrays(np.tile(np.arange(width), row_count), names[:width])
        return pa.record_batch(
            {
                "stations": build_lists(stations, np.full(row_count, width)),
                "p": build_row_lists(probabilities),
            }
        )


def unpack_distributions(predictions: pa.RecordBatch) -> tuple[list[str], Array]:
    """Return the stations that have a probability in any row, and [rows, stations] probabilities."""
    probabilities = predictions["p"].values.to_numpy().reshape(len(predictions), -1)
    columns = np.flatnonzero(probabilities.any(0))
    return predictions["stations"].values.dictionary.take(columns).to_pylist(), probabilities[:, columns]
