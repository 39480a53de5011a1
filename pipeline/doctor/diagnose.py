"""Runs every check with the worker's own settings."""

import asyncio
from collections.abc import Sequence

from cityahead.operators.interfaces import Job, Options
from cityahead.pipeline.doctor.findings import Finding
from cityahead.pipeline.doctor.kafka import check_kafka
from cityahead.pipeline.doctor.models import check_models
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.job_topology import build_job_topology
from cityahead.pipeline.pretrained_watcher import PretrainedWatcher
from cityahead.pipeline.settings import Settings


async def diagnose(jobs: Sequence[Job], settings: Settings) -> list[Finding]:
    """Check Kafka and the models of `jobs`, and return one finding per check."""
    topologies = [
        build_job_topology(job, PretrainedWatcher(job, OnnxRuntimeBackend(), settings), settings, Options())
        for job in jobs
    ]
    kafka_findings, model_findings = await asyncio.gather(
        check_kafka(topologies, settings), check_models(jobs, settings)
    )
    return kafka_findings + model_findings
