"""Formats output messages as the rows of a streaming table."""

from collections.abc import Callable
from typing import Any

import msgspec
from rich.cells import cell_len, set_cell_size

from cityahead.cli.display import make_printable

Message = dict[str, Any]
Column = tuple[str, int, Callable[[Message], object]]
"""The heading, the minimum width, and the function that returns the cell."""


def _format_time(text: str) -> str:
    return text.replace("T", " ")[:21]


def _format_entity(message: Message) -> str:
    return f"{message['scene']} / {message['entity']}" if "scene" in message else str(message["entity"])


def _format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _format_prediction(message: Message) -> str:
    if "destinations" in message:
        top_destinations = ", ".join(f"{d['station']} {d['p']:.0%}" for d in message["destinations"][:3])
        return f"{message['origin']} to {top_destinations}"
    if "modes" in message:
        mode = message["modes"][0]
        seconds = len(mode["x"]) * message["step"]
        return f"in {seconds:g} s at {mode['x'][-1]:.1f}, {mode['y'][-1]:.1f} ({mode['p']:.0%})"
    return "; ".join(
        "{} {} ({} to {})".format(
            name, *(_format_number(message[part][name][0]) for part in ("forecast", "low", "high"))
        )
        for name in message["forecast"]
    )


def _format_factors(message: Message) -> str:
    return "; ".join(f"{factor['label']} {factor['effect']:+.3g}" for factor in message["factors"][:3])


def _format_metrics(message: Message) -> str:
    baseline = {name: f" ({_format_number(value)})" for name, value in message["baseline"].items()}
    return ", ".join(
        f"{name} {_format_number(v)}{baseline.get(name, '')}" for name, v in message["model"].items()
    )


def _format_score_scope(message: Message) -> str:
    return f"{message['channel']} +{message['horizon']}" if "channel" in message else "all"


_COMMON_COLUMNS: list[Column] = [
    ("time (UTC)", 21, lambda m: _format_time(m["time"])),
    ("entity", 24, _format_entity),
]
COLUMNS: dict[str, list[Column]] = {
    "predictions": [
        *_COMMON_COLUMNS,
        ("v", 2, lambda m: m["version"]),
        ("prediction", 0, _format_prediction),
    ],
    "explanations": [*_COMMON_COLUMNS, ("strongest factors", 0, _format_factors)],
    "scores": [
        ("from (UTC)", 19, lambda m: _format_time(m["start"])[:19]),
        ("v", 2, lambda m: m["version"]),
        ("of", 14, _format_score_scope),
        ("count", 7, lambda m: m["count"]),
        ("model (baseline)", 0, _format_metrics),
    ],
    "alerts": [
        _COMMON_COLUMNS[0],
        ("state", 7, lambda m: m["state"]),
        ("rule", 20, lambda m: m["rule"]),
        ("message", 0, lambda m: m["message"]),
    ],
    "alert-scores": [
        *_COMMON_COLUMNS,
        ("rule", 20, lambda m: m["rule"]),
        ("outcome", 0, lambda m: m["outcome"]),
    ],
    "arrivals": [*_COMMON_COLUMNS, ("exits by step", 0, lambda m: " ".join(map(_format_number, m["exits"])))],
    "dead-letters": [
        ("cause", 14, lambda m: m["cause"]),
        ("source", 30, lambda m: ":".join(map(str, m["source"].values()))),
        ("detail", 0, lambda m: m["detail"]),
    ],
}


def _format_line(cells: list[object], columns: list[Column]) -> str:
    """Cells are never truncated, because a truncated id could be mistaken for another."""
    texts = list(map(make_printable, cells))
    padded = [
        set_cell_size(text, max(width, cell_len(text)))
        for text, (_, width, _) in zip(texts, columns, strict=True)
    ]
    return "  ".join(padded).rstrip()


def format_header(output: str) -> str:
    """Return the header line of the table for `output`."""
    return _format_line([title for title, _, _ in COLUMNS[output]], COLUMNS[output])


def format_row(output: str, value: bytes) -> str:
    """Return the line for the JSON message `value` of `output`, or its raw text if it is invalid."""
    try:
        message = msgspec.json.decode(value)
        return _format_line([get_cell(message) for _, _, get_cell in COLUMNS[output]], COLUMNS[output])
    except (ValueError, LookupError, TypeError, AttributeError):  # Another producer wrote this record.
        return make_printable(value.decode(errors="replace"))
