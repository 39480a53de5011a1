from typing import Annotated

from typer import Argument, Option

from cityahead.cli.options import Brokers, Prefix, run_async
from cityahead.operators.registry import find_job


def notify(
    webhook: Annotated[
        str,
        Option(
            metavar="URL",
            envvar="CITYAHEAD_WEBHOOK",
            help="Alertmanager's /api/v2/alerts, or a Slack-compatible incoming webhook.",
        ),
    ],
    job_names: Annotated[
        list[str] | None, Argument(metavar="[JOB]...", help="By default, every job that has alerts.")
    ] = None,
    name: Annotated[
        str | None, Option(help="Stores the position under this name, so that the URL may change.")
    ] = None,
    stop_at_end: Annotated[
        bool, Option("--stop-at-end", help="Exit once the current alerts are delivered.")
    ] = False,
    brokers: Brokers = None,
    prefix: Prefix = None,
) -> None:
    """Deliver alerts to a webhook, at least once."""
    from cityahead.pipeline.alerts.notify import deliver_alerts
    from cityahead.pipeline.alerts.webhook import parse_webhook_url
    from cityahead.pipeline.logs import configure_logs
    from cityahead.pipeline.settings import load_settings

    url, settings = parse_webhook_url(webhook), load_settings(brokers=brokers, prefix=prefix)
    jobs = [find_job(job_name).name for job_name in job_names or ()]
    configure_logs(settings.log_level)
    run_async(deliver_alerts(settings, jobs, url, name, stop_at_end))
