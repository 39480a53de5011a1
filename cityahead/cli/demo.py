from functools import partial
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Option

from cityahead.cli.dashboard import DEFAULT_HOST, DEFAULT_PORT, Host, Port
from cityahead.cli.options import Repo, run_async
from cityahead.errors import CityaheadError


def demo(
    headless: Annotated[bool, Option("--headless", help="Write the outputs and exit.")] = False,
    out: Annotated[
        Path | None, Option(file_okay=False, help="The output directory of --headless; by default demo-out.")
    ] = None,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    repo: Repo = None,
) -> None:
    """Run a simulated city through every job and serve the dashboard, with no broker and no GPU."""
    from cityahead.cli.display import print_summary
    from cityahead.pipeline.dashboard.server import serve_dashboard
    from cityahead.pipeline.demo import NOTICE, create_demo_state, run_headless_demo, run_live_demo
    from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY, Repository
    from cityahead.pipeline.settings import load_settings

    if out and not headless:
        raise CityaheadError("--out is for --headless: the live demo writes no files")
    repository, output_directory = Repository(repo or BUNDLED_REPOSITORY), out or Path("demo-out")

    async def write_outputs() -> None:
        async for summary in run_headless_demo(output_directory, repository):
            print_summary(summary)
        print(f"To see it: cityahead dashboard --replay {quote(str(output_directory))}")

    print(NOTICE, flush=True)
    if headless:
        run_async(write_outputs())
    else:
        state, token = create_demo_state(), load_settings().api_token.get_secret_value()
        run_async(serve_dashboard(state, host, port, token, partial(run_live_demo, state, repository)))
