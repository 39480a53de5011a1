"""`cityahead sink`, from a real broker into a real PostgreSQL and into Parquet files."""

import asyncio
import json
import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from cityahead.client import Client
from cityahead.errors import CityaheadError
from cityahead.operators.registry import find_job
from cityahead.pipeline.recordings.read import read_events
from cityahead.pipeline.sinks.parquet import ParquetStore
from cityahead.pipeline.sinks.postgres import PostgresStore
from cityahead.pipeline.sinks.process import run_sink
from cityahead.pipeline.sinks.runner import SinkOptions
from cityahead.pipeline.sinks.store import Checkpoint
from tests.dashboard.messages import encode_alert, encode_forecast, format_hour, make_header
from tests.doc_examples import read_code_blocks
from tests.driver import get_cli_error
from tests.services.process import wait_until

ODD_ID = "a/b \"c\", 'd'); DROP TABLE x; --\n\\.\n<北京>"


def get_time(hour):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(hours=hour)


def produce(city, topic, values):
    city.create_topic(topic, 1)
    city.produce(
        topic,
        [(b"key", value if isinstance(value, bytes) else json.dumps(value).encode()) for value in values],
    )


def copy_to_end(city, job, tables, **options):
    options = SinkOptions(stop_at_end=True, **options)
    return asyncio.run(run_sink(city.settings, find_job(job), str(tables.destination), options))


def test_messages_become_typed_rows_once(city, tables):
    quantiles = {"n": {"0.95": [14, 15]}}
    forecasts = [
        encode_forecast(ODD_ID, 23, quantiles=quantiles),
        encode_forecast(ODD_ID, 24, 7, quality=["spike"]),
    ]
    produce(city, "flow.predictions", [b"not JSON", *forecasts, encode_forecast("Opera", 0, low={})])
    span = {"job": "flow", "version": 1, "start": format_hour(0), "end": format_hour(1), "count": 3}
    produce(city, "flow.scores", [span | {"model": {"mae": 1, "covered": 0.5}, "baseline": {"mae": 2}}])
    assert copy_to_end(city, "flow", tables) == {
        "forecasts": 4,
        "quantiles": 2,
        "observations": 2,
        "scores": 2,
    }
    produce(city, "flow.alerts", [encode_alert("1", "nul\0", "raised")])
    assert copy_to_end(city, "flow", tables) == {"alerts": 1}

    def select_values(table, columns):
        return [tuple(row.values()) for row in tables.select_rows(table, columns, "ORDER BY 1, 2")]

    assert select_values("forecasts", "issue_time, target_time, horizon, forecast, low, high") == [
        (get_time(hour), get_time(hour + step), step, 10 + step, 8 + step, 12 + step)
        for hour in (23, 24)
        for step in (1, 2)
    ]
    assert select_values("observations", "time, job, entity, channel, value, quality") == [
        (get_time(23), "flow", ODD_ID, "n", 10, ""),
        (get_time(24), "flow", ODD_ID, "n", 7, "spike"),
    ]
    assert select_values("quantiles", "horizon, level, value") == [(1, 0.95, 14), (2, 0.95, 15)]
    assert select_values("scores", "metric, model, baseline, channel") == [
        ("covered", 0.5, None, None),
        ("mae", 1, 2, None),
    ]
    assert select_values("alerts", "state, rule") == [("raised", "crowd")]


def test_motion_has_a_row_per_mode_and_step(city, tables):
    modes = [{"p": p, "x": [1, 2], "y": [p, p], "scale_along": [], "scale_across": []} for p in (0.75, 0.25)]
    fields = {"scene": "Riverside", "step": 0.1, "x": 0, "y": 0, "heading": 0, "modes": modes}
    produce(city, "motion.predictions", [make_header("car") | fields])
    assert copy_to_end(city, "motion", tables) == {"paths": 4, "positions": 1}
    [row] = tables.select_rows("paths", "target_time, probability, x", "WHERE mode = 2 AND horizon = 2")
    assert row == {"target_time": get_time(0) + timedelta(seconds=0.2), "probability": 0.25, "x": 2}


def test_docs_and_grafana_queries_run(city, postgres_tables, parquet_tables):
    produce(city, "flow.predictions", [encode_forecast("Opera", hour) for hour in range(3)])
    produce(city, "flow.alerts", [encode_alert("1", "Opera", "raised")])
    for tables in (postgres_tables, parquet_tables):
        copy_to_end(city, "flow", tables)
    postgres_query, duckdb_query = read_code_blocks("sinks", "sql")
    assert [(row["horizon"], row["mae"]) for row in postgres_tables.run_query(postgres_query)] == [
        (1, 1),
        (2, 2),
    ]
    assert parquet_tables.run_query(duckdb_query) == [{"entity": "Opera", "peak": 12}]

    board = json.loads((Path(__file__).parents[2] / "deploy/grafana/forecasts.json").read_text())
    variables = {}

    def run_grafana_query(query):
        query = re.sub(r"\$__timeFilter\((.*?)\)", r"\1 < now()", query)
        return postgres_tables.run_query(
            re.sub(r"\$\{(\w+):sqlstring}", lambda m: f"'{variables[m[1]]}'", query)
        )

    for variable in board["templating"]["list"][1:]:
        [variables[variable["name"]]] = run_grafana_query(variable["query"])[0].values()
    row_counts = [len(run_grafana_query(t["rawSql"])) for panel in board["panels"] for t in panel["targets"]]
    assert row_counts == [3, 3, 2, 1]


def test_card_rows_need_the_flag_and_an_erasure_deletes_them(city, tables):
    def produce_predictions(cards, hour=0):
        fields = {"origin": "Opera", "destinations": [{"station": "Central", "p": 1}]}
        produce(city, "destination.predictions", [make_header(card, hour) | fields for card in cards])

    city.create_topic("destination.scores", 1)
    city.create_topic("card-swipes", 1)
    produce_predictions(["erased", "kept"])
    assert copy_to_end(city, "destination", tables) == {}
    assert copy_to_end(city, "destination", tables, includes_cards=True) == {"destinations": 2}
    city.produce("card-swipes", [(b"erased", None)])
    copy_to_end(city, "destination", tables)
    assert tables.select_rows("destinations", "card") == [{"card": "kept"}]

    produce_predictions(["erased"])  # A worker with lag publishes an earlier tap's prediction.
    assert copy_to_end(city, "destination", tables, includes_cards=True) == {}
    produce_predictions(["erased"], time.time() / 3600 + 1)
    assert copy_to_end(city, "destination", tables, includes_cards=True) == {"destinations": 1}


def test_archive_is_a_recording_without_erased_cards(city, parquet_tables):
    client, job = Client(brokers=city.settings.brokers, prefix=city.settings.prefix), find_job("destination")
    for hour in (480_000, 480_001):
        taps = [
            {"card": f"card-{n}", "time": format_hour(hour + n / 100), "station": "Opera", "action": "enter"}
            for n in range(6)
        ]
        client.publish("destination", taps)
        copy_to_end(city, "destination", parquet_tables, is_archive=True, includes_cards=True)
    city.produce("card-swipes", [(b"card-3", None)])
    copy_to_end(city, "destination", parquet_tables, is_archive=True, includes_cards=True)
    events = read_events([parquet_tables.destination / "inputs/job=destination"], job, job.schema)
    assert events["card"].tolist() == [f"card-{n}" for n in (0, 1, 2, 4, 5)] * 2
    assert b"card-3" not in {row["key"] for row in parquet_tables.select_rows("inputs")}
    with pytest.raises(CityaheadError, match="add --cards"):
        copy_to_end(city, "destination", parquet_tables, is_archive=True)


@pytest.mark.parametrize("crash_point", ["replace", "mkdir"])
def test_parquet_commit_that_fails_before_or_after_its_manifest_is_atomic(
    city, parquet_tables, monkeypatch, crash_point
):
    produce(city, "flow.predictions", [encode_forecast("Opera", hour) for hour in (0, 24)])
    original = getattr(Path, crash_point)

    def fail(path, *arguments, **options):
        if path.name in ("manifest.staged", "day=1970-01-02"):
            raise OSError("the disk is full")
        return original(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(Path, crash_point, fail)
        copy_to_end(city, "flow", parquet_tables)
    copy_to_end(city, "flow", parquet_tables)
    assert len(parquet_tables.select_rows("forecasts")) == 4
    assert not list(parquet_tables.destination.rglob("*.staged"))


def test_recreated_topic_stops_the_sink_until_skip_lost(city, parquet_tables):
    produce(city, "flow.predictions", [encode_forecast("Opera", 0)])
    copy_to_end(city, "flow", parquet_tables)
    city.call_admin(lambda admin: admin.delete_topics([city.settings.get_topic("flow.predictions")]))
    wait_until(lambda: not city.has_topic("flow.predictions"), "the deletion")
    produce(city, "flow.predictions", [encode_forecast("Opera", hour) for hour in (1, 2)])
    with pytest.raises(CityaheadError, match=r"recreated.*--skip-lost"):
        copy_to_end(city, "flow", parquet_tables)
    assert copy_to_end(city, "flow", parquet_tables, should_skip_lost=True)["observations"] == 2


def test_two_sinks_of_one_job_cannot_both_write(postgres_tables, tmp_path):
    stores = [PostgresStore(postgres_tables.destination, postgres_tables.schema, "flow") for _ in range(2)]
    assert [store.read_checkpoint() for store in stores] == [None, None]
    with pytest.raises(CityaheadError, match="taken over"):
        stores[0].commit_tables({}, [], Checkpoint("city"))
    stores.append(ParquetStore(tmp_path, "flow", is_archive=False))
    with pytest.raises(CityaheadError, match="another sink"):
        ParquetStore(tmp_path, "flow", is_archive=False)
    for store in stores:
        store.close()


def test_bad_destination_gives_one_line_without_the_password(postgres_url):
    for url in (
        "postgresql://city:se%zzcret@127.0.0.1/x",
        postgres_url.replace("@", ":secret@") + "-missing",
    ):
        error = get_cli_error("sink", "flow", "--to", url)
        assert "PostgreSQL" in error and "cret" not in error
    assert "local directory" in get_cli_error("sink", "flow", "--to", "s3://bucket")
