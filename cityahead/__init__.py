"""Real-time forecasts for city data, with explanations and running accuracy."""

from importlib import import_module
from typing import TYPE_CHECKING

from cityahead.errors import CityaheadError

if TYPE_CHECKING:
    from cityahead.api import replay, train
    from cityahead.backtesting.api import backtest
    from cityahead.client import ApiError, AsyncClient, Client
    from cityahead.forecasting.api import forecast
    from cityahead.operators.alerts.messages import Alert, AlertScore
    from cityahead.operators.destination.messages import DestinationExplanation, DestinationPrediction
    from cityahead.operators.messages import DeadLetter, Explanation, Prediction, Score
    from cityahead.operators.motion.messages import MotionPrediction
    from cityahead.operators.timeseries.messages import Forecast

__all__ = [
    "Alert",
    "AlertScore",
    "ApiError",
    "AsyncClient",
    "CityaheadError",
    "Client",
    "DeadLetter",
    "DestinationExplanation",
    "DestinationPrediction",
    "Explanation",
    "Forecast",
    "MotionPrediction",
    "Prediction",
    "Score",
    "backtest",
    "forecast",
    "replay",
    "train",
]
_NAMES_BY_MODULE = {
    "api": ["replay", "train"],
    "backtesting.api": ["backtest"],
    "client": ["ApiError", "AsyncClient", "Client"],
    "forecasting.api": ["forecast"],
    "operators.messages": ["DeadLetter", "Explanation", "Prediction", "Score"],
    "operators.alerts.messages": ["Alert", "AlertScore"],
    "operators.destination.messages": ["DestinationExplanation", "DestinationPrediction"],
    "operators.motion.messages": ["MotionPrediction"],
    "operators.timeseries.messages": ["Forecast"],
}


def __getattr__(name: str) -> object:
    """Import the public API on first use, so that `import cityahead` loads no NumPy or Arrow."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"cityahead.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
