"""Inference on one or more Triton servers."""

import asyncio
import math
import re
from functools import partial

from tenacity import (
    AsyncRetrying,
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_fixed,
)

from cityahead.errors import CityaheadError
from cityahead.operators.interfaces import Tensors
from cityahead.operators.registry import find_job
from cityahead.operators.timeseries.pretrained import MODEL_NAME
from cityahead.pipeline.inference.errors import ReplicaError, ServerUnreachableError, VersionError
from cityahead.pipeline.inference.graph_watcher import GraphWatcher
from cityahead.pipeline.inference.pool import ReplicaPool
from cityahead.pipeline.inference.probe import Probe
from cityahead.pipeline.inference.replica import MAX_REQUEST_TIMEOUT_S, Replica
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.inference.triton_discovery import ServerDiscovery
from cityahead.pipeline.inference.triton_server import UNKNOWN_VERSION_PREFIX, TritonServer
from cityahead.pipeline.settings import Settings

LOAD_POLL_INTERVAL_S = 0.05
MAX_LOAD_BACKOFF_S = 0.25
UNTRUSTED_CERTIFICATE = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate")


class TritonReplica(Replica):
    """One model version on one Triton server. It gets no request before its first probe has passed."""

    probe_interval_s = 10.0

    def __init__(
        self,
        server: TritonServer,
        model_name: str,
        version: int,
        probe: Probe,
        graph: GraphWatcher,
        requires_cuda: bool,
    ) -> None:
        run = partial(server.infer_batch, model_name, version, timeout_s=MAX_REQUEST_TIMEOUT_S)
        super().__init__(f"{model_name}/{version}", server.address, run, probe)
        self.device: str | None = None
        self.error = self._initial_error = ReplicaError("no response to the first probe")
        self._checked_at = -math.inf
        self._server, self._model_name, self._version = server, model_name, version
        self._graph, self._requires_cuda = graph, requires_cuda

    def has_permanent_error(self) -> bool:
        """A server can recover from any error, unless model.onnx was deleted or replaced."""
        return isinstance(self.error, VersionError) and self._graph.has_changed()

    def log_health(self) -> None:
        if self.error is not self._initial_error:
            super().log_health()

    async def send_request(self, tensors: Tensors, timeout_s: float) -> Tensors:
        return await self._server.infer_batch(self._model_name, self._version, tensors, timeout_s)

    async def check_health(self, timeout_s: float) -> None:
        self.device = await self._server.fetch_device(self._model_name, self._version, timeout_s)
        if self._requires_cuda and self.device != "cuda":
            raise ReplicaError(
                "device=cuda, but Triton runs the model on the CPU: give the server a GPU, or set device=auto"
            )
        await self.run_probe(timeout_s)

    async def infer_batch(self, tensors: Tensors, timeout_s: float, max_attempts: int) -> Tensors:
        """If Triton may have reloaded the graph, return the outputs only after a further probe passes."""
        if self._graph.has_changed():
            await self._verify_graph(timeout_s)
        outputs = await super().infer_batch(tensors, timeout_s, max_attempts)
        if self._graph.may_be_reloaded():
            await self._verify_graph(timeout_s)
        return outputs

    @retry(retry=retry_if_exception_type(VersionError), stop=stop_after_attempt(3), reraise=True)
    async def _verify_graph(self, timeout_s: float) -> None:
        """One passing probe identifies the graph, so a transient error need not discard valid outputs."""
        await self.run_probe(timeout_s)


class Triton:
    def __init__(self, address: str, settings: Settings) -> None:
        self._address, self._connect_timeout_s = address, settings.connect_timeout_ms / 1000
        self._requires_cuda = settings.device == "cuda"
        self._discovery = ServerDiscovery(address, settings)
        self._replicas: dict[tuple[str, int], dict[TritonServer, TritonReplica]] = {}

    async def load(self, repository: Repository, job: str, version: int) -> ReplicaPool:
        """Wait up to `connect_timeout_ms` for one server to pass the version's probe."""
        model_name = await asyncio.to_thread(repository.get_model_name, job)
        max_rows = find_job("flow" if job == MODEL_NAME else job).max_batch
        probe = Probe(*await asyncio.to_thread(repository.read_probe, job, version), max_rows)
        graph = await asyncio.to_thread(GraphWatcher, repository, job, version)
        replicas: dict[TritonServer, TritonReplica] = {}

        def get_replicas() -> list[TritonReplica]:
            servers = self._discovery.servers.values()
            for server in replicas.keys() - servers:
                del replicas[server]
            for server in servers:
                if server not in replicas:
                    replicas[server] = TritonReplica(
                        server, model_name, version, probe, graph, self._requires_cuda
                    )
            return list(replicas.values())

        pool = ReplicaPool(job, version, get_replicas, self._connect_timeout_s)
        retrying = AsyncRetrying(
            retry=retry_if_exception_type((ReplicaError, OSError)),
            wait=wait_fixed(LOAD_POLL_INTERVAL_S),
            stop=stop_after_delay(self._connect_timeout_s),
            reraise=True,
        )
        try:
            await retrying(self._require_healthy_replica, pool)
        except (ServerUnreachableError, OSError) as error:
            raise self._build_connection_error(error) from None
        except ReplicaError as error:
            cause = pool.describe_errors()
            if str(error).startswith(UNKNOWN_VERSION_PREFIX):
                load_failures = await self.describe_load_failures(model_name)
                cause = load_failures or "it must poll the worker's model repository"
            raise CityaheadError(
                f"Triton at {self._address} does not serve {model_name} version {version}: {cause}"
            ) from None
        self._replicas[job, version] = replicas
        return pool

    async def get_device(self, job: str, version: int) -> str:
        """Return "cuda" if every server in use reported a GPU at its last probe, and otherwise "cpu"."""
        replicas = [replica for replica in self._replicas[job, version].values() if replica.device]
        healthy_replicas = [replica for replica in replicas if replica.is_healthy()]
        return "cuda" if {replica.device for replica in healthy_replicas or replicas} == {"cuda"} else "cpu"

    async def describe_load_failures(self, model_name: str | None = None) -> str | None:
        """Describe the versions that a server has not loaded. Raise `CityaheadError` if no server answers."""
        try:
            await self._discovery.start()
        except OSError as error:
            raise self._build_connection_error(error) from None
        servers = self._discovery.servers.values()
        results = await asyncio.gather(
            *(server.fetch_load_failures(model_name, self._connect_timeout_s) for server in servers),
            return_exceptions=True,
        )
        responses = [result for result in results if isinstance(result, list)]
        if not responses:
            raise self._build_connection_error(results[0])
        if failures := sorted({failure for response in responses for failure in response}):
            return (
                f"it has not loaded {', '.join(failures)}; if that persists, repair or delete the directory, "
                "which blocks later versions and Triton's next start"
            )
        return None

    async def close(self) -> None:
        await self._discovery.close()

    async def _require_healthy_replica(self, pool: ReplicaPool) -> None:
        await self._discovery.start()
        replicas = pool.get_replicas()
        errors = [replica.error for replica in replicas if replica.error]
        if len(errors) < len(replicas):
            return
        if all(UNTRUSTED_CERTIFICATE.search(str(error)) for error in errors):
            raise self._build_connection_error(errors[0])
        for replica in replicas:
            replica.schedule_probe(MAX_LOAD_BACKOFF_S)
        # The error of a reachable server is the more specific one.
        raise min(errors, key=lambda error: isinstance(error, ServerUnreachableError))

    def _build_connection_error(self, cause: object) -> CityaheadError:
        if UNTRUSTED_CERTIFICATE.search(str(cause)):
            return CityaheadError(
                f"the certificate of Triton at {self._address} is not trusted: "
                "set triton_ca to the CA that signed it, and use a host name that it lists"
            )
        return CityaheadError(
            f"Triton at {self._address} does not answer ({cause}): "
            "check that this is its gRPC port, and that triton_tls matches the server"
        )
