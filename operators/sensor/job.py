from cityahead.operators.interfaces import Job
from cityahead.operators.sensor.ablation import SensorAblation
from cityahead.operators.sensor.adapter import SensorAdapter
from cityahead.operators.sensor.settings import Settings
from cityahead.operators.sensor.simulation import simulate
from cityahead.operators.sensor.windows import SensorWindows
from cityahead.operators.timeseries.evaluator import TimeSeriesEvaluator, get_score_span_ms
from cityahead.operators.timeseries.messages import Forecast, ForecastFactor
from cityahead.operators.timeseries.schema import build_schema

JOB = Job(
    name="sensor",
    topic="sensor-readings",
    schema=build_schema("sensor"),
    key=None,
    prediction=Forecast,
    factor=ForecastFactor,
    settings=Settings,
    max_batch=256,
    explanation_rate=0.001,
    get_score_span_ms=get_score_span_ms,
    get_error=lambda metrics: metrics["mae"],
    create_windows=SensorWindows,
    create_adapter=SensorAdapter,
    create_evaluator=TimeSeriesEvaluator,
    create_ablation=SensorAblation,
    simulate=simulate,
)
