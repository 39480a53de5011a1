from types import SimpleNamespace

from cityahead.operators.state.store import StateManager
from cityahead.pipeline import erasures
from cityahead.pipeline.erasures import ErasureFilter
from cityahead.pipeline.interfaces import SourceBatch
from tests.driver import restore_state


def make_record(partition, offset, timestamp, value=b"{}"):
    return SimpleNamespace(key=b"rider", value=value, partition=partition, offset=offset, timestamp=timestamp)


def test_records_before_an_erasure_are_dropped_after_a_restore():
    state, tombstone = StateManager(), make_record(0, 5, timestamp=100, value=None)
    assert ErasureFilter(state).filter_records([tombstone]) == [tombstone]
    changelog = dict(state.drain_changelog())
    assert b"rider" not in b"".join([*changelog, *changelog.values()])
    earlier = [make_record(0, 4, timestamp=999), make_record(1, 9, 99), make_record(1, 10, 100, value=None)]
    later = [make_record(0, 6, timestamp=1), make_record(1, 11, 101)]
    assert ErasureFilter(restore_state(changelog)).filter_records(earlier + later) == later


def test_erasure_expires_only_without_lag(monkeypatch):
    monkeypatch.setattr(erasures, "MIN_RETENTION_S", -1)
    state = StateManager()
    erasure_filter = ErasureFilter(state)
    erasure_filter.filter_records([make_record(0, 5, 100, value=None)])
    entry_counts = []
    for has_lag in (True, True, False, False):
        erasure_filter.delete_expired_erasures(SourceBatch(signal="empty", has_lag=has_lag))
        entry_counts.append(len(state))
    assert entry_counts == [1, 1, 1, 0]
