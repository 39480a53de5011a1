from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

if TYPE_CHECKING:
    from cityahead.pipeline.diff import OutputDiff, ReplayDiff

ReplayDirectory = Annotated[Path, Argument(exists=True, file_okay=False)]


def diff(
    before: ReplayDirectory,
    after: ReplayDirectory,
    tolerance: Annotated[float, Option(min=0, help="Changes up to this size are ignored.")] = 0.002,
    max_changed: Annotated[
        float, Option(min=0, max=1, metavar="FRACTION", help="The fraction of messages that may change.")
    ] = 0,
    max_error_rise: Annotated[
        float, Option(metavar="FRACTION", help="The allowed relative increase of the error.")
    ] = 0,
    force: Annotated[
        bool, Option("--force", help="Allow fewer channels, steps, quantile levels or explanations.")
    ] = False,
) -> None:
    """Compare two replays, and exit with 1 if they differ by more than is allowed."""
    from cityahead.cli.display import create_progress_bar, make_printable
    from cityahead.pipeline.diff import compare_replays

    with create_progress_bar() as bar:
        task = bar.add_task("Comparing", total=None)
        result = compare_replays(
            before, after, tolerance, lambda n: bar.update(task, description=f"Comparing: {n:,}")
        )
    _print_diff(result)
    if failures := _find_failures(result, max_changed, max_error_rise, force):
        print(make_printable(f"Failed: {'; '.join(failures)}."))
        raise Exit(1)
    is_changed = any(
        output.changed_count or output.missing_ids or output.extra_ids
        for output in _get_outputs(result).values()
    )
    print("Within the limits." if is_changed else "No difference.")


def _get_outputs(result: "ReplayDiff") -> dict[str, "OutputDiff"]:
    outputs = {"predictions": result.predictions, "explanations": result.explanations}
    return {name: output for name, output in outputs.items() if output}


def _find_failures(result: "ReplayDiff", max_changed: float, max_error_rise: float, force: bool) -> list[str]:
    predictions, removed, failures = result.predictions, list(result.removed_outputs), []
    if predictions.missing_ids or predictions.extra_ids:
        failures.append("the ids differ")
    elif not predictions.shared_count:
        failures.append("there are no predictions to compare")
    elif result.explanations and result.explanations.missing_ids:
        removed.append(f"{len(result.explanations.missing_ids):,} explanations")
    if removed and not force:
        failures.append(f"outputs were removed: {', '.join(removed)} (--force)")
    for name, output in _get_outputs(result).items():
        if output.changed_count > max_changed * output.shared_count:
            fraction = output.changed_count / output.shared_count
            failures.append(f"{fraction:.2%} of the {name} changed (--max-changed)")
    if predictions.changed_count:
        if (error_increase := result.get_error_increase()) is None:
            failures.append("predictions changed, and there are no scores to compare")
        elif error_increase > max_error_rise:
            failures.append(f"the error rose by {error_increase:.2%} (--max-error-rise)")
    return failures


def _print_diff(result: "ReplayDiff") -> None:
    from cityahead.cli.display import make_printable, print_table
    from cityahead.pipeline.diff import MAX_EXAMPLE_COUNT

    for name, output in _get_outputs(result).items():
        decisions = f", {output.changed_decision_count:,} changed decisions" if name == "predictions" else ""
        print(f"{output.shared_count:,} {name} in both: {output.changed_count:,} changed{decisions}")
        for label, ids in (("missing", output.missing_ids), ("extra", output.extra_ids)):
            examples = f", such as {', '.join(ids[:MAX_EXAMPLE_COUNT])}" if ids else ""
            print(make_printable(f"{len(ids):,} {label}{examples}"))
        if output.largest_changes:
            print_table("Largest changes", ("size", "id", "time", "change"), output.largest_changes)
    for title, (old, new), default in (
        ("Error", result.errors, ""),
        ("Dead letters", result.dead_letters, 0),
    ):
        if rows := [(name, old.get(name, default), new.get(name, default)) for name in {**old, **new}]:
            print_table(title, ("", "before", "after"), rows)
