"""Sums of alert scores."""

from collections.abc import Iterable

import msgspec

from cityahead.operators.alerts.messages import AlertScore


class AlertTotals(msgspec.Struct):
    """The outcomes of one threshold rule."""

    hits: int = 0
    false_alarms: int = 0
    misses: int = 0
    mean_lead_time: float = 0
    """Seconds, over the hits."""


def add_alert_scores(totals_by_rule: dict[str, AlertTotals], scores: Iterable[AlertScore]) -> None:
    """Count `scores` in `totals_by_rule`."""
    for score in scores:
        totals = totals_by_rule.setdefault(score.rule, AlertTotals())
        totals.false_alarms += score.outcome == "false_alarm"
        totals.misses += score.outcome == "miss"
        if score.lead_time is not None:
            totals.hits += 1
            totals.mean_lead_time += (score.lead_time - totals.mean_lead_time) / totals.hits
