"""Makes room for new station names, so that invalid ones can never fill the vocabulary for good."""

from collections.abc import Sequence

import numpy as np

from cityahead.operators.destination.card_store import CardStore, count_station_uses, get_station_columns
from cityahead.operators.destination.stations import StationVocabulary
from cityahead.operators.events import Array


def evict_rare_stations(stations: StationVocabulary, stores: Sequence[CardStore], count: int) -> None:
    """Delete the `count` stations with the fewest trips and taps in `stores`, and those trips and taps.

    Of two stations with equally few, the one that was tapped longer ago is deleted.
    """
    size = len(stations.names)
    use_counts, last_times = np.zeros(size, np.int64), np.zeros(size, np.int64)
    for store in stores:
        use_counts += count_station_uses(store.rows, size)
        np.maximum.at(last_times, store.rows["taps"]["station"], store.rows["taps"]["time"])
    order = np.lexsort([last_times, use_counts])
    evicted = order[stations.find_indices(stations.names.to_pylist())[order] > 0][:count]
    is_evicted = np.isin(np.arange(size), evicted)
    for store in stores:
        origins, destinations, tap_stations = get_station_columns(store.rows)
        _delete_items(store, "trips", is_evicted[origins] | is_evicted[destinations])
        _delete_items(store, "taps", is_evicted[tap_stations])
    stations.free_indices(evicted)


def _delete_items(store: CardStore, field: str, is_deleted: Array) -> None:
    """Replace the items of `field` that `is_deleted` [slots, items] selects by padding at the start."""
    slots = np.flatnonzero(is_deleted.any(1))
    items = store.rows[field][slots]
    items[is_deleted[slots]] = 0
    order = np.argsort(~is_deleted[slots], axis=1, kind="stable")
    store.rows[field][slots], store.is_dirty[slots] = np.take_along_axis(items, order, 1), True
