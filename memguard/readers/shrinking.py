"""``shrink``: the same frame in less memory, and in narrower types for a caller who asks."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers import shrink_report
from memguard.readers.narrow_types import check_bits
from memguard.readers.parts import Array, Block, Dtype, array_of, arrays_of, frame_of, series_of
from memguard.readers.shrink_options import Narrowing, extent_of, is_text
from memguard.readers.slices import Slices, copied_out
from memguard.readers.text_sharing import likely_saving, object_columns, share_strings
from memguard.values import pandas_compat

_MOST_COLUMNS_SAMPLED = 50
# Bytes a row of one text column, to share its strings, to size them and to make categories.
_TO_SHARE, _TO_SIZE, _TO_CODE = 8, 28, 40


def shrink(
    frame: pd.DataFrame,
    *,
    min_bits: int = 64,
    float32: bool = False,
    categories: bool = False,
    report: bool = True,
) -> pd.DataFrame:
    """An equal frame that takes less memory. Prints what it saved, and what each option would.

    With no options every dtype is kept, so later arithmetic gives the same results: equal strings
    become one object, and a slice is copied out of the larger buffer that it kept alive.

    The options can change later results. ``min_bits=32``, ``16`` or ``8`` narrows integers, whose
    arithmetic can then overflow. ``float32=True`` rounds floats to about seven digits.
    ``categories=True`` turns repeated text into categories.
    """
    if not isinstance(frame, pd.DataFrame):
        hint = " Use series.to_frame()." if isinstance(frame, pd.Series) else ""
        raise TypeError(f"shrink takes a pandas DataFrame, not {type(frame).__name__}.{hint}")
    check_bits(min_bits)
    for name, given in {"float32": float32, "categories": categories}.items():
        if not isinstance(given, bool | np.bool_):
            raise TypeError(f"{name}= takes True or False, not {given!r}.")
    asked = Narrowing(min_bits, bool(float32), bool(categories))
    result = _rebuilt(frame, asked)
    if type(frame) is not pd.DataFrame:
        result = frame._constructor(result)
    result = result.__finalize__(frame)
    if report:
        variable = _name_of(frame, sys._getframe(1).f_globals)
        print(shrink_report.describe(frame, result, asked, variable))
    return result


def shrink_in_place(frame: pd.DataFrame, *, copy_slices: bool) -> None:
    """Do to the frame itself what ``shrink`` does with no options.

    Leave ``copy_slices`` off if something else uses the frame's buffers: a copy would free nothing,
    and a write to one would no longer show in the other.
    """
    slices = Slices(frame)
    if copy_slices and slices.unused_bytes:
        for block in pandas_compat.blocks_of(frame):
            if block.own and slices.includes(block.values):
                pandas_compat.replace_block(frame, block, copied_out(block.values))
        frame.index = slices.own_index(frame.index)
    for column in _text_columns(frame):
        share_strings(column)


def saving_in_place(frame: pd.DataFrame, *, copy_slices: bool) -> int:
    """The bytes that ``shrink_in_place`` would free, going by a sample of the rows."""
    columns = list(_text_columns(frame))
    some = columns[:: -(-len(columns) // _MOST_COLUMNS_SAMPLED) or 1]
    in_text = sum(map(likely_saving, some)) * len(columns) // max(len(some), 1)
    return in_text + (Slices(frame).unused_bytes if copy_slices else 0)


def working_bytes(frame: pd.DataFrame, rows: int, *, report: bool, categories: bool) -> int:
    """The memory that ``shrink`` needs beside its result, were the frame ``rows`` long."""
    in_objects = any(object_columns(block.values) for block in pandas_compat.blocks_of(frame))
    coded = categories and any(map(is_text, arrays_of(frame)))
    return rows * max(in_objects * (_TO_SIZE if report else _TO_SHARE), coded * _TO_CODE)


def _text_columns(frame: pd.DataFrame) -> Iterator[Array]:
    for block in pandas_compat.blocks_of(frame):
        yield from (column for column in object_columns(block.values) if column.flags.writeable)


def _rebuilt(frame: pd.DataFrame, asked: Narrowing) -> pd.DataFrame:
    slices, columns = Slices(frame), arrays_of(frame)
    lazily = pandas_compat.copies_on_write()
    blocks: list[Block] = []
    borrowed: dict[int, pandas_compat.FrameBlock] = {}
    plain: dict[Dtype, list[int]] = defaultdict(list)
    for block in pandas_compat.blocks_of(frame):
        positions = block.positions
        dtypes = [_dtype_for(columns[position], asked) for position in positions]
        if all(dtype == block.values.dtype for dtype in dtypes):
            values = block.values
            if slices.includes(values):
                values = copied_out(values)
            elif lazily and pandas_compat.can_share(block) and not object_columns(values):
                borrowed[len(blocks)] = block
            else:
                values = values.copy(order="K") if isinstance(values, np.ndarray) else values.copy()
            blocks.append((values, positions))
            continue
        for position, dtype in zip(positions, dtypes, strict=True):
            if isinstance(dtype, np.dtype):
                plain[dtype].append(position)
            else:
                blocks.append((array_of(series_of(columns[position]).astype(dtype)), [position]))
    for dtype, positions in plain.items():
        joined = np.empty((len(positions), len(frame)), dtype)
        for row, position in zip(joined, positions, strict=True):
            row[:] = columns[position]
        blocks.append((joined, positions))
    result = frame_of(blocks, slices.own_index(frame.index), frame.columns.copy())
    made = pandas_compat.blocks_of(result)
    for number, block in borrowed.items():
        pandas_compat.note_shared(block, made[number])
    for column in _text_columns(result):
        share_strings(column)
    return result


def _dtype_for(values: Array, asked: Narrowing) -> Dtype:
    if asked.categories and is_text(values) and 2 * series_of(values).nunique() <= len(values):
        return pd.CategoricalDtype()
    if asked.may_narrow(values.dtype):
        return asked.dtype_for(values.dtype, extent_of(values))
    return values.dtype


def _name_of(frame: pd.DataFrame, variables: dict[str, Any]) -> str:
    names = (name for name, value in list(variables.items()) if value is frame)
    return next((n for n in names if str(n).isidentifier() and not n.startswith("_")), "frame")
