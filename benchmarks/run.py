"""`make bench`: runs each part in rounds, and writes the medians to build/bench.json."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from benchmarks import commands, replay, sinks, streams
from benchmarks.rig import get_trained_repository
from tests.services.kafka import KafkaCluster
from tests.services.triton import Triton


def ratios_of(module):
    return lambda *_: import_module(f"benchmarks.{module}").ratios()


PARTS = {
    "engine": streams.engine,
    "swipes": streams.swipes,
    "latency": streams.latency,
    "context": streams.context,
    "plumbing": replay.plumbing,
    "start-up": commands.start_up,
    "sinks": sinks.ratios,
    **{
        name: ratios_of(name)
        for name in (
            "networks",
            "captum_destination",
            "captum_networks",
            "captum_motion",
            "http_api",
            "explanations",
        )
    },
}
REPORT = Path("build/bench.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="keeps the other parts' earlier figures")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, figures = parser.parse_args(), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        KafkaCluster(Path(folder) / "kafka") as kafka,
        Triton(Path(folder) / "triton", get_trained_repository("mibici")[1]) as triton,
    ):
        for name in arguments.only or PARTS:
            for _ in range(arguments.rounds):
                print(name, result := PARTS[name](kafka.address, Path(folder), triton), flush=True)
                for key, value in result.items():
                    figures[key].append(value)
    earlier = json.loads(REPORT.read_text()) if arguments.only and REPORT.exists() else {}
    REPORT.parent.mkdir(exist_ok=True)
    medians = {key: round(statistics.median(values), 3) for key, values in figures.items()}
    REPORT.write_text(json.dumps(earlier | medians, indent=2) + "\n")


if __name__ == "__main__":
    main()
