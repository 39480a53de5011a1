from typing import Annotated

from typer import Option

from cityahead.cli.options import Brokers, JobName, Prefix, run_async
from cityahead.operators.registry import DERIVED_NAMES, find_job


def reset(
    job_name: JobName,
    bridge: Annotated[bool, Option("--bridge", help="Reset the job's bridge instead.")] = False,
    keep_state: Annotated[
        bool, Option("--keep-state", help="Only skip input that has expired or was deleted.")
    ] = False,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Drop a stopped job's state, so that the next run rebuilds it from the input topic."""
    from cityahead.pipeline.kafka.reset import delete_state, skip_lost_input
    from cityahead.pipeline.settings import load_settings

    name = job_name if job_name in DERIVED_NAMES else find_job(job_name).name
    name += ".bridge" if bridge else ""
    settings = load_settings(brokers=brokers, prefix=prefix)
    if keep_state:
        print("\n".join(run_async(skip_lost_input(settings, name))) or f"No offset of {name} had to move.")
    elif not run_async(delete_state(settings, name)):
        print(f"{name} has no state.")
    elif bridge or name == "counts":
        print(f"Dropped the state of {name}. It will read its source from the start.")
    else:
        print(
            f"Dropped the state of {name}. `cityahead run {name} --from now` rebuilds it and repeats nothing."
        )
