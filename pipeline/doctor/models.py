"""Checks of the inference backend and the served model versions."""

import asyncio
from collections.abc import Awaitable, Sequence

from cityahead.operators.interfaces import Job
from cityahead.pipeline.doctor.findings import CheckWarningError, Finding, run_check
from cityahead.pipeline.inference.loading import get_device, load_pretrained_model, load_trained_model
from cityahead.pipeline.inference.model import InferenceBackend, Model
from cityahead.pipeline.inference.onnx import OnnxRuntimeBackend
from cityahead.pipeline.inference.repository import Repository
from cityahead.pipeline.inference.triton import Triton
from cityahead.pipeline.settings import Settings


async def check_models(jobs: Sequence[Job], settings: Settings) -> list[Finding]:
    """Check the inference backend in `settings`, and the models that a worker would serve for `jobs`."""

    def check_jobs(backend: InferenceBackend) -> Awaitable[list[Finding]]:
        return asyncio.gather(
            *(run_check(f"{job.name} model", _check_model(job, backend, settings)) for job in jobs)
        )

    if settings.triton is None:
        return [
            Finding("ok", "Triton", "not set, so the models run in process"),
            *await check_jobs(OnnxRuntimeBackend(settings.threads, settings.device)),
        ]
    triton = Triton(settings.triton, settings)
    try:
        server_finding = await run_check("Triton", _check_triton(triton))
        return (
            [server_finding]
            if server_finding.status == "failed"
            else [server_finding, *await check_jobs(triton)]
        )
    finally:
        await triton.close()


async def _check_triton(triton: Triton) -> str:
    if load_failures := await triton.describe_load_failures():
        raise CheckWarningError(load_failures)
    return "answers, and has loaded every version that it has seen"


async def _load_models(job: Job, backend: InferenceBackend, settings: Settings) -> dict[str, Model]:
    """Return the served and the shadow model, by description."""
    if not settings.repo:
        return {"the pretrained model": await load_pretrained_model(job, settings, backend)}
    repository = Repository(settings.repo)
    serving = repository.read_serving(job.name)
    return {
        f"{role} {version}": await load_trained_model(job, version, repository, backend, settings)
        for role, version in (("version", serving.served), ("shadow version", serving.shadow))
        if version
    }


async def _check_model(job: Job, backend: InferenceBackend, settings: Settings) -> str:
    """Probe each model of `job` on every server."""
    timeout_s, descriptions, server_errors = settings.connect_timeout_ms / 1000, [], []
    for name, model in (await _load_models(job, backend, settings)).items():
        await asyncio.gather(*(replica.update_health(timeout_s) for replica in model.pool.get_replicas()))
        if errors := model.pool.describe_errors():
            server_errors.append(f"{name} does not run on every server: {errors}")
        descriptions.append(
            f"{name} answers as it did when trained, on device {await get_device(model, backend)}"
        )
    if server_errors:
        raise CheckWarningError("; ".join(descriptions + server_errors))
    return "; ".join(descriptions)
