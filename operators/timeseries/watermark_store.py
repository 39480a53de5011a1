"""The stored format of the watermark and of its entities."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.msgpack import decode, encode

from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.admission import AdmissionController
from cityahead.operators.timeseries.entities import EntityIndex
from cityahead.operators.watermark import QuorumState, Streak, Watermark, WatermarkState


class StoredClock(msgspec.Struct):
    watermark: WatermarkState
    elapsed_steps: int


class StoredEntity(msgspec.Struct, array_like=True, gc=False):
    index: int
    first_seen: int
    last_seen: int
    future_steps: tuple[int, int] | None = None
    report: tuple[int, int] | None = None
    """Its entry in `QuorumState.active`."""
    round: int = 0
    """When it was stored. The remaining fields hold only in that round, so a move rewrites no entity."""
    event_count: int = 0
    ahead_step: int | None = None
    late_step: int | None = None
    streak: Streak | None = None


def _migrate_release_state(
    clock: dict[str, Any], entries: dict[str, bytes]
) -> tuple[StoredClock, dict[str, StoredEntity]]:
    """Convert the entries of release 0.1.0."""
    open_step, current_round = clock["open"], int(clock["started"])
    state = WatermarkState(open_step, current_round, open_step - 1 if current_round else -1)
    entities = {}
    for name, value in entries.items():
        index, last_seen, step, sequence, event_count, *_ = decode(value)
        entity = entities[name] = StoredEntity(
            index, 0, last_seen, round=current_round, event_count=event_count
        )
        if sequence >= clock["cutoff"]:
            entity.report, entity.ahead_step = (current_round, step), step if step > open_step else None
    return StoredClock(state, clock["age"]), entities


class WatermarkStore:
    """Restores `admission`, and logs its state in the stores `entities` and `clock`."""

    def __init__(self, admission: AdmissionController, state: StateManager) -> None:
        self._admission, entries = admission, state.take_entries("entities")
        # Stores are drained in this order, so `clock` includes what `drain_changelog` puts there.
        state.register_store("entities", self)
        self._clock_store = state.open_store("clock")
        if not (stored_clock := self._clock_store.values.get("time")):
            return
        if "open" in (clock := decode(stored_clock)):
            self._restore_state(*_migrate_release_state(clock, entries))
            admission.dirty_names.update(entries)
        else:
            entities = {name: decode(value, type=StoredEntity) for name, value in entries.items()}
            self._restore_state(decode(stored_clock, type=StoredClock), entities)

    def __len__(self) -> int:
        return len(self._admission.index.indices)

    def _restore_state(self, clock: StoredClock, entities: dict[str, StoredEntity]) -> None:
        admission = self._admission
        current = {name: entity for name, entity in entities.items() if entity.round == clock.watermark.round}

        def collect_field(source: dict[str, StoredEntity], field: str) -> dict[str, Any]:
            return {name: value for name in source if (value := getattr(source[name], field)) is not None}

        admission.index = EntityIndex(collect_field(entities, "index"))
        admission.index.first_seen = collect_field(entities, "first_seen")
        admission.index.last_seen = collect_field(entities, "last_seen")
        admission.future_steps = collect_field(entities, "future_steps")
        admission.event_counts.update(collect_field(current, "event_count"))
        admission.elapsed_steps = clock.elapsed_steps
        quorum = QuorumState(
            collect_field(entities, "report"),
            *(collect_field(current, field) for field in ("ahead_step", "late_step", "streak")),
        )
        admission.watermark = Watermark(admission.watermark.config, clock.watermark, quorum)

    def drain_changelog(self) -> Iterator[tuple[str, bytes | None]]:
        """Yield the entities that were deleted or changed since the previous call."""
        admission = self._admission
        watermark, index, quorum = admission.watermark, admission.index, admission.watermark.quorum
        clock = encode(StoredClock(watermark.state, admission.elapsed_steps))
        if clock != self._clock_store.values.get("time"):
            self._clock_store.put("time", clock)
        names = admission.dirty_names.union(index.indices if watermark.is_quorum_rewritten else ())
        admission.dirty_names, watermark.is_quorum_rewritten = set(), False
        for name in names:
            if name not in index.indices:
                yield name, None
                continue
            entity = StoredEntity(
                index.indices[name],
                index.first_seen[name],
                index.last_seen[name],
                admission.future_steps.get(name),
                quorum.active.get(name),
                watermark.state.round,
                admission.event_counts.get(name, 0),
                quorum.ahead_steps.get(name),
                quorum.late_steps.get(name),
                quorum.streaks.get(name),
            )
            yield name, encode(entity)
