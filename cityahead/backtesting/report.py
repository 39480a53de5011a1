"""Renders a backtest as one HTML file, with no script and no external resource."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from cityahead.backtesting.errors import BASELINES, ErrorSink
from cityahead.backtesting.summary import BacktestSummary, Errors
from cityahead.operators.durations import format_duration, format_time
from cityahead.operators.events import SECOND_MS, Array
from cityahead.operators.timeseries.pending import select_horizons

MAX_HORIZON_COUNT = 8
MAX_WORST_ROWS = 10
MAX_CHART_STEPS = 336
CHART_WIDTH, CHART_HEIGHT = 900, 180
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #ddd; text-align: left } td { white-space: nowrap }
figure { margin: 1rem 0 } svg { width: 100%; border: 1px solid #ddd }
path { fill: none; stroke-width: 1.5; stroke-linecap: round }
.actual { stroke: #111 } .median { stroke: #06c } .bound { stroke: #9cf }
</style>"""


def render_report(summary: BacktestSummary, sink: ErrorSink, timezone: str) -> str:
    """Return the page. Every name from the recording is escaped."""
    best, breakdowns = summary.best_model, summary.breakdowns
    horizons = select_horizons(summary.horizon, MAX_HORIZON_COUNT).astype(str).tolist()
    overall = {row.channel: row.mae[best] for row in summary.channels}
    worst_entities = sorted(
        breakdowns["entity"],
        key=lambda row: -_divide(row.mae[best], min(map(row.mae.__getitem__, BASELINES))),
    )
    worst_days = sorted(breakdowns["day"], key=lambda row: -_divide(row.mae[best], overall[row.channel]))
    missing = ((channel, f"{fraction:.1%}") for channel, fraction in summary.missing.items())
    sections = {
        "Error by channel": _render_errors(None, summary.channels),
        "Error and interval calibration by horizon": _render_errors(
            "Steps ahead", [row for row in breakdowns["horizon"] if row.key in horizons]
        ),
        "Forecasts and actual values": _render_examples(sink, best, timezone),
        "Worst entities, relative to the better baseline": _render_errors(
            "Entity", worst_entities[:MAX_WORST_ROWS]
        ),
        "Worst days, relative to the channel's error": _render_errors("Day", worst_days[:MAX_WORST_ROWS]),
        "Data quality": _render_table(("Channel", "Missing values"), missing)
        + _render_table(("Quality flag", "Predictions"), summary.quality_flags.items()),
    }
    return (
        f"{HEAD}<title>Backtest of {summary.job}</title><h1>Backtest of {summary.job}</h1>"
        f"<p><strong>{escape(summary.verdict)}</strong></p>"
        f"<p>Forecasts of {summary.horizon} steps of {format_duration(summary.step * SECOND_MS)}, from "
        f"{summary.fold_bounds[0]} to {summary.fold_bounds[-1]}. No model was trained on a value that "
        "it is scored on. MAE is the mean absolute error. A calibrated interval holds 80% of values.</p>"
        + "".join(f"<h2>{title}</h2>{content}" for title, content in sections.items())
    )


def _divide(error: float, reference: float) -> float:
    return error / reference if reference else np.inf if error else 0


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows]
    titles = "".join(f"<th>{escape(title)}</th>" for title in header)
    return f"<table><tr>{'</tr><tr>'.join([titles, *lines])}</tr></table>" if lines else ""


def _render_errors(key_title: str | None, rows: list[Errors]) -> str:
    if not rows:
        return ""
    predictors, models = [*rows[0].covered, *BASELINES], list(rows[0].covered)
    return _render_table(
        [
            "Channel",
            *filter(None, [key_title]),
            *(f"MAE: {name}" for name in predictors),
            *(f"In interval: {name}" for name in models),
            "Values",
        ],
        (
            [
                row.channel,
                *filter(None, [row.key]),
                *(f"{row.mae[name]:.4g}" for name in predictors),
                *(f"{row.covered[name]:.0%}" for name in models),
                f"{row.count:,}",
            ]
            for row in rows
        ),
    )


def _render_examples(sink: ErrorSink, model: str, timezone: str) -> str:
    actuals, figures = sink.actuals, []
    for (entity, channel), trace in zip(sink.examples, sink.traces[model], strict=True):
        if not len(rows := np.flatnonzero(~np.isnan(trace[:, 1]))[-MAX_CHART_STEPS:]):
            continue
        steps, (low, median, high) = actuals.steps[rows], trace[rows].T
        lines = np.stack([low, high, median, actuals.values[rows, entity, channel]])
        x = (steps - steps[0]) / max(1, np.ptp(steps)) * CHART_WIDTH
        y = (lines.max() - lines) / (np.ptp(lines) or 1) * CHART_HEIGHT
        paths = "".join(
            f'<path class="{style}" d="{_build_path(steps, x, line)}"/>'
            for style, line in zip(("bound", "bound", "median", "actual"), y, strict=True)
        )
        start, end = (
            format_time(time, timezone) for time in actuals.timeline.get_start_times(steps[[0, -1]])
        )
        caption = (
            f"{actuals.entities[entity]}, {actuals.channels[channel]}, from {start} to {end}. "
            f"The axis runs from {lines.min():.4g} to {lines.max():.4g}."
        )
        figures.append(
            f'<figure><svg role="img" viewBox="-4 -4 {CHART_WIDTH + 8} {CHART_HEIGHT + 8}">{paths}</svg>'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )
    legend = f"Black is the actual value. Blue is the earliest forecast of {model}, with its 80% interval."
    return f"<p>{legend}</p>{''.join(figures)}"


def _build_path(steps: Array, x: Array, y: Array) -> str:
    """Return an SVG path with a gap wherever a step is missing."""
    commands = np.where(np.diff(steps, prepend=-1) == 1, "L", "M")
    return "".join(f"{command}{a:.1f} {b:.1f}h0" for command, a, b in zip(commands, x, y, strict=True))
