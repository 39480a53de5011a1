import sys
from contextlib import aclosing
from typing import Annotated

from typer import Option

from cityahead.cli.options import Brokers, JobName, Prefix, run_async
from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job


def subscribe(
    job_name: JobName,
    explanations: Annotated[bool, Option("--explanations", help="Print the explanations.")] = False,
    scores: Annotated[bool, Option("--scores", help="Print the scores.")] = False,
    dead_letters: Annotated[bool, Option("--dead-letters", help="Print the dead letters.")] = False,
    bridge: Annotated[
        bool, Option("--bridge", help="With --dead-letters: those of the job's bridge.")
    ] = False,
    alerts: Annotated[bool, Option("--alerts", help="Print the alerts.")] = False,
    alert_scores: Annotated[bool, Option("--alert-scores", help="Print the outcomes of alerts.")] = False,
    arrivals: Annotated[bool, Option("--arrivals", help="Print destination's expected arrivals.")] = False,
    entity: Annotated[
        str | None, Option(help="Print only this station, sensor, card, agent or scene.")
    ] = None,
    from_start: Annotated[bool, Option("--from-start", help="Start at the oldest retained message.")] = False,
    stop_at_end: Annotated[
        bool, Option("--stop-at-end", help="Exit at the current end of the topic.")
    ] = False,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Print a job's committed predictions: a table in a terminal, and JSON Lines in a pipe."""
    from cityahead.pipeline.kafka.subscribe import Subscription
    from cityahead.pipeline.settings import load_settings

    job, settings = find_job(job_name), load_settings(brokers=brokers, prefix=prefix)
    flags = {"explanations": explanations, "scores": scores, "dead-letters": dead_letters}
    flags |= {"alerts": alerts, "alert-scores": alert_scores, "arrivals": arrivals}
    output, *other_outputs = [name for name, is_set in flags.items() if is_set] or ["predictions"]
    if other_outputs:
        raise CityaheadError(f"choose one of {', '.join(f'--{name}' for name in flags)}")
    if bridge and not dead_letters:
        raise CityaheadError("--bridge requires --dead-letters")
    subscription = Subscription(
        job, f"bridge.{output}" if bridge else output, entity, None, from_start, stop_at_end
    )
    if is_terminal := sys.stdout.isatty():
        from cityahead.cli.terminal import format_header, format_row

        print(format_header(output))

    def print_values(values: list[bytes]) -> None:
        if is_terminal:
            sys.stdout.writelines(f"{format_row(output, value)}\n" for value in values)
        else:
            unwritten = b"\n".join([*values, b""])
            while unwritten:  # With PYTHONUNBUFFERED, a write may be partial.
                unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
        sys.stdout.flush()

    async def print_messages() -> None:
        async with aclosing(subscription.read_records(settings)) as batches:
            async for records in batches:
                print_values([record.value for record in records])

    run_async(print_messages())
