"""What a job gives the pipeline.

For each `WindowOutput` that a `WindowOperator` yields, the pipeline calls `ModelAdapter.build_inputs`, the
model, `build_predictions` and `explain_samples`. Later, and in the same order, it calls
`Evaluator.store_predictions` and `join_labels`. The operator may be several batches ahead by then.
No output may depend on how the events were split into batches.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import msgspec
import pyarrow as pa

from cityahead.operators.columns import Messages
from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import Array, EventBatch, Schema
from cityahead.operators.messages import Cause, DeadLetter, Explanation, Factor, Prediction
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager

if TYPE_CHECKING:
    from cityahead.operators.alerts.rules import Rule

Tensors = dict[str, Array]
InferenceFunction = Callable[[Tensors], Awaitable[Tensors]]


class SampleBatch(Protocol):
    """Windows captured for prediction, one per row of a model call. Later events never change them."""

    @property
    def times(self) -> Array:
        """[samples] of epoch milliseconds."""

    @property
    def keys(self) -> Array | None:
        """[samples] of the job's `key` field, or None if it has none."""

    def __len__(self) -> int: ...

    def take(self, rows: Array) -> Self:
        """Return the samples at the increasing indices `rows`."""


Samples = TypeVar("Samples")
Labels = TypeVar("Labels")
SamplesIn = TypeVar("SamplesIn", contravariant=True)
LabelsIn = TypeVar("LabelsIn", contravariant=True)


@dataclass(frozen=True)
class Options:
    """What the user who serves a model chooses."""

    prediction_start_ms: int = 0
    """Earlier events only fill the windows."""
    lanes: dict[str, Array] | None = None
    prediction_stride: int = 1
    """Motion predicts one tick in this many."""
    max_attributions: int = 5
    is_start_persistent: bool = False
    """Whether a task stores its first `prediction_start_ms`, so that a restart skips nothing."""
    keeps_history: bool = False
    """Whether a time series job keeps the eight weeks of values that the pretrained model reads."""
    horizon: str | None = None
    """A duration or a number of steps. It becomes `prediction_length` once the step is known."""
    prediction_length: int | None = None
    """How many steps a forecast has. None means as many as the model version predicts."""
    quantile_levels: tuple[float, ...] = ()
    """The levels of a forecast's `quantiles`, in increasing order."""
    forecast_stride: int = 1
    """A forecast is issued at one step in this many."""
    should_calibrate: bool = False
    """Whether forecast intervals are scaled to the coverage of earlier forecasts."""
    alert_rules: "tuple[Rule, ...]" = ()
    """Of all jobs."""


class RejectedRecord(NamedTuple):
    """An input record that takes no effect. `detail` holds no card id."""

    record: int
    """The index in its batch, as in `EventBatch.record`."""
    cause: Cause
    detail: str


@dataclass
class WindowOutput(Generic[Samples, Labels]):
    """A bounded piece of work, whose samples fit one set of tensors. It never aliases mutable state."""

    samples: Samples | None = None
    """A `SampleBatch`."""
    labels: Labels | None = None
    """What scores or cancels the predictions of this output and of earlier ones."""
    rejected: list[RejectedRecord] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    """For buffered events of earlier batches that will never take effect."""
    repeats: int = 0
    conflicts: int = 0
    """The repeats that replaced a value by a different one."""
    late: int = 0
    reporting: float | None = None
    """The fraction of recent entities that reported in the step that has just closed."""


class WindowOperator(Generic[Samples, Labels]):
    """The windows of one task. It is built once, on an empty or restored state, and outlives versions."""

    channels: Sequence[str] = ()
    """The numeric fields to decode, for a job with an open schema."""

    def use_model(self, metadata: ModelMetadata) -> None:
        """Make later samples hold what this version reads. Called between batches, after a promotion."""

    def process_batch(self, events: EventBatch) -> Iterator[WindowOutput[Samples, Labels]]:
        """Apply `events` in their order."""
        raise NotImplementedError

    def delete_entity(self, key: str) -> Iterator[WindowOutput[Samples, Labels]]:
        """Apply a tombstone. Only for a job that `supports_tombstones`."""
        raise NotImplementedError

    def get_idle_timeout_ms(self) -> int | None:
        """Return None if a flush would close nothing, and 0 if every expected event has arrived.

        Otherwise return how long a healthy stream may be idle before the open step's next event, at least 1.
        A task waits for that time plus `grace_ms` before it flushes.
        """
        return None

    def flush_windows(self) -> Iterator[WindowOutput[Samples, Labels]]:
        """Close the open step. More events may follow."""
        yield from ()

    def flush_all_windows(self) -> Iterator[WindowOutput[Samples, Labels]]:
        """At the end of the input: one flush leaves open the steps that only a few entities have reached."""
        yield from self.flush_windows()
        while self.get_idle_timeout_ms() is not None:
            yield from self.flush_windows()


class ModelAdapter(Protocol[SamplesIn]):
    """Converts between samples and one model version's tensors. Calls for several batches may interleave."""

    def build_inputs(self, samples: SamplesIn) -> Tensors:
        """Return the model's inputs, with one row per sample."""

    def build_predictions(self, samples: SamplesIn, inputs: Tensors, outputs: Tensors) -> pa.RecordBatch:
        """Return messages of the job's `prediction` type. A sample may have any number of them."""

    async def explain_samples(
        self,
        samples: SamplesIn,
        inputs: Tensors,
        outputs: Tensors,
        predictions: pa.RecordBatch,
        rows: Array,
        infer: InferenceFunction,
    ) -> Messages:
        """Return an explanation for each of the increasing `rows` of `predictions`."""


class Evaluator(Protocol[SamplesIn, LabelsIn]):
    """Keeps a bounded set of pending predictions, each with its version. It outlives versions."""

    def store_predictions(
        self, metadata: ModelMetadata, samples: SamplesIn, outputs: Tensors, predictions: pa.RecordBatch
    ) -> None:
        """Keep what `join_labels` needs. `metadata` is of the version that made the predictions."""

    def join_labels(self, labels: LabelsIn) -> Iterable[MetricSums]:
        """Score and delete the pending predictions that `labels` resolve."""

    def discard_predictions(self) -> None:
        """Delete every pending prediction."""


class EventAblation(Protocol):
    """Removes a factor from the raw events, to measure how faithful an explanation is."""

    def select_history(self, events: EventBatch, prediction: Any) -> EventBatch:
        """Return the few events from which new windows and a flush reproduce `prediction`."""

    def remove_feature(self, history: EventBatch, prediction: Any, factor: Any) -> EventBatch | None:
        """Return None if the factor, such as a lane, does not consist of events."""

    def compute_distance(self, prediction: Any, other: Any) -> float: ...


class StateMigration(Protocol):
    """Moves entities between tasks. An entry is a changelog record, with the key `STORE:ENTRY`."""

    def get_entity(self, entry_key: bytes) -> bytes | None:
        """Return the input key that the entry belongs to, or None if it belongs to the whole task."""

    def merge_entries(self, target: dict[bytes, bytes], source: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Return the entries to write to the task `target`, so that it also has the entities of `source`."""


@dataclass(frozen=True)
class Simulation:
    """A job's part of the simulated city."""

    events: EventBatch
    """In time order."""
    live_from: int
    """The demo only fills its windows with earlier events."""
    lanes: dict[str, Array] | None = None
    sites: dict[str, Array] | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    topic: str
    schema: Schema
    key: str | None
    """The field that input records are keyed by. With None, one task reads every partition."""
    output_key: str = "entity"
    """The field that predictions and explanations are keyed by."""
    supports_tombstones: bool = False
    migration: StateMigration | None = None
    """With this, a record reaches the task of its key from whichever partition holds it."""
    prediction: type[Prediction]
    is_aggregated: bool = False
    """Whether the evaluator's `take_aggregates` is published in place of predictions and explanations."""
    factor: type[Factor]
    explanation: type[Explanation] = Explanation
    settings: type[msgspec.Struct]
    """What `train --set` takes."""
    max_batch: int
    """The maximum number of rows in one model call."""
    explanation_rate: float
    """The fraction of predictions that are explained by default."""
    get_score_span_ms: Callable[[ModelMetadata], int]
    get_error: Callable[[dict[str, float]], float]
    """Returns the main error among a score's metrics: a mean, never negative, and better when lower."""
    create_windows: Callable[[ModelMetadata, StateManager, Options], WindowOperator[Any, Any]]
    create_adapter: Callable[[ModelMetadata, Options], ModelAdapter[Any]]
    create_evaluator: Callable[[ModelMetadata, StateManager, str], Evaluator[Any, Any]]
    """The last argument is the name of the store that holds the pending predictions."""
    create_ablation: Callable[[ModelMetadata], EventAblation]
    simulate: Callable[[Literal["training", "demo"]], Simulation]
    """Returns the same seeded city over one of two periods. The demo's follows the training's."""
