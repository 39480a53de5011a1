"""Scores each prediction at its tap-out, against a baseline that counts the rider's own trips."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.operators.destination.batches import TapInBatch, TapOutBatch
from cityahead.operators.destination.card_store import MAX_TRIPS
from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import HOUR_MS, Array
from cityahead.operators.interfaces import Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.entity_index import RowStore
from cityahead.operators.state.store import StateManager

SCORE_SPAN_MS = HOUR_MS
MAX_RANKS = 3
PENDING_DTYPE = np.dtype([("version", np.int64), ("stations", object, MAX_RANKS)])
"""`stations` holds names, and then zeros."""
_RECENCY_WEIGHTS = 1 + np.sqrt(np.arange(MAX_TRIPS)) * 1e-4  # Breaks ties in favour of the newer trips.
_encode_value = msgspec.msgpack.Encoder().encode
_decode_value = msgspec.msgpack.Decoder(tuple[int, list[str]]).decode


def compute_baseline_ranks(labels: TapOutBatch) -> Array:
    """Return each destination's rank from 0: by the rider's trips from this origin, then by all trips.

    A destination that is not in the rider's history gets `MAX_RANKS`.
    """
    entries, rows, width = labels.entries, np.arange(len(labels)), len(labels.entries.stations)
    is_same_origin = entries.histories["origin"] == entries.origins[:, None]
    weights = is_same_origin * (2.0 * MAX_TRIPS) + _RECENCY_WEIGHTS
    cells = entries.histories["destination"] + rows[:, None] * width
    totals = np.bincount(cells.ravel(), weights.ravel(), len(labels) * width).reshape(-1, width)
    label_totals = totals[rows, labels.destinations]
    return np.where(label_totals > 0, (totals[:, 1:] > label_totals[:, None]).sum(1), MAX_RANKS)


def compute_hits(ranks: Array) -> dict[str, Array]:
    """Return, for each metric, whether each of `ranks` counts as correct."""
    return {"top1": ranks < 1, "top3": ranks < 3}


def _build_keys(entries: TapInBatch) -> list[str]:
    return list(map("{}:{}".format, entries.times.tolist(), entries.keys.tolist()))


class PendingStore(RowStore):
    """The key is `TIME:CARD`. A changelog value holds the version and the names of the top stations."""

    def __init__(self, state: StateManager, name: str) -> None:
        super().__init__(state, name, PENDING_DTYPE)

    def encode_rows(self, rows: Array) -> list[bytes]:
        columns = zip(rows["version"].tolist(), rows["stations"].tolist(), strict=True)
        return [_encode_value((version, [*filter(None, stations)])) for version, stations in columns]

    def decode_values(self, values: Sequence[bytes]) -> Array:
        versions, name_lists = zip(*map(_decode_value, values), strict=True)
        return _build_rows(np.array(versions), pa.array(name_lists, pa.list_(pa.string())))


def _build_rows(versions: Array | int, name_lists: pa.ListArray) -> Array:
    """Return rows of `PENDING_DTYPE` with the first `MAX_RANKS` stations of each of `name_lists`."""
    rows, offsets = np.zeros(len(name_lists), PENDING_DTYPE), name_lists.offsets.to_numpy()
    indices = offsets[:-1, None] + np.arange(MAX_RANKS)
    is_present = indices < offsets[1:, None]
    names = name_lists.values.dictionary_encode()  # Rows share one string per station.
    rows["version"] = versions
    rows["stations"][is_present] = names.dictionary.to_numpy(False)[
        names.indices.to_numpy()[indices[is_present]]
    ]
    return rows


class DestinationEvaluator:
    """At most one prediction per card stays pending, since the windows pair or cancel every other entry."""

    def __init__(self, _metadata: ModelMetadata, state: StateManager, store_name: str) -> None:
        self._pending = PendingStore(state, store_name)

    def store_predictions(
        self, metadata: ModelMetadata, samples: TapInBatch, outputs: Tensors, predictions: pa.RecordBatch
    ) -> None:
        destinations = predictions["destinations"]
        name_lists = pa.ListArray.from_arrays(destinations.offsets, destinations.values.field("station"))
        slots = self._pending.find_or_insert_keys(_build_keys(samples))
        self._pending.rows[slots] = _build_rows(metadata.version, name_lists)
        self._pending.is_dirty[slots] = True

    def discard_predictions(self) -> None:
        self._pending.clear()

    def join_labels(self, labels: TapOutBatch) -> Iterator[MetricSums]:
        all_slots = self._pending.find_slots(_build_keys(labels.entries))
        slots, label_rows = np.unique(all_slots, return_index=True)
        is_scored = (slots > 0) & (labels.destinations[label_rows] > 0)
        pending = self._pending.rows.take(slots[is_scored])
        self._pending.delete_slots(slots[slots > 0])
        if len(pending):
            yield from self._sum_hits(pending, labels.take(label_rows[is_scored]))

    def _sum_hits(self, pending: Array, labels: TapOutBatch) -> Iterator[MetricSums]:
        """Yield one sum per span and version, in that order."""
        destinations = labels.entries.stations.take(labels.destinations).to_numpy(False)
        is_match = pending["stations"] == destinations[:, None]
        model_ranks = np.where(is_match.any(1), is_match.argmax(1), MAX_RANKS)
        version_limit = int(pending["version"].max()) + 1
        group_keys = labels.times // SCORE_SPAN_MS * version_limit + pending["version"]
        groups, group_indices = np.unique(group_keys, return_inverse=True)
        model, baseline = (
            {name: np.bincount(group_indices, hits).tolist() for name, hits in compute_hits(ranks).items()}
            for ranks in (model_ranks, compute_baseline_ranks(labels))
        )
        for index, (group, count) in enumerate(
            zip(groups.tolist(), np.bincount(group_indices).tolist(), strict=True)
        ):
            span, version = divmod(group, version_limit)
            model_sums, baseline_sums = (
                {name: sums[index] for name, sums in side.items()} for side in (model, baseline)
            )
            yield MetricSums(version, span * SCORE_SPAN_MS, count, model_sums, baseline_sums)
