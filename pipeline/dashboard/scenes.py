"""The scenes of the motion job, a frame at a time."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from cityahead.operators.messages import Explanation
from cityahead.operators.motion.settings import TICK_MS
from cityahead.pipeline.dashboard.lru_cache import LruCache
from cityahead.pipeline.dashboard.message_log import MIN_TIME_MS
from cityahead.pipeline.dashboard.view import EntityView, Time, format_time, to_epoch_ms
from cityahead.pipeline.http.errors import RequestError

MAX_SCENE_COUNT = 10_000
MAX_EXPLANATION_AGE_MS = 10_000
PATH_STRIDE = 3


class Path(msgspec.Struct, gc=False):
    p: float
    x: list[float]
    y: list[float]


class Agent(msgspec.Struct, gc=False):
    """`modes` has every third point of the prediction's."""

    entity: str
    x: float
    y: float
    heading: float
    modes: list[Path]


class _Prediction(Agent):
    scene: str
    time: Time
    version: int


class Frame(msgspec.Struct):
    scene: str
    time: str
    previous: str | None
    next: str | None
    agents: list[Agent]
    explanations: list[Explanation]
    """Each agent's newest published explanation of the last 10 seconds."""


class SceneSummary(msgspec.Struct):
    """The times of the first and the last retained frame."""

    scene: str
    start: str
    end: str


class ScenePage(msgspec.Struct):
    total: int
    scenes: list[SceneSummary]


@dataclass(slots=True)
class _SceneState:
    time_ms: int = 0


_decode_prediction = msgspec.json.Decoder(_Prediction).decode
_decode_agent = msgspec.json.Decoder(Agent).decode


class SceneView(EntityView):
    kind = "scenes"
    backlog = 2000
    step_ms = TICK_MS

    def __init__(self, max_bytes: int | None) -> None:
        super().__init__(max_bytes)
        self._scenes: LruCache[str, _SceneState] = LruCache(MAX_SCENE_COUNT, _SceneState)

    def add_prediction(self, message: bytes) -> None:
        prediction = _decode_prediction(message)
        time_ms = to_epoch_ms(prediction.time)
        self.predictions.add_message(prediction.scene, time_ms, prediction.entity, message)
        self._scenes.get_or_create(prediction.scene).time_ms = time_ms
        self.version, self.latest_time_ms = prediction.version, time_ms

    def get_latest_time(self, scene: str) -> int:
        if state := self._scenes.get(scene):
            return state.time_ms
        raise RequestError(404, f"there is no scene {scene!r}", "scene")

    def locate_entity(self, entity: str, scene: str | None) -> tuple[str, int, int]:
        if scene is None:
            raise RequestError(400, "an agent's id is only unique in its scene: add ?scene=", "scene")
        return scene, self.get_latest_time(scene), TICK_MS

    def list_scenes(self, rows: slice) -> ScenePage:
        """Return `rows` of the scenes that have a retained frame, in the order of their ids."""
        while self._scenes and self._find_start(next(iter(self._scenes))) is None:
            self._scenes.popitem(last=False)
        summaries = [
            SceneSummary(
                name, format_time(self._find_start(name) or 0), format_time(self._scenes[name].time_ms)
            )
            for name in sorted(self._scenes)[rows]
        ]
        return ScenePage(len(self._scenes), summaries)

    def _find_start(self, scene: str) -> int | None:
        return self.predictions.find_time(scene, MIN_TIME_MS, is_forward=True)

    def build_frame(self, scene: str, at: datetime | None) -> Frame:
        """Return the latest frame of `scene`, or the last one up to `at`."""
        latest_time_ms = self.get_latest_time(scene)
        time_ms = self.predictions.find_time(scene, to_epoch_ms(at) if at else latest_time_ms, False)
        if time_ms is None:
            raise RequestError(
                404, f"no frame of {scene!r} is retained at that time", "at" if at else "scene"
            )
        agents = [
            _decode_agent(value) for _, value in self.predictions.read_messages(scene, time_ms, time_ms)
        ]
        agents.reverse()
        for path in (path for agent in agents for path in agent.modes):
            path.x, path.y = (points[PATH_STRIDE - 1 :: PATH_STRIDE] for points in (path.x, path.y))
        previous, following = (
            None if neighbour_ms is None else format_time(neighbour_ms)
            for neighbour_ms in (
                self.predictions.find_time(scene, time_ms - 1, is_forward=False),
                self.predictions.find_time(scene, time_ms + 1, is_forward=True),
            )
        )
        explanations = self._find_explanations(scene, time_ms, {agent.entity for agent in agents})
        return Frame(scene, format_time(time_ms), previous, following, agents, explanations)

    def _find_explanations(self, scene: str, time_ms: int, entities: set[str]) -> list[Any]:
        newest: dict[str, msgspec.Raw] = {}
        for entity, value in self.explanations.read_messages(
            scene, time_ms - MAX_EXPLANATION_AGE_MS, time_ms
        ):
            if entity in entities:
                newest.setdefault(entity, msgspec.Raw(value))
            if len(newest) == len(entities):
                break
        return list(newest.values())
