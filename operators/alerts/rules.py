"""The `[[alerts]]` tables of the settings. Durations are text such as `1h` until the step is known."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

import msgspec
from msgspec import Meta

from cityahead.errors import CityaheadError
from cityahead.operators.alerts.messages import Kind
from cityahead.operators.durations import format_duration, parse_duration

Probability = Annotated[float, Meta(ge=0.01, le=1)]
SeriesJob = Literal["flow", "sensor"]


class Rule(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """A subclass raises `ValueError` for invalid settings, which `parse_rule` reports."""

    DURATION_FIELDS: ClassVar[tuple[str, ...]] = ()
    name: str
    job: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w .-]{0,63}", self.name):
            raise ValueError("name takes 1 to 64 letters, digits, spaces, underscores, dots and hyphens")
        for field in self.DURATION_FIELDS:
            if (text := getattr(self, field)) is not None and not parse_duration(text):
                raise ValueError(f"{field} takes a duration such as 30min, 1h or 2d, not {text!r}")

    @property
    def kind(self) -> Kind:
        return cast(Kind, self.__struct_config__.tag)

    def count_steps(self, field: str, step_ms: int, default: int = 1) -> int:
        """Return the duration `field` as a number of steps, or `default` if it is not set."""
        if (text := getattr(self, field)) is None:
            return default
        step_count, remainder = divmod(parse_duration(text) or 0, step_ms)
        if remainder:
            raise self.build_error(
                f"{field}={text} is not a multiple of the step, {format_duration(step_ms)}"
            )
        return step_count

    def check_channel(self, channels: Sequence[str]) -> CityaheadError | None:
        """Return an error if the rule names a channel that is not in `channels`."""
        if (channel := getattr(self, "channel", None)) in (None, *channels):
            return None
        return self.build_error(f"channel must be one of {', '.join(channels)}; got {channel!r}")

    def build_error(self, cause: str) -> CityaheadError:
        return CityaheadError(f"alert rule {self.name!r}: {cause}")


class ThresholdRule(Rule, kw_only=True, tag="threshold"):
    DURATION_FIELDS = ("within", "mean_over")
    job: SeriesJob
    channel: str
    within: str
    above: float | None = None
    below: float | None = None
    limits: str | dict[str, float] | None = None
    """By entity, in place of `above` or `below`. The name of a file is replaced by its content at start."""
    direction: Literal["above", "below"] | None = None
    """Only needed for lower `limits` without `below`."""
    probability: Probability = 0.5
    mean_over: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {name: value for name in ("above", "below") if (value := getattr(self, name)) is not None}
        if not limits and self.limits is None:
            raise ValueError("set above, below or limits")
        if len({*limits, self.direction} - {None}) > 1:
            raise ValueError("a rule is either above or below: write two rules for a range")
        entity_limits = self.limits.values() if isinstance(self.limits, dict) else ()
        if not all(map(math.isfinite, [*limits.values(), *entity_limits])):
            raise ValueError("a limit must be a finite number")
        self.direction = next(iter(limits), self.direction or "above")  # type: ignore[arg-type]

    def get_limit(self, entity: str) -> float:
        """Return NaN if the rule has no limit for `entity`."""
        assert not isinstance(self.limits, str)
        default = self.below if self.above is None else self.above
        return (self.limits or {}).get(entity, math.nan if default is None else default)


class AnomalyRule(Rule, kw_only=True, tag="anomaly"):
    job: SeriesJob
    channel: str
    deviations: Annotated[float, Meta(ge=1, le=1000)] = 3.5


class QualityRule(Rule, kw_only=True, tag="quality"):
    DURATION_FIELDS = ("silent_for", "stuck_for")
    job: SeriesJob
    channel: str | None = None
    """By default, all channels together."""
    silent_for: str | None = None
    stuck_for: str | None = None


class ConflictRule(Rule, kw_only=True, tag="conflict"):
    DURATION_FIELDS = ("within",)
    job: Literal["motion"]
    within: str = "2s"
    probability: Probability = 0.3


RULE_TYPES: dict[str, type[Rule]] = {
    "threshold": ThresholdRule,
    "anomaly": AnomalyRule,
    "quality": QualityRule,
    "conflict": ConflictRule,
}


def parse_rule(table: Mapping[str, Any], number: int) -> Rule:
    """Validate `table`, the `number`th rule of the settings. Raise `CityaheadError` if it is invalid."""
    label = f"alert rule {table.get('name', number)!r}"
    if not (rule_type := RULE_TYPES.get(str(table.get("kind")))):
        raise CityaheadError(
            f"{label}: kind must be one of {', '.join(RULE_TYPES)}; got {table.get('kind')!r}"
        )
    fields = {field.name: field for field in msgspec.structs.fields(rule_type)}
    if unknown := sorted(table.keys() - {"kind", *fields}):
        raise CityaheadError(f"{label}: unknown setting {unknown[0]}; this kind takes {', '.join(fields)}")
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise CityaheadError(f"{label}: set {' and '.join(missing)}")
    if table["job"] not in (jobs := fields["job"].type.__args__):
        raise CityaheadError(
            f"{label}: kind {table['kind']} takes job {' or '.join(jobs)}, not {table['job']!r}"
        )
    try:
        return msgspec.convert(table, rule_type)
    except msgspec.ValidationError as error:
        cause, _, field = str(error).partition(" - at `$.")
        raise CityaheadError(f"{label}: {field and field.rstrip('`') + ': '}{cause}") from None
