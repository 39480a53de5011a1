"""`make chaos`: all four jobs on three workers, three Kafka brokers and Triton, under seeded faults."""

import argparse
import asyncio
import json
import logging
import multiprocessing
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import chain
from pathlib import Path

from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.job_topology import SCORES_INTERVAL_S
from cityahead.pipeline.kafka import clients
from cityahead.pipeline.kafka.buffer import ProducerBuffer
from cityahead.pipeline.kafka.partitioner import KEY_HASHES, group_by_partition
from cityahead.pipeline.kafka.topics import get_default_partition_count
from cityahead.pipeline.processor import OUTPUTS
from cityahead.pipeline.settings import Settings
from tests.chaos.chain import Chain
from tests.chaos.checker import compare_encoded
from tests.chaos.faults import BrokerFaults, WorkerFaults, make_schedule
from tests.chaos.load import make_record_slices, write_expected_outputs
from tests.live import KafkaTestEnvironment
from tests.services.java import KAFKA_VERSION
from tests.services.kafka import KafkaCluster
from tests.services.process import wait_until
from tests.services.triton import Triton

BROKER_COUNT = 3
SLICES_PER_FAULT = 16
SLICE_INTERVAL_S = 0.4
MAX_BACKLOG_SLICES = 3 * SLICES_PER_FAULT


def hash_key_by_either(key):
    """Hash half of the keys with CRC32, so that the destination tasks read each other's partitions."""
    return KEY_HASHES["crc32" if key[-1] % 2 else "murmur2"](key)


class Progress:
    """Counts the faults that have begun. Each one releases its part of the input.

    A broker fault also delays the producer, so faults wait for it. Otherwise input would outlast the faults.
    """

    def __init__(self):
        self.fault_counts = Counter()
        self.is_aborted = False
        self._produced_slice_count = 0
        self._lock = threading.Lock()

    def count_backlog_slices(self):
        with self._lock:
            return self.fault_counts.total() * SLICES_PER_FAULT - self._produced_slice_count

    def inject_faults(self, injector, schedule):
        for kind in schedule:
            while self.count_backlog_slices() > MAX_BACKLOG_SLICES and not self.is_aborted:
                time.sleep(0.1)
            if self.is_aborted:
                return
            with self._lock:
                self.fault_counts[kind] += 1
                print(f"{time.strftime('%X')} fault {self.fault_counts.total()}: {kind}", flush=True)
            injector.inject_fault(kind)

    async def produce_slices(self, settings, topics, slices):
        async with clients.open_producer(settings) as producer:
            buffer = ProducerBuffer(producer)
            for records_by_job in zip(*slices.values(), strict=True):
                while not self.count_backlog_slices() and not self.is_aborted:
                    await asyncio.sleep(0.1)
                if self.is_aborted:
                    return
                for topic, records in zip(topics, records_by_job, strict=True):
                    groups = group_by_partition(records, topic.partition_count, hash_key_by_either)
                    for partition, group in groups.items():
                        buffer.add_records(topic, partition, group)
                is_behind = self.count_backlog_slices() > 2 * SLICES_PER_FAULT
                await asyncio.gather(
                    buffer.flush_records(), asyncio.sleep(0 if is_behind else SLICE_INTERVAL_S)
                )
                self._produced_slice_count += 1


def check_outputs(city, expected_directory):
    """Return the counts of `lost`, `doubled` and `wrong`, and of the expected messages by output."""
    errors, expected_counts = Counter(lost=0, doubled=0, wrong=0), Counter()
    for job_name in JOB_NAMES:
        for output in OUTPUTS:
            expected = (expected_directory / f"{job_name}.{output}.jsonl").read_bytes().splitlines()
            output_errors = compare_encoded(output, city.read_values(f"{job_name}.{output}"), expected)
            errors.update(output_errors)
            expected_counts[output] += len(expected)
            print(f"{job_name}.{output}: {len(expected):,} expected; {dict(output_errors)}", flush=True)
    return errors, expected_counts


def run_chaos(directory, event_count, fault_count, seed=0, triton_outage_s=30):
    """Return the report. Worker faults and broker faults run concurrently, so they overlap."""
    broker_schedule = make_schedule(BrokerFaults.WEIGHTS, fault_count // 2, seed)
    worker_schedule = make_schedule(WorkerFaults.WEIGHTS, fault_count - len(broker_schedule), seed)
    slice_count = (len(broker_schedule) + len(worker_schedule)) * SLICES_PER_FAULT
    slices = {name: make_record_slices(name, event_count, slice_count) for name in JOB_NAMES}
    # The undisturbed replay takes minutes, so it runs during the faults.
    replay = multiprocessing.get_context("spawn").Process(
        target=write_expected_outputs, args=(slices, directory / "expected"), daemon=True
    )
    replay.start()
    with (
        KafkaCluster(directory / "kafka", BROKER_COUNT) as cluster,
        Triton(directory / "triton", BUNDLED_REPOSITORY) as triton,
        KafkaTestEnvironment(cluster.address, "chaos", directory) as city,
        KafkaTestEnvironment(cluster.address, "chain", directory / "chain") as chain_city,
        ThreadPoolExecutor() as pool,
    ):
        city.settings = settings = Settings(brokers=cluster.address, prefix="chaos")
        jobs = map(find_job, JOB_NAMES)
        topics = [city.create_topic(job.topic, get_default_partition_count(settings, job)) for job in jobs]
        worker_faults, progress = WorkerFaults(city, triton, seed, triton_outage_s), Progress()
        wait_until(lambda: all(city.has_topic(f"{name}.state") for name in JOB_NAMES), "the state topics")
        wait_until(worker_faults.has_restored_task, "the first task")
        # A task that starts without state skips the taps before an erasure, unlike the replay.
        wait_until(
            lambda: len({r.partition for r in city.read_records("destination.state")}) == settings.partitions,
            "every destination task",
        )
        derived = Chain(chain_city, slice_count, seed)
        topics, slices = [*topics, derived.topic], slices | {"chain": derived.slices}
        chain_faults = pool.submit(derived.kill_workers)
        futures = [
            pool.submit(progress.inject_faults, worker_faults, worker_schedule),
            pool.submit(progress.inject_faults, BrokerFaults(city, cluster, seed), broker_schedule),
            pool.submit(asyncio.run, progress.produce_slices(settings, topics, slices)),
        ]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            progress.is_aborted = True
            derived.stopping.set()
        chain_faults.result()
        wait_until(
            lambda: worker_faults.assert_workers_running() or not any(map(city.get_lag, JOB_NAMES)),
            "no lag",
            900,
            1,
        )
        time.sleep(settings.grace_ms / 1000 + SCORES_INTERVAL_S)  # The last steps close by an idle flush.
        worker_faults.assert_workers_running()
        replay.join()
        assert replay.exitcode == 0
        errors, expected_counts = check_outputs(city, directory / "expected")
        errors.update(derived.count_errors())
    return {
        "events": sum(map(len, chain(*slices.values()))),
        "faults": progress.fault_counts.total(),
        **errors,
        "brokers": len(cluster.brokers),
        "kafka_version": KAFKA_VERSION,
        "kinds": progress.fault_counts,
        "checked": expected_counts,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=5_000_000, dest="event_count")
    parser.add_argument("--faults", type=int, default=200, dest="fault_count")
    parser.add_argument("--seed", type=int, default=0)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs every retry during a fault.
    Path("build").mkdir(exist_ok=True)
    run_directory = Path(tempfile.mkdtemp(prefix="chaos-", dir="build")).resolve()
    report = run_chaos(run_directory, **vars(parser.parse_args()))
    Path("build/chaos.json").write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report))
    sys.exit(bool(report["lost"] or report["doubled"] or report["wrong"]))
