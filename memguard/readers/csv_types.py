"""The dtypes that ``pd.read_csv`` gives a whole file, from those of its pieces."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.calls import warn_caller
from memguard.readers.long_integers import is_typed
from memguard.readers.parts import Array, Dtype, NotLean, first_valid, is_flat, series_of
from memguard.readers.streams import Seen, joined_dtype
from memguard.values import pandas_compat

NEVER_A_DATE = "%Y not a date"
_NUMBER = re.compile(r"\s*[-+]?([\d.,]+([eE][-+]?\d+)?|inf(inity)?)\s*", re.IGNORECASE)
_MANY_DIGITS = re.compile(r"\s*[-+]?\d{19,}\s*")
# How far a parser may have read beyond the piece that it gives.
_READ_AHEAD = 512 * 1024


@dataclass
class CsvSeen(Seen):
    """What a CSV column has held so far, and whether pandas' result depends on its cuts."""

    # Where the last piece ends in the file.
    position: Callable[[], int] = int
    # The texts that mean a null; None for a column whose type pandas doesn't infer.
    null_texts: frozenset[str] | None = None
    beyond_int64: bool = False
    # Beside an integer beyond int64, pandas may leave a piece's nulls as text.
    nulls_as_text: bool = False
    # The most bytes of the file over which the column was numbers, or was booleans.
    longest_run: int = 0
    # The rows in each of pandas' own pieces, if none of these spans two of those.
    piece_rows: int | None = None
    _rows: int = 0
    _pieces_with_text: set[int] = field(default_factory=set)
    _run: tuple[str, int] = ("", 0)
    _end: int = 0

    def note(self, values: Array, *, valid: bool = False) -> None:
        super().note(values, valid=valid)
        if self.piece_rows and not is_flat(values.dtype) and first_valid(values) is not None:
            self._pieces_with_text.add(self._rows // self.piece_rows)
        self._rows += len(values)
        kind = values.dtype.kind.replace("i", "f")
        if kind != self._run[0]:
            self._run = kind, self._end
        self._end = self.position()
        if kind in "fb":
            self.longest_run = max(self.longest_run, self._end - self._run[1])
        elif self.null_texts is not None:
            self.beyond_int64 |= kind == "u"
            self._note_text(values, self.null_texts)

    @property
    def has_piece_without_text(self) -> bool:
        """Whether one of pandas' own pieces is known to have no text or objects."""
        rows = self.piece_rows
        return rows is not None and len(self._pieces_with_text) * rows < self._rows

    def _note_text(self, values: Array, nulls: frozenset[str]) -> None:
        if values.dtype.kind not in "OU" or (row := first_valid(values)) is None:
            return
        first = values[row]
        self.beyond_int64 |= type(first) is int
        if isinstance(first, str) and (first in nulls or _NUMBER.fullmatch(first)):
            texts = series_of(values).dropna().tolist()
            if any(len(text) > 18 and _MANY_DIGITS.fullmatch(text) for text in map(str, texts)):
                self.nulls_as_text |= not nulls.isdisjoint(texts)
                self.beyond_int64 |= all(t in nulls or _NUMBER.fullmatch(str(t)) for t in texts)


@dataclass
class CsvTypes:
    """Settles the dtypes after a pass, or revises ``options`` or the cuts for another."""

    options: dict[str, Any]
    # Whether a column's text has a number that isn't written as an integer.
    has_decimals: Callable[[Hashable], bool]
    # The most bytes that one of pandas' threads would take at a time; 0 if it uses none.
    parallel_range: Callable[[], int]
    dates: set[Hashable] = field(default_factory=set)
    # Set for each pass.
    names: list[Hashable] = field(default_factory=list)
    pieces: int = 0
    c_parser: bool = True
    infers_by_piece: bool = False
    cut_as_pandas: bool = False
    # Set once only pandas' own cuts can give its result.
    needs_pandas_cuts: bool = False
    # The columns that were numbers in some pieces, and are read again as text.
    made_text: list[Hashable] = field(default_factory=list)
    # False where long integers are taken from the text later, so pandas' rounding doesn't matter.
    rounds_as_pandas: bool = True
    # False where the caller can't start again with a whole read.
    can_leave_to_pandas: bool = True

    def is_typed(self, label: Hashable) -> bool:
        """Whether the options choose this column's type, by its name or its position."""
        given = self.options.get("dtype")
        by_position = isinstance(given, Mapping) and self._is_in(label, given)
        return is_typed(label, self.options) or by_position or self._is_converted(label)

    def null_texts(self) -> frozenset[str]:
        if not self.options.get("na_filter", True):
            return frozenset()
        given = self.options.get("na_values")
        own: list[Any] = []
        for some in (
            given.values() if isinstance(given, Mapping) else [() if given is None else given]
        ):
            own += some if pd.api.types.is_list_like(some) else [some]
        usual = pandas_compat.null_texts() if self.options.get("keep_default_na", True) else ()
        return frozenset({*usual, *map(str, own)})

    def settle(self, survey: list[CsvSeen]) -> list[Dtype] | None:
        mixed: list[Hashable] = []
        dtypes = [self._dtype(column, mixed) for column in survey]
        if any(dtype is None for dtype in dtypes):
            return None
        if mixed:
            warn_caller(
                f"Columns ({', '.join(map(str, mixed))}) have mixed types. "
                "Specify dtype option on import or set low_memory=False.",
                pd.errors.DtypeWarning,
            )
        return dtypes

    def read_as(self, label: Hashable, dtype: Any) -> None:
        """Give a column this dtype from the next pass on."""
        # A dtype for "a" would also go to a repeated "a", which pandas calls "a.1".
        if f"{label}.1" in self.names or label is None:
            raise NotLean(f"column {label!r} holds values of several types")
        self.options["dtype"] = {**(self.options.get("dtype") or {}), label: dtype}

    def _is_converted(self, label: Hashable) -> bool:
        return self._is_in(label, self.options.get("converters") or {})

    def _is_in(self, label: Hashable, given: Mapping[Any, Any]) -> bool:
        places = (key for key in given if isinstance(key, int) and 0 <= key < len(self.names))
        return label in given or any(self.names[place] == label for place in places)

    def _dtype(self, column: CsvSeen, mixed: list[Hashable]) -> Dtype | None:
        """A column's dtype; or None, once things are revised to read it again."""
        examples = column.valid + column.blank
        if isinstance(examples[0], pd.Categorical):
            return self._category_dtype(column)
        part_text = 0 < len(column.text) < len(column.valid)
        if column.label in self.dates and column.only_dtype is None:
            if not part_text:
                return column.whole_dtype()
            self.options["date_format"][column.label] = NEVER_A_DATE
            return None
        if self.pieces > 1 and self._depends_on_cuts(column):
            if not self.infers_by_piece:
                return self._whole_numbers_dtype(column)
            if not self.cut_as_pandas:
                self.needs_pandas_cuts = True
                return None
            if _overflows(column) and (column.in_index or self.parallel_range()):
                return self._unsigned_dtype(column)
        if column.only_dtype is not None:
            return column.only_dtype
        if self.infers_by_piece and not column.in_index:
            return self._piecewise_dtype(column, mixed)
        if not part_text or self.infers_by_piece:
            return column.whole_dtype()
        text = column.text[0].dtype
        self.read_as(column.label, str if isinstance(text, np.dtype) else text)
        self.made_text.append(column.label)
        return None

    def _depends_on_cuts(self, column: CsvSeen) -> bool:
        """Whether pieces cut elsewhere might have other values, or join to another dtype."""
        if _overflows(column):
            return True
        if self.is_typed(column.label) and not self._is_converted(column.label):
            return False
        floats = any(example.dtype.kind == "f" for example in column.valid + column.blank)
        if floats and column.has_long_integers and not column.text and self.rounds_as_pandas:
            return True
        if not self.infers_by_piece or not (column.in_index or self._is_converted(column.label)):
            return False
        kinds = {example.dtype.kind for example in column.valid + column.blank}
        all_text = column.only_dtype is not None and len(column.text) == len(column.valid)
        return not (kinds <= {"i", "f"} or all_text or (len(kinds) == 1 and "O" not in kinds))

    def _unsigned_dtype(self, column: CsvSeen) -> Dtype | None:
        """For integers beyond int64, which pandas keeps or rounds by where its threads cut."""
        if column.in_index or self.can_leave_to_pandas:
            raise _beyond_int64(column)
        dtype = self._whole_numbers_dtype(column)
        warn_caller(
            f"Column {column.label!r} is read as uint64, with every digit. pandas may round it to"
            " float64, as only part of it fits int64: pass dtype= to choose.",
            pd.errors.DtypeWarning,
        )
        return dtype

    def _whole_numbers_dtype(self, column: CsvSeen) -> Dtype | None:
        """For long integers, where pandas infers a type from the whole column at once."""
        plain = all(isinstance(example, np.ndarray) for example in column.valid + column.blank)
        if _overflows(column):
            kinds = {example.dtype.kind for example in column.valid + column.blank}
            if not plain or kinds != {"i", "u"} or column.low < 0:
                raise _beyond_int64(column)
        elif not (plain and self.c_parser):
            if column.only_dtype is None:
                raise NotLean(
                    f"column {column.label!r} has integers that floats round; pass dtype="
                )
        elif not self._is_converted(column.label):
            dtype = column.whole_dtype()
            # Parsing an integer as a float may round it another way than converting it does.
            if not self.has_decimals(column.label):
                return dtype
            self.read_as(column.label, dtype)
            return None
        return column.whole_dtype()

    def _piecewise_dtype(self, column: CsvSeen, mixed: list[Hashable]) -> Dtype | None:
        examples = column.valid + column.blank
        dtype = joined_dtype(examples)
        if dtype != np.dtype(object):
            return dtype
        if len(column.valid) > 1 or "dtype_backend" in self.options:
            if not self.cut_as_pandas:
                self.needs_pandas_cuts = True
                return None
            # pandas gives up on its threads, for the cuts made here, once their types disagree.
            longest = self.parallel_range()
            if longest and column.longest_run < 2 * longest + _READ_AHEAD:
                raise NotLean(
                    f"column {column.label!r} mixes types, and pandas' result depends on where its"
                    " threads cut the file; pass dtype= or low_memory=False"
                )
        if self.cut_as_pandas or column.has_piece_without_text:
            mixed.append(column.label)
        values = np.concatenate([series_of(e).to_numpy(dtype=object) for e in examples])
        return pd.Series(values).dtype  # pandas 3 infers strings here

    def _category_dtype(self, column: Seen) -> Dtype | None:
        if len(column.valid) > 1:
            raise NotLean(f"the categories of column {column.label!r} are of several types")
        dtype = (column.valid or column.blank)[0].dtype
        given = self.options.get("dtype")
        if isinstance(given, Mapping):
            asked = [given[column.label]] if column.label in given else given.values()
        else:
            asked = [given]
        fixed = (getattr(other, "categories", None) for other in asked)
        if any(known is not None and known.equals(dtype.categories) for known in fixed):
            return dtype
        if pandas_compat.sorts_csv_categories() or not self.infers_by_piece or column.in_index:
            return pd.CategoricalDtype(dtype.categories.sort_values(), dtype.ordered)
        if self.cut_as_pandas:
            return dtype
        self.needs_pandas_cuts = True
        return None


def _overflows(column: CsvSeen) -> bool:
    return column.nulls_as_text or (column.beyond_int64 and column.only_dtype is None)


def _beyond_int64(column: Seen) -> NotLean:
    return NotLean(
        f"only part of column {column.label!r} fits int64, and pandas' result depends on how much"
        " of it is read at once; pass a dtype= for it, such as 'UInt64' or str"
    )
