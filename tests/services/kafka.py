"""An Apache Kafka cluster in KRaft mode. Every node is both a broker and a controller."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from tests.services.java import build_java_command
from tests.services.process import Process, is_port_open
from tests.services.tools import run

CLUSTER_ID = "Y2l0eWFoZWFkLXRlc3RzLw"
# Below the ephemeral range, so that no outgoing connection takes the port of a restarting broker.
_candidate_ports = iter(random.sample(range(10_000, 32_000), 1000))


def find_fixed_port():
    return next(port for port in _candidate_ports if not is_port_open(port))


class Broker:
    def __init__(self, directory, node_id, port=None):
        self.directory, self.node_id = directory, node_id
        self.address = f"127.0.0.1:{port or find_fixed_port()}"
        self.controller_address = f"127.0.0.1:{find_fixed_port()}"
        self.properties = {
            "node.id": node_id,
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self.controller_address}",
            "log.dirs": directory / "data",
        }
        self.system_properties = {}
        self.format_arguments = []
        self.process = None
        self._config_path = directory / "server.properties"

    def format_storage(self):
        self.directory.mkdir(parents=True)
        self._config_path.write_text("".join(f"{key}={value}\n" for key, value in self.properties.items()))
        arguments = ["--cluster-id", CLUSTER_ID, "--config", self._config_path, *self.format_arguments]
        run(*build_java_command("kafka.tools.StorageTool", "format", *arguments))

    def start(self):
        """Return once the broker serves requests, which needs a quorum of controllers."""
        log_path = self.directory / f"broker-{len(list(self.directory.glob('*.log')))}.log"
        command = build_java_command(
            "kafka.Kafka", self._config_path, system_properties=self.system_properties
        )
        self.process = Process(command, log_path)
        self.process.wait_until(
            lambda: "Kafka Server started" in self.process.output(),
            "the broker to start",
            seconds=240,
            pause=0.25,
        )

    def stop(self):
        """Shut down cleanly, which moves leadership to other brokers first."""
        self.process.terminate()

    def kill(self):
        if self.process:
            self.process.kill()

    def read_quorum_state(self):
        return json.loads((self.directory / "data" / "__cluster_metadata-0" / "quorum-state").read_text())


class KafkaCluster:
    """A context manager. `port` is the first broker's, and `properties` apply to every broker."""

    def __init__(self, directory, broker_count=1, port=None, properties=None):
        self.brokers = [
            Broker(directory / f"broker-{node_id}", node_id, None if node_id else port)
            for node_id in range(broker_count)
        ]
        self.address = ",".join(broker.address for broker in self.brokers)
        voters = ",".join(f"{broker.node_id}@{broker.controller_address}" for broker in self.brokers)
        min_insync_replicas = max(1, broker_count - 1)
        for broker in self.brokers:
            broker.properties |= {
                "process.roles": "broker,controller",
                "controller.quorum.voters": voters,
                "controller.listener.names": "CONTROLLER",
                "auto.create.topics.enable": "false",
                "min.insync.replicas": min_insync_replicas,
                "offsets.topic.num.partitions": broker_count,
                "offsets.topic.replication.factor": broker_count,
                "transaction.state.log.num.partitions": broker_count,
                "transaction.state.log.replication.factor": broker_count,
                "transaction.state.log.min.isr": min_insync_replicas,
                "group.initial.rebalance.delay.ms": 0,
                "group.min.session.timeout.ms": 1000,
                "log.cleaner.dedupe.buffer.size": 16_000_000,
                "log.cleaner.backoff.ms": 1000,
                **(properties or {}),
            }

    def get_controller(self):
        """Return the node that leads the metadata quorum in the newest epoch."""
        states = [broker.read_quorum_state() for broker in self.brokers]
        newest = max(states, key=lambda state: (state["leaderId"] >= 0, state["leaderEpoch"]))
        return self.brokers[newest["leaderId"]]

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Broker.format_storage, self.brokers))
                list(pool.map(Broker.start, self.brokers))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for broker in self.brokers:
            broker.kill()
