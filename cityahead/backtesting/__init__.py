"""`cityahead.backtest`: a rolling-origin evaluation of forecasts, and its report."""
