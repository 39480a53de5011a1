"""Compares two replays.

Memory use grows only with the number of predictions that are not yet matched by id.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from cityahead.errors import CityaheadError
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.messages import Score
from cityahead.operators.registry import find_job
from cityahead.pipeline.changes import (
    Change,
    Message,
    find_removed_outputs,
    measure_change,
    measure_explanation_change,
)
from cityahead.pipeline.recordings.files import add_path_to_errors
from cityahead.pipeline.recordings.outputs import find_output_file, read_messages

MAX_EXAMPLE_COUNT = 5


@dataclass
class OutputDiff:
    """The comparison of the predictions, or of the explanations."""

    shared_count: int = 0
    changed_count: int = 0
    changed_decision_count: int = 0
    missing_ids: list[str] = field(default_factory=list)
    extra_ids: list[str] = field(default_factory=list)
    largest_changes: list[tuple[float, str, str, str]] = field(default_factory=list)
    """Size, prediction id, time and description. The entity is omitted because it may be a card id."""

    def add_change(self, change: Change, prediction_id: str, time: str) -> None:
        """Count a change that exceeds the tolerance, and keep it if it is among the largest."""
        self.changed_count += 1
        self.changed_decision_count += change.is_decision_changed
        push = heapq.heappush if len(self.largest_changes) < MAX_EXAMPLE_COUNT else heapq.heappushpop
        push(self.largest_changes, (float(change.size), prediction_id, time, change.description))


@dataclass
class ReplayDiff:
    predictions: OutputDiff
    explanations: OutputDiff | None
    """None if either directory has no file of explanations."""
    removed_outputs: list[str]
    """The channels, steps and quantile levels that a prediction has lost."""
    errors: tuple[dict[str, float], ...]
    """For the old and the new replay, the job's main error by channel."""
    dead_letters: tuple[Counter[str], ...]

    def get_error_increase(self) -> float | None:
        """Return the largest relative increase of the error over all channels, or None without scores."""
        before, after = self.errors
        increases = [(after[name] - old) / (old or 1e-12) for name, old in before.items() if name in after]
        return max(increases, default=None)


class _PredictionHeader(msgspec.Struct, gc=False):
    id: str
    job: str


class _ExplanationHeader(msgspec.Struct, gc=False):
    id: str = msgspec.field(name="prediction")
    job: str


class _DeadLetterHeader(msgspec.Struct, gc=False):
    cause: str


def _decode_messages(path: Path | None, message_type: Any) -> Iterator[tuple[Any, bytes]]:
    decode = msgspec.json.Decoder(message_type).decode
    with add_path_to_errors(path or Path()):
        for message_number, line in enumerate(read_messages(path), 1):
            try:
                yield decode(line), line
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise CityaheadError(f"message {message_number}: {error}") from None


def _read_scores(directory: Path) -> list[Score]:
    """Return one score per channel and horizon. Versions are combined: live scores may span a rollout."""
    totals: list[Score] = []
    for index, (score, _) in enumerate(_decode_messages(find_output_file(directory, "scores"), Score), 1):
        totals.append(msgspec.structs.replace(score, version=0))
        totals = totals if index % 10_000 else combine_scores(totals)
    return combine_scores(totals)


def _compare_errors(directories: Sequence[Path]) -> tuple[dict[str, float], ...]:
    """Return each directory's main error by channel, over the horizons that both have scored."""
    sides = [_read_scores(directory) for directory in directories]
    shared = set.intersection(*({(score.channel, score.horizon) for score in scores} for scores in sides))
    return tuple(
        {
            total.channel or total.job: find_job(total.job).get_error(total.model)
            for total in combine_scores(
                (s for s in scores if (s.channel, s.horizon) in shared), by_horizon=False
            )
        }
        for scores in sides
    )


def _compare_files(
    paths: Sequence[Path | None],
    header_type: Any,
    measure: Callable[[Message, Message], Change],
    tolerance: float,
    on_progress: Callable[[int], None],
) -> OutputDiff:
    """Match the messages of two files by id. A duplicate id in one file counts as missing or extra."""
    result = OutputDiff()
    unmatched: tuple[dict[str, list[bytes]], ...] = ({}, {})
    for pair_count, pair in enumerate(zip_longest(*(_decode_messages(path, header_type) for path in paths))):
        if all(pair) and pair[0][0].job != pair[1][0].job:
            raise CityaheadError(
                f"these are replays of different jobs: {pair[0][0].job} and {pair[1][0].job}"
            )
        for side, (header, line) in ((side, entry) for side, entry in enumerate(pair) if entry):
            if not (candidates := unmatched[1 - side].get(header.id)):
                unmatched[side].setdefault(header.id, []).append(line)
                continue
            matched_line = (candidates if len(candidates) > 1 else unmatched[1 - side].pop(header.id)).pop(0)
            result.shared_count += 1
            if line == matched_line:
                continue
            old, new = map(msgspec.json.decode, (matched_line, line) if side else (line, matched_line))
            try:
                if not (change := measure(old, new)).size <= tolerance:
                    result.add_change(change, header.id, old["time"])
            except (KeyError, TypeError, ValueError, IndexError):
                raise CityaheadError(f"prediction {header.id} has a missing or malformed field") from None
        if not pair_count % 4096:
            on_progress(pair_count)
    result.missing_ids, result.extra_ids = (
        [prediction_id for prediction_id, lines in side.items() for _ in lines] for side in unmatched
    )
    result.largest_changes.sort(reverse=True)
    return result


def compare_replays(
    old_directory: Path,
    new_directory: Path,
    tolerance: float,
    on_progress: Callable[[int], None] = lambda _: None,
) -> ReplayDiff:
    """Compare the outputs in `old_directory` and `new_directory`, ignoring changes up to `tolerance`.

    `on_progress` receives the number of predictions, and then of explanations, read so far.
    """
    directories, removed_outputs = (old_directory, new_directory), set[str]()

    def find_files(name: str) -> list[Path | None]:
        return [find_output_file(directory, name) for directory in directories]

    def measure_prediction_change(old: Message, new: Message) -> Change:
        removed_outputs.update(find_removed_outputs(old, new))
        return measure_change(old, new, tolerance)

    if None in (paths := find_files("predictions")):
        raise CityaheadError(
            f"{directories[paths.index(None)]} has no predictions.jsonl or predictions.parquet"
        )
    predictions = _compare_files(paths, _PredictionHeader, measure_prediction_change, tolerance, on_progress)
    explanations = None
    if all(paths := find_files("explanations")):
        explanations = _compare_files(
            paths, _ExplanationHeader, measure_explanation_change, tolerance, on_progress
        )
    dead_letters = tuple(
        Counter(dead_letter.cause for dead_letter, _ in _decode_messages(path, _DeadLetterHeader))
        for path in find_files("dead-letters")
    )
    return ReplayDiff(
        predictions, explanations, sorted(removed_outputs), _compare_errors(directories), dead_letters
    )
