"""What a reader noticed about values that it accepted or left out, for the command's summary."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

MAX_LISTED_NAMES, MAX_LISTED_COLUMNS, MAX_COUNTED_TEXTS = 30, 10, 20


def format_names(names: Iterable[str]) -> str:
    """Return `names` as a list for a message."""
    quoted = [f"`{name}`" for name in names]
    rest = f" and {len(quoted) - MAX_LISTED_NAMES:,} more" if len(quoted) > MAX_LISTED_NAMES else ""
    return ", ".join(quoted[:MAX_LISTED_NAMES]) + rest


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    """By a description that follows the count."""
    names: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Columns or files, by a description that precedes them."""
    non_number_counts: Counter[str] = field(default_factory=Counter)
    """By column, the cells that are not numbers."""
    non_number_texts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By column, the commonest texts of those cells."""
    utc_offsets: dict[int, int] = field(default_factory=dict)
    """For each UTC offset that the times are written with, one such time. All in milliseconds."""

    def add_findings(self, other: "Findings") -> None:
        self.counts += other.counts
        self.non_number_counts += other.non_number_counts
        self.utc_offsets |= other.utc_offsets
        for description, names in other.names.items():
            self.names[description] += names
        for name, texts in other.non_number_texts.items():
            commonest = (self.non_number_texts[name] + texts).most_common(MAX_COUNTED_TEXTS)
            self.non_number_texts[name] = Counter(dict(commonest))

    def format_lines(self) -> list[str]:
        lines = [f"{count:,} {description}" for description, count in self.counts.items() if count]
        columns = self.non_number_counts.most_common()
        for name, count in columns[:MAX_LISTED_COLUMNS]:
            [(text, _)] = self.non_number_texts[name].most_common(1)
            lines.append(
                f"{count:,} cells of `{name}` are not numbers, most often {text[:40]!r}, and were read as "
                "missing: declare such a marker with `import --missing`"
            )
        if rest := columns[MAX_LISTED_COLUMNS:]:
            lines.append(f"So were {sum(dict(rest).values()):,} cells of {format_names(dict(rest))}")
        return lines + [f"{text}: {format_names(names)}" for text, names in self.names.items() if names]
