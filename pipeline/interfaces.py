"""What a task connects: a source, a processor and a sink. Kafka and files each have a source and a sink."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from cityahead.operators.columns import Messages
from cityahead.operators.state.store import ChangelogRecord

Outputs = list[tuple[str, Messages]]
"""Messages in publishing order, each group under the name of its output, such as `predictions`."""


@dataclass(frozen=True)
class SourceBatch:
    records: Any = None
    """Kafka records, or a file's decoded `InputBatch`. None unless `signal` is `data`."""
    signal: Literal["data", "empty", "idle", "end", "stop"] = "data"
    """`empty`: nothing arrived. `idle`: the input has been idle for the processor's idle timeout.

    `end`: the input is complete. `stop`: the task shuts down, and another will continue.
    """
    next_offsets: Mapping[int, int] = field(default_factory=dict)
    """By partition, the position after this batch. The consumer itself may be further ahead."""
    has_lag: bool = False
    """Whether more input is known to be waiting."""


class Source(Protocol):
    async def read_batch(self, idle_timeout_ms: int | None) -> SourceBatch:
        """Return the next batch. `idle_timeout_ms` is as `WindowOperator.get_idle_timeout_ms` returns it."""


class Sink(Protocol):
    def buffer_outputs(self, batch: SourceBatch, outputs: Outputs) -> None:
        """Add the outputs of `batch` to the open transaction."""

    def is_transaction_full(self) -> bool: ...

    async def commit_transaction(
        self, changelog: Mapping[bytes, bytes | None], next_offsets: Mapping[int, int], version: int
    ) -> None:
        """Publish the buffered outputs atomically with `changelog` and the checkpoint."""


class Processor:
    """The work of one task, in the three steps that the agents call. A subclass without a model only
    overrides `update_windows`, and returns `Outputs` from it.
    """

    version = 0
    """The model version of the batch that was last passed to `collect_outputs`."""

    def update_windows(self, batch: SourceBatch) -> Any:
        """Apply `batch` to the window state. The result must not alias that state."""
        raise NotImplementedError

    def get_idle_timeout_ms(self) -> int | None:
        return None

    def drain_window_changelog(self) -> list[ChangelogRecord]:
        return []

    async def run_inference(self, windows: Any) -> Any:
        """Take a result of `update_windows`. Consecutive calls overlap, so it changes no state."""
        return windows

    def collect_outputs(self, results: Any) -> Outputs:
        """Take the results of `run_inference` in batch order, and apply them to the evaluation state."""
        outputs: Outputs = results
        return outputs

    async def complete_outputs(self, results: Any, outputs: Outputs) -> Outputs:
        """Take the result of `collect_outputs`, for work that needs both batch order and the model."""
        return outputs

    def drain_evaluation_changelog(self) -> list[ChangelogRecord]:
        return []

    def count_state_entries(self) -> int:
        return 0
