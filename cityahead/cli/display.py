"""Progress bars and tables for a terminal. User text is never interpreted as markup."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from cityahead.operators.alerts.totals import AlertTotals
from cityahead.operators.evaluation import combine_scores
from cityahead.operators.messages import Score
from cityahead.operators.metadata import PRETRAINED_VERSION
from cityahead.operators.timeseries.pending import select_horizons
from cityahead.pipeline.batch import InputBatch, report_event_counts

if TYPE_CHECKING:
    from cityahead.pipeline.replay import Summary

MAX_PRINTED_HORIZONS = 4
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def create_progress_bar() -> Progress:
    """Return a transient progress bar on standard error, disabled unless that is a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=stderr_console, transient=True, disable=not stderr_console.is_terminal)


def track_batches(batches: Iterable[InputBatch], label: str) -> Iterator[InputBatch]:
    """Yield `batches`, and show `label` with the event count as progress."""
    with create_progress_bar() as bar:
        task = bar.add_task(label, total=None)
        yield from report_event_counts(
            batches, lambda count: bar.update(task, description=f"{label}: {count:,} events")
        )


def make_printable(text: object) -> str:
    """Return `text` with non-printable characters replaced, so that it cannot control the terminal."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in str(text))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `title` and `header`. Floats get 4 significant digits."""
    table = Table(*header, title=title, title_justify="left", box=None, min_width=len(title))
    for row in rows:
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else make_printable(cell) for cell in row))
    stdout_console.print(table)


def _print_horizon_errors(scores: list[Score]) -> None:
    """Print a row per channel of `scores`, with the errors at up to `MAX_PRINTED_HORIZONS` horizons."""
    if not scores:
        return
    horizons = sorted({score.horizon or 0 for score in scores})
    horizons = [horizons[number - 1] for number in select_horizons(len(horizons), MAX_PRINTED_HORIZONS)]
    cells: dict[str | None, dict[int | None, str]] = defaultdict(dict)
    for score in scores:
        cells[score.channel][score.horizon] = f"{score.model['mae']:.4g} ({score.baseline['mae']:.4g})"
    print_table(
        "MAE by steps ahead (baseline)",
        ("channel", *map(str, horizons)),
        ((channel, *(row.get(horizon, "") for horizon in horizons)) for channel, row in cells.items()),
    )


def print_summary(summary: "Summary") -> None:
    """Print the message counts, dead letters and accuracy in a replay's `summary`."""
    counts = ", ".join(f"{count:,} {name.replace('-', ' ')}" for name, count in summary.messages.items())
    model = "pretrained" if summary.version == PRETRAINED_VERSION else f"version {summary.version}"
    stdout_console.print(f"{summary.job} {model}: {counts}", soft_wrap=True)
    if count := summary.training_period_predictions:
        stdout_console.print(
            f"Accuracy leaves out {count:,} predictions in the version's training period. "
            "To hold out events, train with --until.",
            soft_wrap=True,
        )
    if summary.dead_letters:
        print_table("Dead letters", ("cause", "count"), summary.dead_letters.items())
    rows = [
        (f"{score.channel or ''} {metric}".strip(), value, score.baseline.get(metric, ""), f"{score.count:,}")
        for score in combine_scores(summary.scores, by_horizon=False)
        for metric, value in score.model.items()
    ]
    if rows:
        print_table("Accuracy", ("metric", "model", "baseline", "count"), rows)
    _print_horizon_errors([score for score in summary.scores if score.horizon])
    if summary.alert_scores:
        print_alert_scores("Alerts", summary.alert_scores)


def print_alert_scores(title: str, totals_by_rule: Mapping[str, AlertTotals]) -> None:
    rows = [
        (rule, totals.hits, totals.false_alarms, totals.misses, f"{totals.mean_lead_time / 60:.0f} min")
        for rule, totals in totals_by_rule.items()
    ]
    print_table(title, ("rule", "hits", "false alarms", "misses", "mean lead time"), rows)
