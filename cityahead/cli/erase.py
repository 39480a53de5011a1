import sys
from typing import Annotated

from typer import Argument, Option

from cityahead.cli.options import Brokers, Prefix, run_async


def erase(
    cards: Annotated[
        list[str], Argument(metavar="CARD...", help="Card ids, or - to read one per line from stdin.")
    ],
    timeout_s: Annotated[
        float, Option("--timeout", min=0, metavar="SECONDS", help="How long to wait for the tasks.")
    ] = 60,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Erase cards from the destination job, and wait until every task confirms."""
    from cityahead.pipeline.kafka.erase import erase_cards
    from cityahead.pipeline.settings import load_settings

    if cards == ["-"]:
        cards = [line.strip() for line in sys.stdin if line.strip()]
    task_count = run_async(erase_cards(load_settings(brokers=brokers, prefix=prefix), cards, timeout_s))
    print(f"Erased {len(set(cards)):,} card(s): {task_count} of {task_count} tasks confirmed.")
