"""For ``chunks`` without a reader: integers that pandas would round are taken from the file."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd

from memguard.readers.long_integers import FLOAT64_LIMIT
from memguard.readers.parts import Array, ColumnPieces, Dtype
from memguard.readers.streams import Number, SettledTypes, Stream


def integer_dtypes(
    streams: list[Stream], layouts: list[SettledTypes], dtypes: Mapping[Hashable, Dtype]
) -> dict[Hashable, Dtype]:
    """An integer dtype for each column in which these dtypes could round an integer."""
    found: dict[Hashable, _Numbers] = {}
    for stream, layout in zip(streams, layouts, strict=True):
        for seen, dtype in zip(layout.seen, layout.dtypes, strict=True):
            if seen.largest < FLOAT64_LIMIT or stream.is_typed(seen.label):
                continue
            if seen.in_index and dtype.kind == "f" and seen.has_long_integers:
                raise ValueError(
                    f"{stream.name}: the index {seen.label!r} has numbers beyond 2**53, which"
                    " floats round. Read it as a column, or pass dtype=."
                )
            kind = dtypes[seen.label].kind if seen.label in dtypes else "O"
            if kind == "f" or (kind in "iu" and stream.parses_integers_as_floats):
                found[seen.label] = _Numbers()
    for stream, layout in zip(streams, layouts, strict=True):
        labels = _numeric(found, layout)
        for label in found.keys() - set(labels):
            found[label].has_nulls |= bool(len(layout.counted))
        for row in stream.numbers(labels) if labels else ():
            for label, number in zip(labels, row, strict=True):
                found[label].note(number, stream.name)
    return {label: numbers.dtype(label) for label, numbers in found.items() if numbers.rounded}


def with_exact_integers(
    parts: Iterable[ColumnPieces],
    stream: Stream,
    layout: SettledTypes,
    dtypes: Mapping[Hashable, Dtype],
) -> Iterator[ColumnPieces]:
    """A stream's parts, with these columns as the file has them."""
    if not (labels := _numeric(dtypes, layout)):
        yield from parts
        return
    with closing(stream.numbers(labels)) as rows:
        for part in parts:
            columns = zip(*islice(rows, len(part.index)), strict=True)
            for label, numbers in zip(labels, columns, strict=False):
                part.columns[part.labels.get_loc(label)] = [_array(numbers, dtypes[label])]
            yield part


def _numeric(labels: Iterable[Hashable], layout: SettledTypes) -> list[Hashable]:
    """Those of the columns that this file has as numbers. In any other it has only nulls."""
    dtypes = dict(zip(layout.labels, layout.dtypes[len(layout.index_names) :], strict=True))
    return [label for label in labels if label in dtypes and dtypes[label].kind in "iuf"]


@dataclass
class _Numbers:
    """What a column holds, as it is written."""

    low: int = 0
    high: int = 0
    has_nulls: bool = False
    decimal: float | None = None
    # The first integer that a float can't hold, and its file.
    rounded: tuple[int, str] | None = None

    def note(self, number: Number, file: str) -> None:
        if number is None:
            self.has_nulls = True
        elif isinstance(number, int) or (number.is_integer() and abs(number) < FLOAT64_LIMIT):
            whole = int(number)
            self.low, self.high = min(self.low, whole), max(self.high, whole)
            if not self.rounded and (whole.bit_length() > 1000 or float(whole) != whole):
                self.rounded = whole, file
        elif self.decimal is None:
            self.decimal = number

    def dtype(self, label: Hashable) -> Dtype:
        assert self.rounded is not None
        for name in ("Int64", "UInt64") if self.decimal is None else ():
            limits = np.iinfo(name.lower())
            if limits.min <= self.low and self.high <= limits.max:
                return pd.api.types.pandas_dtype(name if self.has_nulls else name.lower())
        number, file = self.rounded
        others = f"both {self.low} and {self.high}" if self.decimal is None else self.decimal
        raise ValueError(
            f"{file}: column {label!r} has {number}, which a float would round, and no integer"
            f" type holds {others}. Pass dtype={{{label!r}: 'float64'}} to allow the rounding,"
            " or for a CSV, str to keep the text."
        )


def _array(numbers: tuple[Number, ...], dtype: Dtype) -> Array:
    values = np.array([int(number or 0) for number in numbers], str(dtype).lower())
    if isinstance(dtype, np.dtype):
        return values
    return pd.arrays.IntegerArray(values, np.array([number is None for number in numbers]))
