"""Frames: the states of one scene in one tick, as columns."""

from bisect import bisect
from collections.abc import Sequence

import msgspec
import numpy as np

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.motion.settings import TICK_MS

STATE_DTYPE = np.dtype([("position", "<c16"), ("offset_ms", "i1"), ("size", "<f2", 2)])
"""A position is x + iy. `offset_ms` is the state's time minus its tick's time.

`size` is the length and the width in metres, with 0 for one that is not reported.
"""
SIZE_FIELDS = ("length", "width")
STATE_SIZE = STATE_DTYPE.itemsize


def round_to_ticks(times_ms: Array) -> Array:
    """Return the nearest tick of each of `times_ms`."""
    ticks: Array = (times_ms + TICK_MS // 2) // TICK_MS
    return ticks


def pack_states(events: EventBatch, ticks: Array) -> bytes:
    """Return one `STATE_DTYPE` item for each of `events`, whose ticks are `ticks`."""
    states = np.empty(len(events), STATE_DTYPE)
    states["position"].real, states["position"].imag = events["x"], events["y"]
    states["offset_ms"] = events["time"] - ticks * TICK_MS
    for index, name in enumerate(SIZE_FIELDS):
        states["size"][:, index] = np.fmax(events.columns.get(name, 0), 0)
    return states.tobytes()


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Immutable, so that samples can share it. The field order is the stored format."""

    tick: int
    agents: tuple[str, ...]
    """Sorted."""
    states: bytes
    """[agents] of `STATE_DTYPE`."""
    types: tuple[str, ...]

    def insert_state(self, agent: str, agent_type: str, state: bytes) -> "Frame":
        """Return a copy that also holds the packed `state` of the new `agent`."""
        index = bisect(self.agents, agent)
        return Frame(
            self.tick,
            (*self.agents[:index], agent, *self.agents[index:]),
            self.states[: index * STATE_SIZE] + state + self.states[index * STATE_SIZE :],
            (*self.types[:index], agent_type, *self.types[index:]),
        )


def decode_frame(value: bytes) -> Frame:
    """Decode a stored frame. The states of an earlier release end before `size`, which becomes 0."""
    frame = msgspec.msgpack.decode(value, type=Frame)
    if len(frame.states) == len(frame.agents) * STATE_SIZE:
        return frame
    states = np.frombuffer(frame.states, np.uint8).reshape(len(frame.agents), -1)
    padded = np.pad(states, ((0, 0), (0, STATE_SIZE - states.shape[1])))
    return msgspec.structs.replace(frame, states=padded.tobytes())


class FrameBuilder:
    """The states of an open tick, in arrival order."""

    def __init__(self, tick: int) -> None:
        self.types_by_agent: dict[str, str] = {}
        self._tick, self._states = tick, bytearray()
        self._frame: Frame | None = None

    def add_states(self, agents: Sequence[str], types: Sequence[str], states: bytes) -> None:
        """Append the packed `states` of `agents`, which are distinct and new to this tick."""
        self.types_by_agent.update(zip(agents, types, strict=True))
        self._states += states
        self._frame = None

    def build_frame(self) -> Frame:
        """Return the states so far, sorted by agent."""
        if self._frame is None:
            unsorted_agents = list(self.types_by_agent)
            order = sorted(range(len(unsorted_agents)), key=unsorted_agents.__getitem__)
            agents = tuple(map(unsorted_agents.__getitem__, order))
            states = np.frombuffer(self._states, STATE_DTYPE).take(order).tobytes()
            self._frame = Frame(
                self._tick, agents, states, tuple(map(self.types_by_agent.__getitem__, agents))
            )
        return self._frame
