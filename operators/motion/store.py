"""Persists scenes in MessagePack: the entries `scenes:SCENE` and `frames:TICK:SCENE`.

Each frame is an entry of its own, so a drain returns the newest frames and not the whole window.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.msgpack import decode, encode

from cityahead.operators.motion.frames import Frame, decode_frame
from cityahead.operators.motion.scene import Scene, SceneProgress
from cityahead.operators.state.store import StateManager
from cityahead.operators.watermark import Gap, QuorumState, WatermarkState

Entries = Mapping[str, Any]
"""One scene's entries of one store, before encoding. They do not alias mutable state."""


def _get_scene_entries(name: str, scene: Scene) -> Entries:
    watermark = {"watermark": scene.watermark.state, "quorum": scene.watermark.quorum}
    return {name: msgspec.to_builtins(watermark) | msgspec.to_builtins(scene.progress)}


def _migrate_release_watermark(
    stored: dict[str, Any], frames: list[Frame]
) -> tuple[WatermarkState, QuorumState]:
    """Convert the fields of release 0.1.0, whose watermark was the newest closed tick."""
    closed_tick, current_round = stored["closed"], int(stored["closed"] >= 0)
    step = closed_tick + 1 if current_round else min(stored["opened"], default=-1)
    start, end = stored["skipped"]
    gaps = [Gap(start, end, stored["closes"] + end - start)]
    active = {
        agent: (current_round, frame.tick)
        for frame in sorted(frames, key=lambda frame: frame.tick)
        if frame.tick >= closed_tick
        for agent in frame.agents
    }
    return WatermarkState(step, current_round, closed_tick, stored["closes"], gaps), QuorumState(active)


def _decode_scene(value: bytes, frames: list[Frame]) -> Scene:
    if "watermark" in (stored := decode(value)):
        state = msgspec.convert(stored["watermark"], WatermarkState)
        quorum = msgspec.convert(stored["quorum"], QuorumState)
    else:
        state, quorum = _migrate_release_watermark(stored, frames)
    return Scene(state, quorum, decode(value, type=SceneProgress), frames)


def _get_frame_entries(name: str, scene: Scene) -> Entries:
    return {f"{frame.tick}:{name}": frame for frame in (*scene.get_closed_frames(), *scene.get_open_frames())}


class _SnapshotStore:
    """A `StateStore` that compares each dirty scene's entries with those of the previous drain."""

    def __init__(self, scenes: dict[str, Scene], get_entries: Callable[[str, Scene], Entries]) -> None:
        self.dirty_names: set[str] = set()
        self._scenes, self._get_entries = scenes, get_entries
        self._snapshots = {name: get_entries(name, scene) for name, scene in scenes.items()}

    def __len__(self) -> int:
        return sum(map(len, self._snapshots.values()))

    def drain_changelog(self) -> list[tuple[str, bytes | None]]:
        changes: list[tuple[str, bytes | None]] = []
        for name in self.dirty_names:
            previous = self._snapshots.pop(name, {})
            if name in self._scenes:
                self._snapshots[name] = self._get_entries(name, self._scenes[name])
            current = self._snapshots.get(name, {})
            changes += [(key, encode(value)) for key, value in current.items() if value != previous.get(key)]
            changes += [(key, None) for key in previous.keys() - current.keys()]
        self.dirty_names.clear()
        return changes


class SceneStore:
    """Restores `scenes` from `state`. Call `mark_dirty` for each scene that is added, changed or deleted."""

    def __init__(self, state: StateManager) -> None:
        frames = defaultdict(list)
        for key, value in state.take_entries("frames").items():
            frames[key.partition(":")[2]].append(decode_frame(value))
        self.scenes = {
            name: _decode_scene(value, frames[name]) for name, value in state.take_entries("scenes").items()
        }
        self._stores = []
        if state.is_logged:
            for store_name, get_entries in (("scenes", _get_scene_entries), ("frames", _get_frame_entries)):
                self._stores.append(_SnapshotStore(self.scenes, get_entries))
                state.register_store(store_name, self._stores[-1])

    def mark_dirty(self, name: str) -> None:
        """Include the scene `name` in the next drain."""
        for store in self._stores:
            store.dirty_names.add(name)
