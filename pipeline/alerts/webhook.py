"""Posts alerts to a webhook. Its URL is a secret, so no message contains more of it than the host."""

import html
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
import msgspec
import structlog
import tenacity
from yarl import URL

from cityahead.errors import CityaheadError
from cityahead.operators.alerts.messages import Alert

log = structlog.get_logger(__name__)
ALERTMANAGER_PATH = "/api/v2/alerts"
ALERTMANAGER_EXPIRY = timedelta(days=30)
"""Without an end time, Alertmanager resolves an alert that is not sent again within minutes."""
REQUEST_TIMEOUT_S = 30
MAX_RETRY_AFTER_S = 3600
_get_backoff_s = tenacity.wait_exponential(multiplier=0.25, max=60)


class RetriableError(Exception):
    def __init__(self, cause: str, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


def parse_webhook_url(text: str) -> URL:
    """Raise `CityaheadError` unless `text` is an HTTP or HTTPS URL."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise CityaheadError("--webhook takes a URL that starts with https:// or http://")
    return url


def build_slack_payload(alert: Alert) -> dict[str, Any]:
    """Return the fields of `alert` with a `text` that Slack shows literally: no mention, link or format."""
    text = html.escape(f"[{alert.state}] {alert.rule}: {alert.message}", quote=False)
    return {"text": text, "mrkdwn": False, **msgspec.to_builtins(alert)}


def build_alertmanager_payload(alert: Alert) -> list[dict[str, Any]]:
    """Return one alert whose labels identify the episode. Alertmanager compares its times with the clock."""
    now, fields = datetime.now(UTC), msgspec.to_builtins(alert)
    labels = {"alertname": fields.pop("rule"), "city_job": fields.pop("job")}
    labels |= {name: fields.pop(name) for name in ("kind", "entity", "id", "scene") if name in fields}
    annotations = {"summary": fields.pop("message")} | {name: str(value) for name, value in fields.items()}
    end = now + ALERTMANAGER_EXPIRY if alert.state == "raised" else now
    return [{"labels": labels, "annotations": annotations, "startsAt": now, "endsAt": end}]


def _get_retry_delay_s(retry_state: tenacity.RetryCallState) -> float:
    error = retry_state.outcome and retry_state.outcome.exception()
    assert isinstance(error, RetriableError)
    delay_s = max(error.retry_after_s, _get_backoff_s(retry_state))
    log.warning("webhook failed, retrying", cause=str(error), delay_s=delay_s)
    return delay_s


@tenacity.retry(retry=tenacity.retry_if_exception_type(RetriableError), wait=_get_retry_delay_s)
async def post_alert(session: aiohttp.ClientSession, url: URL, alert: Alert) -> None:
    """Return once `url` has accepted `alert`. Raise `CityaheadError` for a non-retriable status."""
    is_alertmanager = url.path.rstrip("/").endswith(ALERTMANAGER_PATH)
    payload = build_alertmanager_payload(alert) if is_alertmanager else build_slack_payload(alert)
    try:
        async with session.post(
            url,
            data=msgspec.json.encode(payload),
            headers={"Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_S),
        ) as response:
            status, retry_after = response.status, response.headers.get("Retry-After", "")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RetriableError(f"{type(error).__name__} from {url.host}") from None
    cause = f"{url.host} answered with HTTP status {status}"
    if status in (408, 429) or status >= 500:
        raise RetriableError(
            cause, min(float(retry_after), MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0
        )
    if status >= 300:
        raise CityaheadError(f"{cause} to alert {alert.id}: check --webhook; the next run sends it again")
