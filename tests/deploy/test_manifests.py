"""Validates the manifests against a real API server and the programs that they run."""

import copy

import pytest
import yaml

from cityahead.operators.registry import JOB_NAMES
from cityahead.pipeline.settings import Settings
from tests.deploy.manifests import (
    DEPLOY,
    filter_by_kind,
    get_containers,
    get_environment,
    get_pod_templates,
    render_overlay,
)
from tests.services.certificates import Certificates
from tests.services.java import KAFKA_VERSION
from tests.services.kubernetes import Kubernetes
from tests.services.tools import get_tool_path, run

APPLY_ARGUMENTS = ("apply", "--dry-run=server", "--warnings-as-errors")
COMBINATIONS = [
    ("gpu", "retraining", "strimzi", "monitoring", "keda", "triton-tls", "shared-volume"),
    ("cpu", "retraining", "strimzi", "object-store", "api"),
]
SYSTEM_MILLICORES = 600  # Left for the kubelet and DaemonSets.
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:26.09-py3"
# Each is in src/command_line_parser.cc of Triton's branch for that release. Look there before adding one.
TRITON_FLAGS = {
    "--backend-config",
    "--grpc-server-cert",
    "--grpc-server-key",
    "--grpc-use-ssl",
    "--model-control-mode",
    "--model-repository",
    "--repository-poll-secs",
    "--strict-readiness",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kubernetes")
    with Kubernetes(directory, Certificates(directory)) as cluster:
        assert cluster.kubectl("apply", "-f", DEPLOY / "k8s" / "base" / "namespace.yaml").returncode == 0
        yield cluster


@pytest.fixture(scope="module")
def compose():
    command = [get_tool_path("docker-compose"), "-f", DEPLOY / "compose.yaml", "--profile", "tools", "config"]
    return yaml.safe_load(run(*command))["services"]


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "trial"])
def test_the_api_server_accepts_the_overlay(cluster, overlay):
    result = cluster.kubectl(*APPLY_ARGUMENTS, "-k", DEPLOY / "k8s" / "overlays" / overlay)
    assert result.returncode == 0, result.stderr
    assert all(f"deployment.apps/{job} created" in result.stdout for job in JOB_NAMES)


@pytest.mark.parametrize("combination", COMBINATIONS, ids=" ".join)
def test_the_api_server_accepts_the_components(cluster, combination):
    """Custom resources are omitted, because their definitions are not installed."""
    operators = ("keda.sh", "kafka.strimzi.io", "monitoring.coreos.com")
    built_in = [item for item in render_overlay(*combination) if not item["apiVersion"].startswith(operators)]
    result = cluster.kubectl(*APPLY_ARGUMENTS, "-f", "-", stdin=yaml.safe_dump_all(built_in))
    assert result.returncode == 0, result.stderr


def test_the_api_server_refuses_a_pod_that_is_not_restricted(cluster):
    deployment = copy.deepcopy(filter_by_kind(render_overlay("cpu"), "Deployment")["flow"])
    deployment["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"] = False
    result = cluster.kubectl(*APPLY_ARGUMENTS, "-f", "-", stdin=yaml.safe_dump(deployment))
    assert result.returncode != 0 and "PodSecurity" in result.stderr


def test_every_component_is_in_a_tested_combination():
    assert {name for _, *names in COMBINATIONS for name in names} == {
        directory.name for directory in (DEPLOY / "k8s" / "components").iterdir()
    }


@pytest.mark.parametrize("combination", [("trial",), *COMBINATIONS], ids=" ".join)
def test_claims_resources_settings_and_selectors_are_valid(combination):
    objects = render_overlay(*combination)
    assert not filter_by_kind(objects, "Secret")
    for pod in get_pod_templates(objects).values():
        claims = {
            v["persistentVolumeClaim"]["claimName"]
            for v in pod["spec"].get("volumes", ())
            if "persistentVolumeClaim" in v
        }
        assert claims <= filter_by_kind(objects, "PersistentVolumeClaim").keys()
        for container in get_containers(pod):
            assert container["resources"]["requests"] and container["resources"]["limits"]["memory"]
            names = [name for name in get_environment(objects, container) if name.startswith("CITYAHEAD_")]
            assert {name.removeprefix("CITYAHEAD_").lower() for name in names} <= Settings.model_fields.keys()
    for item in (
        *filter_by_kind(objects, "Service").values(),
        *filter_by_kind(objects, "PodDisruptionBudget").values(),
    ):
        selector = item["spec"]["selector"].get("matchLabels", item["spec"]["selector"])
        assert any(
            selector.items() <= pod["metadata"]["labels"].items()
            for pod in get_pod_templates(objects).values()
        )


def test_only_the_gpu_overlay_asks_for_a_gpu():
    for overlay, gpus in (("cpu", None), ("gpu", 1)):
        [triton] = get_pod_templates(render_overlay(overlay))["triton"]["spec"]["containers"]
        assert triton["resources"]["limits"].get("nvidia.com/gpu") == gpus


def test_tritons_flags_exist_in_the_pinned_release(compose):
    [triton] = get_pod_templates(render_overlay(*COMBINATIONS[0]))["triton"]["spec"]["containers"]
    assert triton["image"] == compose["triton"]["image"] == TRITON_IMAGE
    for _, *flags in (triton["args"], compose["triton"]["command"]):
        assert {flag.partition("=")[0] for flag in flags} <= TRITON_FLAGS
        assert {"--model-control-mode=poll", "--strict-readiness=false"} <= set(flags)


def test_triton_has_one_thread_pool_of_a_fixed_size(compose):
    [triton] = get_pod_templates(render_overlay("cpu"))["triton"]["spec"]["containers"]
    for arguments in (triton["args"], compose["triton"]["command"]):
        options = dict(
            argument.partition(",")[2].split("=")
            for argument in arguments
            if argument.startswith("--backend-config=onnxruntime,")
        )
        assert options["enable-global-threadpool"] == "1"
        assert int(options["intra_op_thread_count"]) > 0  # 0 means one thread per host core.


def test_gpu_overlay_requires_cuda_except_for_retraining():
    objects = render_overlay("gpu", "retraining")
    names = {
        name
        for name, pod in get_pod_templates(objects).items()
        if get_environment(objects, pod["spec"]["containers"][0]).get("CITYAHEAD_DEVICE") == "cuda"
    }
    assert names == {*JOB_NAMES, "toolbox"}


def get_requested_millicores(pod):
    """The scheduler reserves the larger of the containers' sum and the largest init container."""

    def parse_request(container):
        quantity = str(container["resources"]["requests"]["cpu"])
        return int(quantity.removesuffix("m")) if quantity.endswith("m") else 1000 * float(quantity)

    init_requests = [parse_request(container) for container in pod["spec"].get("initContainers", ())]
    return max([sum(map(parse_request, pod["spec"]["containers"])), *init_requests])


@pytest.mark.parametrize(
    "combination", [("cpu", "retraining"), ("gpu", "retraining"), ("trial",)], ids=" ".join
)
def test_triton_update_during_retraining_fits_a_4_cpu_node(combination):
    objects = render_overlay(*combination)
    requests = {name: get_requested_millicores(pod) for name, pod in get_pod_templates(objects).items()}
    surge_count = filter_by_kind(objects, "Deployment")["triton"]["spec"]["strategy"]["rollingUpdate"][
        "maxSurge"
    ]
    assert sum(requests.values()) + surge_count * requests["triton"] <= 4000 - SYSTEM_MILLICORES


def test_kafka_image_is_the_tested_version(compose):
    [kafka] = get_pod_templates(render_overlay("trial"))["kafka"]["spec"]["containers"]
    assert kafka["image"] == compose["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"


def test_compose_runs_every_job_and_opens_ports_on_loopback_only(compose):
    assert all(compose[job]["command"][:2] == ["run", job] for job in JOB_NAMES)
    assert {port["host_ip"] for service in compose.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
