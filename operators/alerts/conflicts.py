"""Rules of kind `conflict`: the predicted paths of two road users collide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cityahead.operators.alerts.collisions import Collision, Footprints, find_collisions
from cityahead.operators.alerts.detector import CLEAR_SEVERITY
from cityahead.operators.alerts.episodes import AlertOutput, EpisodeKey, EpisodeStore
from cityahead.operators.alerts.rules import ConflictRule
from cityahead.operators.events import SECOND_MS, Array
from cityahead.operators.motion.frames import STATE_DTYPE, Frame
from cityahead.operators.motion.messages import NAME
from cityahead.operators.motion.samples import SceneBatch, SceneLabel, SceneSample
from cityahead.operators.motion.settings import HORIZON, MODES, TICK_MS, TICKS_PER_SECOND
from cityahead.operators.motion.tracks import HISTORY_SECONDS, fit_velocities
from cityahead.operators.state.store import StateManager

CLEAR_AFTER_MS = SECOND_MS
MIN_COVERAGE = 0.5
"""Of an agent's history. A track's first states give no reliable velocity."""
VELOCITY_DECAY_SECONDS = 0.25
FIT_TICKS = 6
MAX_FIT_ERROR_METRES = 0.15
"""The RMS distance of the last `FIT_TICKS` states from a constant velocity. More is a tracking fault."""
MIN_VEHICLE_SPEED = 3.0
"""In m/s. An agent of another type or of none is a vehicle if it is faster, and else has `UNKNOWN_SIZE`."""
UNKNOWN_SIZE = (1.0, 1.0)
DEFAULT_SIZES = {
    **dict.fromkeys(("vehicle", "car"), (4.5, 1.8)),
    **dict.fromkeys(("bicycle", "cyclist", "motorcycle", "motorcyclist", "scooter"), (1.9, 0.7)),
    **dict.fromkeys(("pedestrian", "person"), (0.5, 0.5)),
    "truck": (8.0, 2.5),
    "bus": (12.0, 2.5),
    "tram": (30.0, 2.5),
}
"""Length and width in metres, by `type`."""


class ConflictAlerts:
    """An episode is a pair of agents in a scene, of which the first by name is the alert's entity."""

    def __init__(self, rules: Sequence[ConflictRule], state: StateManager) -> None:
        self._rules, self._episodes = rules, EpisodeStore(NAME, state)
        self._tick_counts = [rule.count_steps("within", TICK_MS) for rule in rules]
        for rule, tick_count in zip(rules, self._tick_counts, strict=True):
            if tick_count > HORIZON:
                raise rule.build_error(f"within={rule.within} is longer than the predictions' horizon, 3s")

    def process_window(
        self,
        samples: SceneBatch | None,
        predictions: pa.RecordBatch | None,
        labels: Sequence[SceneLabel] | None,
    ) -> AlertOutput:
        """`predictions` has a row for each agent of each of `samples`."""
        if samples and predictions:
            self._episodes.clear_removed_rules(
                {rule.name for rule in self._rules}, samples.samples[0].time_ms
            )
            start = 0
            for sample in samples.samples:
                self._process_sample(sample, predictions.slice(start, len(sample.last_frame.agents)))
                start += len(sample.last_frame.agents)
        for label in labels or ():
            if not label.frames:  # The scene has ended or paused, within a second after this tick.
                self._clear_episodes(label.scene, label.tick * TICK_MS + SECOND_MS)
        return self._episodes.take_output()

    def _process_sample(self, sample: SceneSample, predictions: pa.RecordBatch) -> None:
        self._clear_episodes(sample.scene, sample.time_ms - CLEAR_AFTER_MS)
        agents = sample.last_frame.agents
        collisions = {
            tick_count: _find_conflicts(sample, predictions, tick_count)
            for tick_count in set(self._tick_counts)
        }
        for rule, tick_count in zip(self._rules, self._tick_counts, strict=True):
            for collision in collisions[tick_count]:
                key = EpisodeKey(rule.name, agents[collision.first], sample.scene, agents[collision.second])
                if key not in self._episodes and collision.probability >= rule.probability:
                    self._raise_conflict(rule, key, sample.time_ms, collision, predictions)
                elif key in self._episodes and collision.probability >= CLEAR_SEVERITY * rule.probability:
                    self._episodes.confirm_episode(key, sample.time_ms)

    def _raise_conflict(
        self,
        rule: ConflictRule,
        key: EpisodeKey,
        time_ms: int,
        collision: Collision,
        predictions: pa.RecordBatch,
    ) -> None:
        probability, seconds = (
            min(round(collision.probability, 2), 1),
            collision.tick_count / TICKS_PER_SECOND,
        )
        self._episodes.raise_episode(
            rule,
            key,
            time_ms,
            message=f"{key.scene}: {probability:.0%} probability that {key.entity} and {key.other} "
            f"collide in {seconds} s.",
            probability=probability,
            prediction=predictions["id"][collision.first].as_py(),
            time_to_conflict=seconds,
            position=(round(float(collision.position.real), 2), round(float(collision.position.imag), 2)),
        )

    def _clear_episodes(self, scene: str, max_confirmed_ms: int) -> None:
        for confirmed_ms, key in self._episodes.find_unconfirmed(scene, max_confirmed_ms):
            message = f"{scene}: {key.entity} and {key.other} are no longer on a collision course."
            self._episodes.clear_episode(key, confirmed_ms + CLEAR_AFTER_MS, message=message)


def _find_conflicts(sample: SceneSample, predictions: pa.RecordBatch, tick_count: int) -> list[Collision]:
    """Return the predicted collisions of the pairs that also collide at their current velocities.

    Modes are predicted for each agent alone, so those of neighbours in ordinary traffic often cross.
    """
    _, positions, seen = sample.build_tracks()
    origins = positions[:, -1:]
    history = positions - origins
    velocities = fit_velocities(history, seen, VELOCITY_DECAY_SECONDS)[:, None]
    squared_errors = (np.abs(history - velocities * HISTORY_SECONDS) ** 2 * seen)[:, -FIT_TICKS:]
    fit_errors = np.sqrt(squared_errors.sum(1) / seen[:, -FIT_TICKS:].sum(1))
    is_reliable = (seen.mean(1) >= MIN_COVERAGE) & (fit_errors <= MAX_FIT_ERROR_METRES)
    extrapolated = Footprints(
        centres=(origins + velocities * np.arange(1 + tick_count) / TICKS_PER_SECOND)[:, None],
        headings=np.exp(1j * predictions["heading"].to_numpy()),
        sizes=_get_sizes(sample.last_frame, np.abs(velocities[:, 0])),
        probabilities=is_reliable[:, None].astype(float),
    )
    if not (pairs := {(collision.first, collision.second) for collision in find_collisions(extrapolated)}):
        return []
    modes = predictions["modes"].flatten()
    x, y = (modes.field(name).flatten().to_numpy().reshape(-1, MODES, HORIZON) for name in "xy")
    centres = np.concatenate([origins[:, None].repeat(MODES, 1), (x + 1j * y)[..., :tick_count]], -1)
    probabilities = modes.field("p").to_numpy().reshape(-1, MODES)
    collisions = find_collisions(replace(extrapolated, centres=centres, probabilities=probabilities))
    return [collision for collision in collisions if (collision.first, collision.second) in pairs]


def _get_sizes(frame: Frame, speeds: Array) -> Array:
    """Return [agents, (length, width)]: what the states report, or else the default of their type."""
    defaults = [
        DEFAULT_SIZES.get(
            name.lower(), DEFAULT_SIZES["vehicle"] if speed > MIN_VEHICLE_SPEED else UNKNOWN_SIZE
        )
        for name, speed in zip(frame.types, speeds.tolist(), strict=True)
    ]
    reported = np.frombuffer(frame.states, STATE_DTYPE)["size"]
    return np.where(reported > 0, reported, defaults)
