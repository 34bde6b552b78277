"""Some columns of a CSV, from a parser that still checks every row, as ``usecols`` doesn't."""

from __future__ import annotations

import io
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from memguard.values import pandas_compat

# The cheapest type that any field converts to.
_FIRST_BYTE = np.dtype("S1")


def check_columns(columns: object) -> None:
    if columns is not None and not pd.api.types.is_list_like(columns):
        raise TypeError(f"columns= takes a list, such as [{columns!r}].")


def present_in(frame: pd.DataFrame, columns: Sequence[Hashable]) -> pd.DataFrame:
    """Those of ``columns`` that the frame has, each once."""
    return frame[[label for label in dict.fromkeys(columns) if label in frame.columns]]


def skim_others(parser: Any, columns: Sequence[Hashable], options: Mapping[str, Any]) -> None:
    """Have the C parser keep one byte a field of the other columns, where that hides no error."""
    engine = pandas_compat.engine_of(parser)
    native = pandas_compat.native_reader(engine)
    # Without a decoder in front of it, the parser finds bad bytes only as it converts them.
    undecoded = isinstance(parser.handles.handle, io.BufferedIOBase | io.RawIOBase)
    if native is None or undecoded or native.leading_cols or options.get("memory_map"):
        return
    if (typed := _typed(options)) is None or "dtype_backend" in options:
        return
    others = [label for label in engine.names if isinstance(label, str)]
    others = [label for label in others if label not in columns and label not in typed]
    native.dtype = {**dict.fromkeys(others, _FIRST_BYTE), **(native.dtype or {})}
    read = engine.read

    def read_skimmed(rows: int | None = None) -> Any:
        index, labels, arrays = read(rows)
        for label in others:  # A frame would make an object of each byte.
            if getattr(arrays.get(label), "dtype", None) == _FIRST_BYTE:
                arrays[label] = arrays[label].view(np.uint8)
        return index, labels, arrays

    engine.read = read_skimmed


def _typed(options: Mapping[str, Any]) -> set[str] | None:
    """The columns that the options say how to convert, or None if not all are given by name."""
    named: list[Any] = []
    for name in ("dtype", "converters", "parse_dates"):
        given = options.get(name)
        if type(given) in (dict, list):
            named += given or ()
        elif given is not None and not isinstance(given, bool):
            return None
    return set(named) if all(isinstance(label, str) for label in named) else None
