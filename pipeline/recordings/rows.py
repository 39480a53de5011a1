"""A batch of a file's rows before parsing, and the reason why each was rejected."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array, normalize_field_name
from cityahead.operators.interfaces import RejectedRecord
from cityahead.operators.messages import Cause
from cityahead.pipeline.recordings.findings import Findings

ROW_NUMBER = "\0row"
"""The extra column of an event table that holds each event's row number."""
UNNAMED_PREFIX = "Unnamed: "
REJECTED_ROWS = pa.schema(
    {"record": pa.int64(), "cause": pa.string(), "detail": pa.string(), "value": pa.binary()}
)
"""The fields of `RejectedRecord`, with the row number as `record`, and the row's content."""


@dataclass
class Rows:
    table: pa.Table
    row_numbers: Array
    """[rows], from 1 at the start of the file. The events of one JSON array share a number."""
    unparsed: list[tuple[RejectedRecord, bytes]] = field(default_factory=list)
    """The lines among these rows that could not be split into cells, each with its bytes."""
    untyped_columns: Collection[str] = ()
    """The columns whose text may represent numbers."""
    separator: str = ""
    """The separator of a CSV file, else empty."""
    get_raw_rows: Callable[[Array], Sequence[bytes]] | None = None
    """Returns the bytes of the rows at the given indices. Without it, their cells are encoded as JSON."""
    member: str = ""
    """The file's name in its zip archive, if it is in one."""
    is_own_recording: bool = False
    """Whether cityahead wrote the file."""
    label_names: Sequence[str] = ()
    """The columns that say which channel a row holds."""
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        self.has_repeated_hour = np.zeros(len(self), bool)
        """[rows], True for those with a local time in an hour that a clock change repeats."""
        self._read_indices: set[int] = set()
        self._reasons: list[tuple[str, str]] = []
        self._reason_codes = np.zeros(len(self), np.int32)  # 0, or 1 + the index in _reasons.
        self._ambiguity_error: str | None = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        names = list(enumerate(self.table.column_names))
        return {normalize_field_name(name): i for i, name in names} | {name: i for i, name in names}

    def has_column(self, name: str) -> bool:
        return normalize_field_name(name) in self._column_indices

    def _find_column(self, name: str) -> int | None:
        return self._column_indices.get(name, self._column_indices.get(normalize_field_name(name)))

    def peek_column(self, name: str, keep_dictionary: bool = False) -> pa.Array:
        """Return the column `name`, or nulls if there is none. A dictionary is decoded by default."""
        if (index := self._find_column(name)) is None:
            return pa.nulls(len(self))
        column = self.table.column(index)
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        should_decode = pa.types.is_dictionary(column.type) and not keep_dictionary
        return column.dictionary_decode() if should_decode else column

    def get_column(self, name: str, keep_dictionary: bool = False) -> pa.Array:
        """As `peek_column`, but the column counts as read, and a name that occurs twice is an error."""
        if (index := self._find_column(name)) is not None:
            schema = self.table.schema
            if len(schema.get_all_field_indices(schema.field(index).name)) > 1:
                raise CityaheadError(
                    f"two columns are named `{name}`: rename one, or set wide.header_rows in a mapping "
                    "if a second header row tells them apart"
                )
            self._read_indices.add(index)
        return self.peek_column(name, keep_dictionary)

    def get_read_names(self) -> set[str]:
        return {self.table.schema.field(index).name for index in self._read_indices}

    def get_unread_names(self) -> list[str]:
        """Return the columns that `get_column` has not returned, without pandas' index."""
        read_names = self.get_read_names() | {f"{UNNAMED_PREFIX}0", "__index_level_0__"}
        return [name for name in self.table.column_names if name not in read_names]

    def get_other_names(self, used_names: Collection[str]) -> list[str]:
        """Return the column names other than `used_names`, without unnamed columns and pandas' index."""
        excluded = {"", "__index_level_0__", *map(normalize_field_name, used_names)}
        names = (name for name in self.table.column_names if not name.startswith(UNNAMED_PREFIX))
        return [name for name in names if normalize_field_name(name) not in excluded]

    @property
    def kept(self) -> Array:
        """[rows], True for those that are not rejected so far."""
        mask: Array = self._reason_codes == 0
        return mask

    def reject(self, mask: Array, detail: str, cause: Cause | Literal["filtered"] = "invalid") -> None:
        """Reject the rows where `mask` is True. A row keeps its first reason. `detail` holds no cell.

        A `filtered` row is one that a mapping excludes. It is counted, and never becomes a dead letter.
        """
        if mask.any():
            self._reasons.append((cause, detail))
            self._reason_codes[mask & self.kept] = len(self._reasons)

    def reject_ambiguous(
        self, mask: Array, detail: str, cells: pa.Array | None = None, candidate_count: int = 0
    ) -> None:
        """Reject rows that only a flag can disambiguate.

        If they are most of `candidate_count` (by default the accepted rows), `require_unambiguous` raises,
        and quotes the first of them from `cells`.
        """
        mask = mask & self.kept
        if not self._ambiguity_error and 2 * mask.sum() > (candidate_count or self.kept.sum()):
            index = int(mask.argmax())
            example = "" if cells is None else f" ({cells[index]})"
            self._ambiguity_error = f"row {self.row_numbers[index]}{example}: {detail}"
        self.reject(mask, detail)

    def require_unambiguous(self) -> None:
        if self._ambiguity_error:
            raise CityaheadError(self._ambiguity_error)

    def get_rejected_rows(self) -> pa.Table:
        """Return the rejected and the unparsed rows as `REJECTED_ROWS`, by row number."""
        columns: list[Any] = [[], [], [], []]
        if self._reasons and len(indices := np.flatnonzero(self._reason_codes)):
            codes = self._reason_codes[indices] - 1
            causes, details = (pa.array(texts).take(codes) for texts in zip(*self._reasons, strict=True))
            values = (
                self.get_raw_rows(indices) if self.get_raw_rows else _encode_rows(self.table.take(indices))
            )
            columns = [self.row_numbers[indices], causes, details, values]
        table = pa.table(columns, schema=REJECTED_ROWS)
        if not self.unparsed:
            return table
        columns = list(zip(*((*rejected, value) for rejected, value in self.unparsed), strict=True))
        return pa.concat_tables([pa.table(columns, schema=REJECTED_ROWS), table]).sort_by("record")


def _encode_rows(table: pa.Table) -> list[bytes]:
    columns = [
        (c.cast(pa.string()) if pa.types.is_timestamp(c.type) or pa.types.is_date(c.type) else c).to_pylist()
        for c in table.columns
    ]
    names, encode = table.column_names, msgspec.json.Encoder(enc_hook=str).encode
    return [encode(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
