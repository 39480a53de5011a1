from cityahead.operators.messages import format_rfc3339
from tests.driver import cli, get_cli_error, read_jsonl
from tests.recordings.reading import read, save


def _build_arguments(directory, content, mapping, name):
    files = save(directory, name, content), "--mapping", save(directory, "m.toml", mapping)
    return "import", "table", *files, "--out", directory / "out.parquet"


def run_import(directory, job, content, mapping, *flags, name="in.csv"):
    """Return the events, the rejected rows and the report."""
    report = cli(*_build_arguments(directory, content, mapping, name), *flags).out
    rejected = directory / "out.rejected.jsonl"
    return read(directory / "out.parquet", job)[0], read_jsonl(rejected) if rejected.exists() else [], report


def import_rows(directory, content, mapping="", *flags, job="flow", timezone="UTC", name="in.csv"):
    """Return each event as a tuple of its values, with its time as MM-DDTHH:MM in UTC, and the report."""
    flags = "--job", job, "--timezone", timezone, *flags
    events, _, report = run_import(directory, job, content, mapping, *flags, name=name)
    return [
        tuple((event | {"time": format_rfc3339([event["time"]])[0][5:16]}).values()) for event in events
    ], report


def get_import_error(directory, content, mapping="", *flags, job="flow", name="in.csv"):
    arguments = _build_arguments(directory, content, mapping, name)
    return get_cli_error(*arguments, "--job", job, "--timezone", "UTC", *flags)
