from cityahead.operators.destination.ablation import PatternAblation
from cityahead.operators.destination.adapter import DestinationAdapter
from cityahead.operators.destination.evaluator import SCORE_SPAN_MS, DestinationEvaluator
from cityahead.operators.destination.messages import (
    NAME,
    SWIPE,
    DestinationExplanation,
    DestinationPrediction,
    Pattern,
)
from cityahead.operators.destination.migration import CardMigration
from cityahead.operators.destination.settings import Settings
from cityahead.operators.destination.simulation import simulate
from cityahead.operators.destination.windows import CardWindows
from cityahead.operators.interfaces import Job

JOB = Job(
    name=NAME,
    topic="card-swipes",
    schema=SWIPE,
    key="card",
    supports_tombstones=True,
    migration=CardMigration(),
    prediction=DestinationPrediction,
    factor=Pattern,
    explanation=DestinationExplanation,
    settings=Settings,
    max_batch=256,
    explanation_rate=1.0,
    get_score_span_ms=lambda _: SCORE_SPAN_MS,
    get_error=lambda metrics: 1 - metrics["top1"],
    create_windows=CardWindows,
    create_adapter=DestinationAdapter,
    create_evaluator=DestinationEvaluator,
    create_ablation=PatternAblation,
    simulate=simulate,
)
