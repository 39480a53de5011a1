from cityahead.operators.flow.ablation import FlowAblation
from cityahead.operators.flow.adapter import FlowAdapter
from cityahead.operators.flow.settings import Settings
from cityahead.operators.flow.simulation import simulate
from cityahead.operators.flow.windows import FlowWindows
from cityahead.operators.interfaces import Job
from cityahead.operators.timeseries.evaluator import TimeSeriesEvaluator, get_score_span_ms
from cityahead.operators.timeseries.messages import Forecast, ForecastFactor
from cityahead.operators.timeseries.schema import build_schema

JOB = Job(
    name="flow",
    topic="station-flows",
    schema=build_schema("station", flags=("closed",)),
    key=None,
    prediction=Forecast,
    factor=ForecastFactor,
    settings=Settings,
    max_batch=64,
    explanation_rate=0.001,
    get_score_span_ms=get_score_span_ms,
    get_error=lambda metrics: metrics["mae"],
    create_windows=FlowWindows,
    create_adapter=FlowAdapter,
    create_evaluator=TimeSeriesEvaluator,
    create_ablation=FlowAblation,
    simulate=simulate,
)
