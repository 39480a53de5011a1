"""Compares a subscriber's messages with a fault-free replay. It uses none of the product's code."""

import math
from collections import Counter, defaultdict

import msgspec

TOLERANCE = 0.011
"""Values have as few as 2 decimals, and a different batch composition can change the last digit."""
INTERVAL_TOLERANCE = 0.081
"""Calibration scales the distance between two rounded values by up to 4, and rounds again."""
RANKING_FIELDS = {"destinations": "p", "modes": "p", "factors": "effect"}
TIE_TOLERANCE = 2e-3


def is_equivalent(actual, expected, name=None, tolerance=TOLERANCE):
    if actual == expected:
        return True
    if name in ("low", "high", "quantiles"):
        tolerance = INTERVAL_TOLERANCE
    if isinstance(expected, dict):
        keys = expected.keys()
        return (
            isinstance(actual, dict)
            and actual.keys() == keys
            and all(is_equivalent(actual[k], expected[k], k, tolerance) for k in keys)
        )
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        if name in RANKING_FIELDS:
            return _is_equivalent_ranking(actual, expected, RANKING_FIELDS[name])
        return all(is_equivalent(*pair, None, tolerance) for pair in zip(actual, expected, strict=True))
    if isinstance(expected, float) and isinstance(actual, float):
        return math.isclose(
            actual, expected, rel_tol=1e-9, abs_tol=tolerance * (1 + (name == "effect") * abs(expected))
        )
    return False


def _is_equivalent_ranking(actual, expected, rank_field):
    """Near ties may be reordered, and an unlisted entry may replace one that ties with the last."""
    for actual_entry, expected_entry in zip(actual, expected, strict=True):
        tied_entries = [
            entry
            for entry in expected
            if abs(abs(entry[rank_field]) - abs(expected_entry[rank_field])) <= TIE_TOLERANCE
        ]
        is_tied_with_last = (
            expected[-1] in tied_entries
            and abs(abs(actual_entry[rank_field]) - abs(expected_entry[rank_field])) <= TIE_TOLERANCE
        )
        is_unlisted = all(_get_labels(actual_entry) != _get_labels(entry) for entry in expected)
        if not any(is_equivalent(actual_entry, tied_entry) for tied_entry in tied_entries) and not (
            is_tied_with_last and is_unlisted
        ):
            return False
    return True


def _get_labels(entry):
    return [value for value in entry.values() if isinstance(value, str)]


def _compare_messages(actual, expected, get_identity):
    """Each identity must occur as often in `actual` as in `expected`, with equivalent content."""
    expected_by_identity = {get_identity(message): message for message in expected}
    expected_counts, actual_counts = Counter(map(get_identity, expected)), Counter(map(get_identity, actual))
    wrong_count = sum(
        get_identity(m) not in expected_by_identity
        or not is_equivalent(m, expected_by_identity[get_identity(m)])
        for m in actual
    )
    duplicate_count = sum(
        count for key, count in (actual_counts - expected_counts).items() if key in expected_by_identity
    )
    return Counter(lost=(expected_counts - actual_counts).total(), doubled=duplicate_count, wrong=wrong_count)


def compare_identities(actual, expected, fields):
    """As `compare`, on `fields` alone."""
    actual, expected = ([{name: m[name] for name in fields} for m in side] for side in (actual, expected))
    return _compare_messages(actual, expected, lambda message: tuple(message.values()))


def _sum_scores(scores):
    sums = defaultdict(Counter)
    for score in scores:
        total = sums[score["version"], score.get("channel"), score.get("horizon")]
        total["count"] += score["count"]
        for side in ("model", "baseline"):
            total.update(
                {(side, k): score["count"] * v ** (1 + (k == "rmse")) for k, v in score[side].items()}
            )
    return sums


def _compare_scores(actual, expected):
    counts, actual, expected = Counter(), _sum_scores(actual), _sum_scores(expected)
    for key in actual.keys() | expected.keys():
        surplus = actual[key]["count"] - expected[key]["count"]
        counts.update(lost=max(0, -surplus), doubled=max(0, surplus))
        is_different = any(
            not math.isclose(actual[key][k], v, rel_tol=1e-3) for k, v in expected[key].items()
        )
        counts["wrong"] += is_different and not surplus
    return counts


def compare(kind, actual, expected):
    """Count the `lost`, `doubled` and `wrong` decoded messages in `actual`, for the output `kind`."""
    if kind == "scores":
        return _compare_scores(actual, expected)
    if kind == "dead-letters":
        actual, expected = (
            [{k: v for k, v in m.items() if k != "source"} for m in side] for side in (actual, expected)
        )
        return _compare_messages(
            actual, expected, lambda dead_letter: (dead_letter.get("key"), dead_letter.get("value"))
        )
    return _compare_messages(
        actual, expected, lambda message: message["id" if kind == "predictions" else "prediction"]
    )


def _get_prediction_id(value):
    """The first field of a prediction or an explanation is the prediction's hexadecimal id."""
    return value.split(b'"', 4)[3]


def _drop_identical_messages(actual, expected):
    """Return both sides without the ids that have the same bytes, equally often, on each."""
    actual_counts, expected_counts = Counter(actual), Counter(expected)
    ids = {_get_prediction_id(value) for value, _ in actual_counts.items() ^ expected_counts.items()}
    return [[value for value in side if _get_prediction_id(value) in ids] for side in (actual, expected)]


def compare_encoded(kind, actual, expected):
    """As `compare`, for JSON values. Decodes one shard at a time, so that millions fit in memory."""
    shards = [(actual, expected)]
    if kind in ("predictions", "explanations"):
        by_id_prefix = defaultdict(lambda: ([], []))
        for side, values in enumerate((actual, expected)):
            for value in values:
                by_id_prefix[_get_prediction_id(value)[:2]][side].append(value)
        shards = (_drop_identical_messages(*shard) for shard in by_id_prefix.values())
    counts = Counter(lost=0, doubled=0, wrong=0)
    for shard in shards:
        counts.update(compare(kind, *([msgspec.json.decode(value) for value in side] for side in shard)))
    return counts
