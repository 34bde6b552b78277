"""Plain lines of a CSV read by Arrow, which is faster, where pandas would make the same of them."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from memguard.readers.long_integers import FLOAT64_LIMIT
from memguard.readers.parts import Array, Dtype, frame_of
from memguard.values import pandas_compat
from memguard.words import names

# No other option may be given. These say nothing of how a field becomes a value.
_PLAIN_OPTIONS = names(
    "compression delimiter encoding engine header low_memory names on_bad_lines sep skiprows"
)
_MAYBE_NO_TEXT = re.compile(
    r"\s*[-+]?([\d.]*(e\s*[-+]?\d*)?|inf(inity)?|nan|true|false)\s*", re.IGNORECASE
)
# Below this, a number of 15 digits may need a power of ten that no float holds.
_LEAST_EXACT = 1e-7
_NUMBERS = {np.dtype(np.int64): pa.int64(), np.dtype(np.float64): pa.float64()}


def is_plain(options: Mapping[str, Any]) -> bool:
    """Whether Arrow may stand in for pandas in a read with these options."""
    encoding = codecs.lookup(options.get("encoding") or "utf-8").name
    return options.keys() <= _PLAIN_OPTIONS and encoding == "utf-8"


@cache
def _pandas_rounds_to_nearest() -> bool:
    """Arrow does. Older versions of pandas can miss the last bit of a long or tiny number."""
    numbers = np.pi ** np.arange(-200, 200)
    text = "\n".join(map(repr, numbers.tolist()))
    return bool((pd.read_csv(io.StringIO(text), header=None)[0] == numbers).all())


class ArrowParser:
    """Reads lines whose columns have the types of a frame that pandas made of other lines.

    Integers in a column of floats become floats, as they would when the pieces are joined.
    """

    def __init__(self, model: pd.DataFrame, separator: str) -> None:
        self._labels, self._dtypes = model.columns, list(model.dtypes)
        self._types = {str(k): _arrow_type(dtype) for k, dtype in enumerate(self._dtypes)}
        self._parsing = pyarrow.csv.ParseOptions(delimiter=separator)
        self._has_floats = pa.float64() in self._types.values()
        # Looking for every spelling of a null takes a tenth of the time. Numbers fail without.
        spells_nulls = pa.large_string() in self._types.values() or model.isna().to_numpy().any()
        self._converting = pyarrow.csv.ConvertOptions(
            column_types=self._types,
            null_values=list(pandas_compat.null_texts()) if spells_nulls else [""],
            strings_can_be_null=True,
        )

    @staticmethod
    def suits(model: pd.DataFrame) -> bool:
        """With one column, the two differ on what an empty line is."""
        return model.shape[1] > 1 and None not in set(map(_arrow_type, model.dtypes))

    def parse(self, text: bytes) -> pd.DataFrame | None:
        """The lines as a frame, or None if pandas might make something else of them."""
        # Arrow reads hexadecimal numbers, and pandas ends a text at a NUL.
        if b"\0" in text or any(x in text and b"0" + x in text for x in (b"x", b"X")):
            return None
        if self._has_floats and not _pandas_rounds_to_nearest() and _has_long_numbers(text):
            return None
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, column_names=list(self._types), block_size=len(text) + 1
        )
        options = reading, self._parsing, self._converting
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(text), *options, pa.system_memory_pool())
        except pa.ArrowInvalid:
            return None
        # Arrow lets a quote stay open at the end.
        if not len(table) or str(table[-1][-1].as_py()).endswith(("\n", "\r")) or text[-1] != 10:
            return None
        columns = list(map(_as_pandas_would, table.columns, self._dtypes))
        if any(values is None for values in columns):
            return None
        blocks = [(v[None] if isinstance(v, np.ndarray) else v, [k]) for k, v in enumerate(columns)]
        return frame_of(blocks, pd.RangeIndex(len(table)), self._labels)  # type: ignore[arg-type]


def _arrow_type(dtype: Dtype) -> pa.DataType | None:
    if dtype == np.dtype(object) or (
        isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow"
    ):
        return pa.large_string()
    return _NUMBERS.get(dtype)


def _as_pandas_would(column: pa.ChunkedArray, dtype: Dtype) -> Array:
    nulls = column.null_count
    if dtype not in _NUMBERS:
        if nulls == len(column):
            return np.full(len(column), np.nan)
        # pandas tries each type in turn, from the first value on.
        first = column[0].as_py() or column.drop_null()[0].as_py()
        if _MAYBE_NO_TEXT.fullmatch(first):
            return None
        return _objects(column) if isinstance(dtype, np.dtype) else dtype.__from_arrow__(column)
    values = column.to_numpy()
    if values.dtype.kind == "i":
        return values
    # The two differ in how a NaN and infinity may be spelled, and on integers that floats round.
    known = column.drop_null().to_numpy() if nulls else values
    is_ordinary = -FLOAT64_LIMIT < known.min(initial=0) <= known.max(initial=0) < FLOAT64_LIMIT
    if is_ordinary and not _pandas_rounds_to_nearest():
        is_ordinary = np.count_nonzero(np.abs(known) >= _LEAST_EXACT) == np.count_nonzero(known)
    return values if is_ordinary else None


def _objects(column: pa.ChunkedArray) -> Array:
    """One object for each distinct string, and NaN for a null."""
    coded = pc.dictionary_encode(column.combine_chunks(), memory_pool=pa.system_memory_pool())
    distinct = np.append(coded.dictionary.to_numpy(zero_copy_only=False), np.nan)
    return distinct.take(coded.indices.fill_null(-1).to_numpy())


def _has_long_numbers(text: bytes) -> bool:
    """Whether 16 digits or points follow each other."""
    in_run = np.frombuffer(text, np.uint8) - np.uint8(ord(".")) <= ord("9") - ord(".")
    for length in 1, 2, 4, 8:
        in_run = in_run[:-length] & in_run[length:]
    return bool(in_run.any())
