"""Measures how a prediction or an explanation differs between two replays."""

from typing import Any, NamedTuple

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.interfaces import Options

ROUNDING_STEP = 0.01
"""Forecasts are rounded to 2 decimals, or 4 significant digits if that is finer. Positions, to 1 cm."""
CALIBRATED_ROUNDING_FACTOR = 6
"""Calibration scales the distance between two rounded values by up to 4, and rounds the result again."""
MIN_EFFECT_SCALE = 0.1
"""Differences between smaller effects are relative to this, so that floating-point noise is no change."""
Message = dict[str, Any]


class Change(NamedTuple):
    size: float
    """A probability difference, or the difference beyond rounding relative to the widest interval or path."""
    description: str
    is_decision_changed: bool = False
    """Whether the most probable station or path changed."""


def _compare_rankings(old: list[Message], new: list[Message], tolerance: float) -> Change:
    before, after = ({entry["station"]: entry["p"] for entry in ranking} for ranking in (old, new))
    if not before or not after:
        return Change(float(before != after), "destinations", before != after)

    def get_probability(
        probabilities: dict[str, float], other_probabilities: dict[str, float], station: str
    ) -> float:
        """An unlisted station has at most the probability of the last listed one."""
        return probabilities.get(station, min(*probabilities.values(), other_probabilities.get(station, 0)))

    probability_pairs = {
        s: (get_probability(before, after, s), get_probability(after, before, s)) for s in before | after
    }
    station, (old_p, new_p) = max(probability_pairs.items(), key=lambda item: abs(item[1][0] - item[1][1]))
    (old_top_before, old_top_after), (new_top_before, new_top_after) = (
        probability_pairs[old[0]["station"]],
        probability_pairs[new[0]["station"]],
    )
    is_decision_changed = max(old_top_before - new_top_before, new_top_after - old_top_after) > 2 * tolerance
    return Change(abs(old_p - new_p), f"{station}: p {old_p:g} to {new_p:g}", is_decision_changed)


def _get_forecast_series(message: Message) -> dict[str, dict[str, list[float]]]:
    """Return each channel's lists by name: `forecast`, `low`, `high` and the quantile levels."""
    quantiles = message.get("quantiles") or {}
    return {
        channel: {part: message[part][channel] for part in ("forecast", "low", "high")}
        | {f"quantile {level}": values for level, values in quantiles.get(channel, {}).items()}
        for channel in message["forecast"]
    }


def find_removed_outputs(old: Message, new: Message) -> list[str]:
    """Return the channels, steps and quantile levels that prediction `old` has and `new` lacks."""
    if "forecast" not in old:
        return []
    removed, new_series = [], _get_forecast_series(new)
    for channel, parts in _get_forecast_series(old).items():
        if channel not in new_series:
            removed.append(f"channel {channel}")
            continue
        removed += [part for part in parts if part not in new_series[channel]]
        if (length := len(new_series[channel]["forecast"])) < len(parts["forecast"]):
            removed.append(f"the steps after {length}")
    return removed


def _compare_forecasts(old: Message, new: Message) -> Change:
    if find_removed_outputs(old, new) or find_removed_outputs(new, old):
        return Change(1, "different channels, steps or quantile levels")
    changes, new_series = [], _get_forecast_series(new)
    for channel, parts in _get_forecast_series(old).items():
        before, after = (
            np.array([side[part] for part in parts], float) for side in (parts, new_series[channel])
        )
        differences, (_, low, high) = np.abs(before - after), before[:3]
        interval_width = (high - low).max()
        rounding = 1.5 * min(ROUNDING_STEP, (interval_width + np.abs(before).max()) / 1000)
        differences[0] -= rounding
        differences[1:] -= rounding * CALIBRATED_ROUNDING_FACTOR
        size = max(0, differences.max()) / max(interval_width, rounding, 1e-12)
        part, step = np.unravel_index(differences.argmax(), differences.shape)
        description = f"{channel} {list(parts)[part]}, step {step + 1}"
        changes.append(Change(size, f"{description}: {before[part, step]:g} to {after[part, step]:g}"))
    if "quality" in old and "quality" in new and old["quality"] != new["quality"]:
        changes.append(Change(1, f"quality {old['quality']} to {new['quality']}"))
    return max(changes)


def _compare_paths(old: list[Message], new: list[Message], tolerance: float) -> Change:
    """Match each mode with the nearest one of the other replay: modes of similar probability may be
    reordered.
    """

    def get_mode_arrays(name: str) -> tuple[Array, Array]:
        return np.array([mode[name] for mode in old])[:, None], np.array([mode[name] for mode in new])[None]

    (old_x, new_x), (old_y, new_y), (old_p, new_p) = map(get_mode_arrays, "xyp")
    if old_x.shape[-1] != new_x.shape[-1]:
        return Change(1, "the paths have different step counts", True)
    distances_m = np.hypot(old_x - new_x, old_y - new_y).max(-1)
    for name in ("scale_along", "scale_across"):
        distances_m = np.maximum(distances_m, np.abs(np.subtract(*get_mode_arrays(name))).max(-1))
    max_path_length_m = max(1, np.hypot(old_x - old_x[..., :1], old_y - old_y[..., :1]).max())
    relative_distances = np.maximum(0, distances_m - 1.5 * ROUNDING_STEP) / max_path_length_m
    sizes = np.maximum(relative_distances, np.abs(old_p - new_p))
    matches = [*enumerate(sizes.argmin(1)), *((row, column) for column, row in enumerate(sizes.argmin(0)))]
    row, column = max(matches, key=lambda match: sizes[match])
    nearest_to_old_top = np.hypot(old_x - new_x, old_y - new_y)[0].mean(-1).argmin()
    is_decision_changed = (
        sizes[0].min() > tolerance and new_p[0, 0] - new_p[0, nearest_to_old_top] > 2 * tolerance
    )
    description = (
        f"mode {row + 1}: {distances_m[row, column]:.2f} m, p {old_p[row, 0]:g} to {new_p[0, column]:g}"
    )
    return Change(sizes[row, column], description, bool(is_decision_changed))


def measure_change(old: Message, new: Message, tolerance: float) -> Change:
    """Return the largest change from prediction `old` to `new`.

    A different top station or path is a changed decision only if its margin exceeds 2 * `tolerance`.
    """
    if "destinations" in old:
        change = _compare_rankings(old["destinations"], new["destinations"], tolerance)
    else:
        change = (
            _compare_paths(old["modes"], new["modes"], tolerance)
            if "modes" in old
            else _compare_forecasts(old, new)
        )
    if (old.get("origin"), old.get("step")) != (new.get("origin"), new.get("step")):
        return Change(1, "different origin or step", change.is_decision_changed)
    coverage = f"coverage {old['coverage']:g} to {new['coverage']:g}"
    return max(
        change,
        Change(abs(old["coverage"] - new["coverage"]), coverage, change.is_decision_changed),
        key=lambda c: c.size,
    )


def _get_effects(explanation: Message) -> dict[str, dict[tuple[str, str], float]]:
    """Return the effects by channel, and then by the kind and label of the factor."""
    effects: dict[str, dict[tuple[str, str], float]] = {}
    for factor in explanation["factors"]:
        by_channel = (factor.get("effects") or {}) | {factor.get("channel") or "": factor["effect"]}
        for channel, effect in by_channel.items():
            effects.setdefault(channel, {})[factor["kind"], factor["label"]] = effect
    return effects


def _get_unlisted_bound(effects: dict[tuple[str, str], float]) -> float:
    """Return the largest magnitude that a factor can have if an explanation with `effects` omits it."""
    magnitudes, listed_count = sorted(map(abs, effects.values()), reverse=True), Options().max_attributions
    return magnitudes[listed_count - 1] if len(magnitudes) >= listed_count else 0


def measure_explanation_change(old: Message, new: Message) -> Change:
    """Return the largest change of a factor's effect, relative to the strongest effect on that channel.

    The description has no label, since that of a travel pattern is personal.
    """
    changes, sides = [Change(0, "")], (_get_effects(old), _get_effects(new))
    for channel in sides[0] | sides[1]:
        before, after = (side.get(channel, {}) for side in sides)
        scale = max(MIN_EFFECT_SCALE, *map(abs, [*before.values(), *after.values()]))
        rounding = 1.5 * min(ROUNDING_STEP, scale / 1000)
        for key, effect in (before | after).items():
            if key in before and key in after:
                difference, text = abs(before[key] - effect), f"effect {before[key]:g} to {effect:g}"
            else:
                other, text = (after, "removed") if key in before else (before, "added")
                difference = abs(effect) - _get_unlisted_bound(other)
            changes.append(
                Change((difference - rounding) / scale, f"{channel} {key[0]} factor: {text}".strip())
            )
    return max(changes)
