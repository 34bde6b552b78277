"""Reads in pieces that end with the dtypes of a whole read.

A piece has the dtypes that its own rows suggest. A stream is read to its end while a survey notes
what each column has been; the stream then settles on the dtypes, or revises its options and is
read again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from memguard.host.native import release_unused
from memguard.readers.concat import convert, same_dtype
from memguard.readers.long_integers import FLOAT64_LIMIT, INTEGER_LIMIT, bounds_of
from memguard.readers.parts import (
    LARGE_PART,
    Array,
    ColumnPieces,
    Dtype,
    NotLean,
    Store,
    array_of,
    arrays_of,
    first_valid,
    index_over,
    is_flat,
    join_pieces,
    series_of,
)
from memguard.readers.progress import LoadProgress

_MAX_PASSES = 6

# A value as its file has it.
Number = int | float | None


@dataclass
class Seen:
    """What one column or index level has been so far: a value for each dtype."""

    label: Hashable
    in_index: bool
    valid: list[Array] = field(default_factory=list)
    # From pieces with nothing but nulls, whose dtype says little.
    blank: list[Array] = field(default_factory=list)
    # Bounds on zero and its finite numbers.
    low: float = 0
    high: float = 0

    def note(self, values: Array, *, valid: bool = False) -> None:
        self.widen(*bounds_of(values))
        if is_flat(values.dtype) and any(values.dtype == known.dtype for known in self.valid):
            return
        row = first_valid(values)
        examples = self.blank if row is None and not valid else self.valid
        if isinstance(values, pd.Categorical) and examples:
            known, new = examples[-1], values.categories
            if isinstance(known, pd.Categorical) and known.categories.dtype == new.dtype:
                examples[-1] = known.add_categories(new[~new.isin(known.categories)])
                return
        example = values.take([row or 0]) if len(values) else values
        if not any(_alike(example, other) for other in examples):
            examples.append(example)

    def widen(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_long_integers(self) -> bool:
        """Whether it may have integers that a float64 rounds."""
        integers = any(example.dtype.kind in "iu" for example in self.valid)
        return self.largest >= FLOAT64_LIMIT and (integers or self.largest <= INTEGER_LIMIT)

    @property
    def only_dtype(self) -> Dtype | None:
        """The dtype, if every piece had the same one."""
        first, *rest = (example.dtype for example in self.valid + self.blank)
        alike = len(self.valid) < 2 and all(same_dtype(first, other) for other in rest)
        return first if alike else None

    @property
    def text(self) -> list[Array]:
        return [example for example in self.valid if isinstance(example[0], str)]

    def whole_dtype(self) -> Dtype:
        """The dtype that pandas infers when it sees all the values at once."""
        if (dtype := self.only_dtype) is not None:
            return dtype
        kinds = {"b" if isinstance(e[0], bool) else e.dtype.kind for e in self.valid}
        dtype = joined_dtype(self.valid or self.blank)
        dates = kinds == {"M"} and dtype.kind == "M"
        if kinds == {"i", "u"} and dtype.kind not in "iu":
            if self.low < 0:
                raise NotLean(f"column {self.label!r} holds numbers below 0 and beyond int64")
            dtype = joined_dtype([example for example in self.valid if example.dtype.kind == "u"])
        numbers = kinds <= {"i", "f"} or kinds == {"i", "u"}
        if not (len(self.valid) < 2 or numbers or kinds == {"b"} or dates):
            raise NotLean(f"column {self.label!r} holds values of several types")
        if self.blank and isinstance(dtype, np.dtype) and dtype.kind in "biu":
            if dtype == np.uint64:
                raise NotLean(f"column {self.label!r} holds nulls and numbers beyond int64")
            return np.dtype(object if dtype.kind == "b" else np.float64)
        return dtype


class Stream(ABC):
    """One call of a pandas reader, made in pieces."""

    # For the progress bar: the file's name, and how far a pass has got.
    name: str
    size: int | None = None
    unit = " rows"
    position = 0
    # Whether the pieces have an index from the data. If not, rows are counted.
    indexed = False
    # Set during a pass once it is known that another will be needed.
    stale = False
    # Whether a file may leave out a column that has only nulls.
    has_optional_columns = False
    # Whether a column of integers may have been through floats on its way.
    parses_integers_as_floats = False
    # Whether its pieces can be trusted only after a survey.
    needs_survey = False
    # Set where every piece is kept, so that a pass can be given up half way.
    is_kept = False
    # Set during a pass that has counted its rows beforehand.
    most_rows: int | None = None

    @abstractmethod
    def frames(self) -> Generator[pd.DataFrame, None, None]:
        """One pass, in at least one piece."""

    @abstractmethod
    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        """The dtypes of the index levels and the columns, or None to be read again."""

    def known_layout(self) -> SettledTypes | None:
        """The layout, if it can be had without a survey."""
        return None

    @abstractmethod
    def is_typed(self, label: Hashable) -> bool:
        """Whether this column's type was chosen, so that no integer in it is rounded unasked."""

    def numbers(self, labels: list[Hashable]) -> Generator[tuple[Number, ...], None, None]:
        """The rows of some numeric columns, with every digit of their integers."""
        raise NotImplementedError

    def unseen(self, frame: pd.DataFrame) -> list[Seen]:
        names = frame.index.names if self.indexed else []
        return [Seen(name, True) for name in names] + [Seen(c, False) for c in frame.columns]

    def rewind(self) -> None:  # noqa: B027
        """Put an open file back where it was."""

    def index_of(self, levels: list[Array], names: list[Hashable]) -> pd.Index:
        pairs = zip(levels, names, strict=True)
        return index_over([pd.Index(v, dtype=v.dtype, name=name, copy=False) for v, name in pairs])

    def arrays(self, frame: pd.DataFrame) -> list[Array]:
        levels = range(frame.index.nlevels if self.indexed else 0)
        return [array_of(frame.index.get_level_values(k)) for k in levels] + arrays_of(frame)


@dataclass
class SettledTypes:
    """What a survey has settled."""

    labels: pd.Index
    index_names: list[Hashable]
    dtypes: list[Dtype]
    # Numbers the rows, where the index doesn't come from the data.
    counted: pd.RangeIndex
    seen: list[Seen]
    attrs: dict[Hashable, Any] = field(default_factory=dict)


def joined_dtype(examples: list[Array]) -> Dtype:
    return pd.concat([series_of(example) for example in examples]).dtype


def survey(
    stream: Stream, store: Store | None = None, kept: list[list[Array]] | None = None
) -> SettledTypes:
    """Read until the dtypes are settled. With a store, the last pass's pieces go in ``kept``."""
    kept = [] if kept is None else kept
    for _ in range(_MAX_PASSES):
        seen: list[Seen] = []
        rows = 0
        stream.stale = False
        with (
            LoadProgress(stream.name, stream.size, stream.unit) as bar,
            closing(stream.frames()) as it,
        ):
            for frame in it:
                bar.reach(stream.position)
                if stream.stale:
                    kept.clear()
                    continue
                if not seen:
                    labels, seen = frame.columns, stream.unseen(frame)
                    kept[:] = [[] for _ in seen]
                    if store is not None:
                        columns = enumerate(arrays_of(frame), len(seen) - len(labels))
                        store.begin(dict(columns), stream.most_rows)
                rows += len(frame)
                if store is not None and stream.size and stream.position:
                    store.to_come = stream.size / stream.position - 1
                _note(stream.arrays(frame), seen, store, kept)
                del frame
        if not stream.stale and (dtypes := stream.settle(seen)) is not None:
            names = [column.label for column in seen if column.in_index]
            return SettledTypes(labels, names, dtypes, pd.RangeIndex(rows), seen)
        kept.clear()
    raise NotLean("the types of its columns don't settle")


def load(stream: Stream, store: Store) -> ColumnPieces:
    """The whole of a stream."""
    kept: list[list[Array]] = []
    stream.is_kept = True
    layout = survey(stream, store, kept)
    store.close()
    if len(layout.counted) * len(kept) > LARGE_PART:
        release_unused()
    depth = len(layout.index_names)
    finished = store.finished_blocks(kept, layout.dtypes)
    blocks = [(values, [k - depth for k in positions]) for values, positions in finished]
    for pieces, dtype in zip(kept, layout.dtypes, strict=True):
        for k in range(len(pieces)):
            if not same_dtype(pieces[k].dtype, dtype):
                pieces[k] = store.keep(None, convert(pieces[k], dtype))
        store.close()
    return replace(_part(stream, layout, kept, layout.counted), blocks=blocks)


def settled_parts(stream: Stream, layout: SettledTypes) -> Iterator[ColumnPieces]:
    """A surveyed stream's pieces, each with the dtypes and the index of the whole."""
    start = 0
    with closing(stream.frames()) as frames:
        for frame in frames:
            pairs = zip(stream.arrays(frame), layout.dtypes, strict=True)
            columns = [[convert(values, dtype)] for values, dtype in pairs]
            counted = layout.counted[start : (start := start + len(frame))]
            del frame, pairs
            yield _part(stream, layout, columns, counted)


def _alike(one: Array, other: Array) -> bool:
    """Whether two examples show the same type. Objects may be text, or booleans with nulls."""
    flags = [len(example) and isinstance(example[0], bool) for example in (one, other)]
    return same_dtype(one.dtype, other.dtype) and flags[0] == flags[1]


def _note(
    arrays: list[Array], seen: list[Seen], store: Store | None, kept: list[list[Array]]
) -> None:
    for position, (values, column) in enumerate(zip(arrays, seen, strict=True)):
        column.note(values)
        if store is not None:
            kept[position].append(store.keep(position, values))


def _part(
    stream: Stream, layout: SettledTypes, columns: list[list[Array]], counted: pd.Index
) -> ColumnPieces:
    depth = len(layout.index_names)
    levels = [join_pieces(pieces) for pieces in columns[:depth]]
    index = stream.index_of(levels, layout.index_names) if depth else counted
    return ColumnPieces(layout.labels, index, columns[depth:])
