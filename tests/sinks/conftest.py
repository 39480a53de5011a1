import duckdb
import psycopg
import pytest
from psycopg.rows import dict_row

from tests.services.postgres import start_postgres


class PostgresTables:
    def __init__(self, url, schema):
        self.destination, self.schema = url, schema

    def run_query(self, query):
        """`query` names the schema `city`."""
        with psycopg.connect(self.destination, row_factory=dict_row) as connection:
            return connection.execute(query.replace("city.", f"{self.schema}.")).fetchall()

    def select_rows(self, table, columns="*", clause=""):
        try:
            return self.run_query(f"SELECT {columns} FROM city.{table} {clause}")
        except psycopg.errors.UndefinedTable:
            return []


class ParquetTables:
    def __init__(self, directory):
        self.destination = directory

    def run_query(self, query):
        """`query` names the directory `warehouse`."""
        with duckdb.connect() as connection:
            return (
                connection.sql(query.replace("warehouse/", f"{self.destination}/"))
                .to_arrow_table()
                .to_pylist()
            )

    def select_rows(self, table, columns="*", clause=""):
        if not list(self.destination.glob(f"{table}/*/*/*.parquet")):
            return []
        return self.run_query(f"SELECT {columns} FROM 'warehouse/{table}/*/*/*.parquet' {clause}")


@pytest.fixture(scope="package")
def postgres_url():
    with start_postgres() as url:
        yield url


@pytest.fixture
def postgres_tables(postgres_url, city):
    return PostgresTables(postgres_url, city.settings.prefix)


@pytest.fixture
def parquet_tables(tmp_path):
    return ParquetTables(tmp_path / "warehouse")


@pytest.fixture(params=["postgres_tables", "parquet_tables"])
def tables(request):
    return request.getfixturevalue(request.param)
