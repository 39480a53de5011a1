"""Finds the nodes of a CUDA session that run on the CPU, and its copies between devices."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from cityahead.pipeline.inference.onnx import CUDA_PROVIDER, build_session_options, create_session

MAX_SHAPE_BYTES = 64
"""ONNX Runtime keeps shape arithmetic on the CPU by design. A shape has at most eight int64 values."""


@dataclass
class Placement:
    cuda_node_count: int = 0
    shape_node_count: int = 0
    fallback_nodes: list[str] = field(default_factory=list)
    copies_to_host: list[str] = field(default_factory=list)
    copies_to_device: list[str] = field(default_factory=list)


def profile_placement(graph, inputs, output_directory):
    """Classify each node in ONNX Runtime's profile of one call."""
    options = build_session_options(thread_count=1)
    options.enable_profiling, options.profile_file_prefix = True, str(output_directory / "profile")
    session = create_session(graph, "cuda", options)
    session.run(None, inputs)
    placement = Placement()
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] != "Node" or not event["name"].endswith("_kernel_time"):
            continue
        node = event["args"]
        name = event["name"].removesuffix("_kernel_time")
        description = f"{node['op_name']} {name} {node['input_type_shape']}"
        if node["op_name"] == "MemcpyToHost":
            placement.copies_to_host.append(description)
        elif node["op_name"] == "MemcpyFromHost":
            placement.copies_to_device.append(description)
        elif node["provider"] == CUDA_PROVIDER:
            placement.cuda_node_count += 1
        elif int(node["output_size"]) <= MAX_SHAPE_BYTES:
            placement.shape_node_count += 1
        else:
            placement.fallback_nodes.append(description)
    return placement


def format_placement(placement):
    """Return the node counts, then one line for each fallback and copy."""
    counts = (
        f"{placement.cuda_node_count} on CUDA, {placement.shape_node_count} on shapes, "
        f"{len(placement.fallback_nodes)} CPU fallbacks, {len(placement.copies_to_host)} copies to the host, "
        f"{len(placement.copies_to_device)} copies to the device"
    )
    return "\n    ".join(
        [counts, *placement.fallback_nodes, *placement.copies_to_host, *placement.copies_to_device]
    )
