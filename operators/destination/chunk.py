"""Collects what consecutive taps produce, and groups it into window outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cityahead.operators.destination.batches import TapInBatch, TapOutBatch
from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import RejectedRecord, WindowOutput

CardOutput = WindowOutput[TapInBatch, TapOutBatch]


@dataclass
class Chunk:
    events: EventBatch
    taps: Array
    """[events] of `TAP_DTYPE`."""
    slots: Array
    samples: list[TapInBatch] = field(default_factory=list)
    sample_rows: list[Array] = field(default_factory=list)
    """The event of each sample."""
    labels: list[TapOutBatch] = field(default_factory=list)
    label_rows: list[Array] = field(default_factory=list)
    rejected: list[RejectedRecord] = field(default_factory=list)
    repeat_count: int = 0
    late_count: int = 0

    def build_outputs(self) -> Iterator[CardOutput]:
        """Yield the samples in event order. One that is predicted again after a label starts a new output.

        The evaluator stores all of an output's predictions first, so the label would score the wrong one.
        """
        samples = TapInBatch.concatenate(self.samples) if self.samples else None
        labels = TapOutBatch.concatenate(self.labels) if self.labels else None
        sample_rows = np.concatenate([np.arange(0), *self.sample_rows])
        if samples and len(self.samples) > 1:
            samples, sample_rows = samples.take(sample_rows.argsort()), np.sort(sample_rows)
        if samples and labels and len(self.labels) > 1:
            label_rows = np.concatenate(self.label_rows)
            for split_row in self._find_relabeled_rows(sample_rows, labels.entries.times, label_rows):
                is_early_sample, is_early_label = sample_rows < split_row, label_rows < split_row
                yield CardOutput(
                    samples.take(np.flatnonzero(is_early_sample)), labels.take(np.flatnonzero(is_early_label))
                )
                samples, sample_rows = (
                    samples.take(np.flatnonzero(~is_early_sample)),
                    sample_rows[~is_early_sample],
                )
                labels, label_rows = labels.take(np.flatnonzero(~is_early_label)), label_rows[~is_early_label]
        yield CardOutput(
            samples, labels, sorted(self.rejected), repeats=self.repeat_count, late=self.late_count
        )

    def _find_relabeled_rows(self, sample_rows: Array, entry_times: Array, label_rows: Array) -> list[int]:
        """Return the `sample_rows` whose card and time have a label from an earlier event."""
        first_rows: dict[tuple[int, int], int] = {}
        label_keys = zip(self.slots[label_rows].tolist(), entry_times.tolist(), strict=True)
        for key, row in zip(label_keys, label_rows.tolist(), strict=True):
            first_rows.setdefault(key, row)
        sample_keys = zip(
            self.slots[sample_rows].tolist(), self.taps["time"][sample_rows].tolist(), strict=True
        )
        rows = zip(sample_keys, sample_rows.tolist(), strict=True)
        return [row for key, row in rows if first_rows.get(key, row) < row]
