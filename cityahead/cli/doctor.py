from typing import Annotated

from typer import Argument

from cityahead.cli.options import Brokers, OptionalRepo, Prefix, TritonAddress, run_async
from cityahead.errors import CityaheadError


def doctor(
    job_names: Annotated[
        list[str] | None, Argument(metavar="[JOB]...", help="By default, every job that has a model.")
    ] = None,
    brokers: Brokers = None,
    triton: TritonAddress = None,
    repo: OptionalRepo = None,
    prefix: Prefix = None,
) -> None:
    """Check Kafka, the topics, Triton and each model, and name the fix for what fails."""
    from cityahead.cli.display import make_printable
    from cityahead.pipeline.doctor.diagnose import diagnose
    from cityahead.pipeline.settings import load_settings
    from cityahead.pipeline.worker import select_jobs

    settings = load_settings(brokers=brokers, triton=triton, repo=repo, prefix=prefix)
    findings = run_async(diagnose(select_jobs(job_names or [], settings), settings))
    for status, subject, text in findings:
        print(make_printable(f"{status:8}{subject}: {text}"))
    if failure_count := sum(finding.status == "failed" for finding in findings):
        raise CityaheadError(f"{failure_count} of {len(findings)} checks failed")
