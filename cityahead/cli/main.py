"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import logging
import os
import sys

import typer

from cityahead.cli import (
    backtest,
    dashboard,
    demo,
    diff,
    doctor,
    erase,
    explain,
    forecast,
    importing,
    models,
    notify,
    poll,
    replay,
    reset,
    schema,
    serve,
    simulate,
    sink,
    study,
    subscribe,
    topics,
)
from cityahead.errors import CityaheadError

app = typer.Typer(
    help="Forecasts for city data, with their reasons and their running accuracy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # It would print local variables, and so card ids.
)
for command in (
    demo.demo,
    forecast.forecast,
    importing.import_files,
    models.train,
    replay.replay,
    backtest.backtest,
    diff.diff,
    models.promote,
    topics.publish,
    importing.bridge,
    poll.poll,
    serve.run,
    subscribe.subscribe,
    notify.notify,
    dashboard.dashboard,
    explain.explain,
    sink.sink,
    topics.record,
    reset.reset,
    erase.erase,
    study.study,
    simulate.simulate,
    doctor.doctor,
    schema.schema,
):
    app.command("import" if command is importing.import_files else None)(command)


def main() -> None:
    logging.basicConfig(handlers=[logging.NullHandler()])  # A command reports its error in one line.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(app(standalone_mode=False))
    except typer.exceptions.TyperException as error:
        _fail(error.format_message(), 2)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except CityaheadError as error:
        _fail(" ".join(str(error).split()), 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def _fail(message: str, status: int) -> None:
    print(message if message.startswith("Usage:") else f"cityahead: {message}", file=sys.stderr)
    sys.exit(status)
