"""Kills a sink at random moments while messages arrive. SINK_KILL_COUNT sets how often."""

import asyncio
import multiprocessing
import os
import random
import time

import pytest

from cityahead.operators.registry import find_job
from cityahead.pipeline.sinks.process import run_sink
from cityahead.pipeline.sinks.runner import SinkOptions
from tests.dashboard.messages import encode_forecast
from tests.services.process import wait_until

KILL_COUNT = int(os.environ.get("SINK_KILL_COUNT", 3))


def run_flow_sink(settings, destination, options):
    asyncio.run(run_sink(settings, find_job("flow"), str(destination), options))


@pytest.mark.parametrize(
    ("fixture", "topic", "table", "key"),
    [
        ("postgres_tables", "flow.predictions", "observations", "entity"),
        ("parquet_tables", "flow.predictions", "observations", "entity"),
        ("parquet_tables", "station-flows", "inputs", "value"),
    ],
)
def test_killed_sink_leaves_every_row_exactly_once(request, city, fixture, topic, table, key):
    tables, is_archive = request.getfixturevalue(fixture), table == "inputs"
    context = multiprocessing.get_context("forkserver")  # Each sink starts without importing again.
    context.set_forkserver_preload([__name__, "cityahead.pipeline.sinks.postgres"])
    city.create_topic(topic, 1)
    round_size = 10_000 if is_archive else 4000  # Several commits.

    def count_rows(name=table):
        return sum(row["n"] for row in tables.select_rows(name, "count(*) AS n"))

    interrupted_count = 0
    for round_index in range(KILL_COUNT):
        row_count, numbers = (
            count_rows(),
            range(round_index * round_size, (round_index + 1) * round_size),
        )
        city.produce(topic, [(None, encode_forecast(f"s{number}", number % 50)) for number in numbers])
        options = SinkOptions(is_archive, flush_s=0)
        process = context.Process(target=run_flow_sink, args=(city.settings, tables.destination, options))
        process.start()
        try:
            wait_until(lambda row_count=row_count: count_rows() > row_count, "a commit", pause=0.01)
            time.sleep(random.uniform(0, 0.03))
        finally:
            process.kill()
            process.join()
        interrupted_count += count_rows() < numbers.stop
    print(f"{interrupted_count} of {KILL_COUNT} kills left messages uncommitted")

    run_flow_sink(city.settings, tables.destination, SinkOptions(is_archive, stop_at_end=True))
    expected = KILL_COUNT * round_size
    assert tables.select_rows(table, f"count(*) AS n, count(DISTINCT {key}) AS d") == [
        {"n": expected, "d": expected}
    ]
    assert is_archive or count_rows("forecasts") == 2 * expected
