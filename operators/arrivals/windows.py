"""The destination job's windows, with a label wherever the stream reaches a new step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from cityahead.operators.destination.windows import CardWindows
from cityahead.operators.events import EventBatch
from cityahead.operators.interfaces import Options, WindowOutput
from cityahead.operators.local_steps import LocalSteps
from cityahead.operators.median_watermark import MedianWatermark
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager


class StepStart(NamedTuple):
    """The swipes before `step` have been applied."""

    step: int


class ArrivalWindows(CardWindows):
    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        super().__init__(metadata, state, options)
        self._steps, self._step_store = (
            LocalSteps(metadata.step_ms, metadata.timezone),
            state.open_store("steps"),
        )
        stored = self._step_store.values.get("watermark")
        self._watermark = (
            msgspec.msgpack.decode(stored, type=MedianWatermark) if stored else MedianWatermark()
        )

    def process_batch(self, events: EventBatch) -> Iterator[WindowOutput[Any, Any]]:
        start = 0
        for end, step in self._watermark.observe_steps(self._steps.get_indices(events["time"])):
            yield from super().process_batch(events.take(slice(start, end)))
            yield WindowOutput(labels=StepStart(step))
            start = end
        yield from super().process_batch(events.take(slice(start, None)))
        self._step_store.put("watermark", msgspec.msgpack.encode(self._watermark))

    def flush_all_windows(self) -> Iterator[WindowOutput[Any, Any]]:
        yield from super().flush_all_windows()
        yield WindowOutput(labels=StepStart(self._watermark.recent_steps[-1]))
