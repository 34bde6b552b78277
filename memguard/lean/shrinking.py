"""``shrink``: a frame in narrower types, with every value as it was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import pandas as pd

from memguard.lean.narrow_types import Extent, check_bits, numbers_in
from memguard.lean.parts import (
    Array,
    Block,
    Dtype,
    array_of,
    arrays_of,
    frame_of,
    series_of,
)
from memguard.sizes import format_size

_NAMES_WIDTH = 44


def shrink(
    frame: pd.DataFrame,
    *,
    min_bits: int = 32,
    float32: bool = False,
    categories: bool = False,
    report: bool = True,
) -> pd.DataFrame:
    """A new frame with the same values in narrower types. Prints a before-and-after table.

    Every choice is proved on the whole column. Integers become int32 if 100 times their values
    would still fit; ``min_bits=16`` or ``8`` goes narrower and leaves no such room. Floats become
    float32 if that changes no value; ``float32=True`` also rounds fractions to seven digits.
    ``categories=True`` turns repetitive text into categories. No column becomes unsigned, float16
    or nullable, and text never becomes a number.
    """
    if not isinstance(frame, pd.DataFrame):
        hint = " Use series.to_frame()." if isinstance(frame, pd.Series) else ""
        raise TypeError(f"shrink takes a pandas DataFrame, not {type(frame).__name__}.{hint}")
    check_bits(min_bits)
    before = arrays_of(frame)
    blocks: list[Block] = []
    plain: dict[Dtype, list[int]] = defaultdict(list)
    for position, values in enumerate(before):
        dtype = values.dtype
        if numbers_in(dtype) is not None:
            extent = Extent()
            extent.cover(values)
            dtype = extent.narrowest(dtype, min_bits=min_bits, float32=float32)
        if categories and (coded := _as_categories(values)) is not None:
            blocks.append((coded, [position]))
        elif isinstance(dtype, np.dtype):
            plain[dtype].append(position)
        else:
            blocks.append((values.astype(dtype, copy=True), [position]))
    for dtype, positions in plain.items():
        block = np.empty((len(positions), len(frame)), dtype)
        for row, position in zip(block, positions, strict=True):
            row[:] = before[position]
        blocks.append((block, positions))
    result = frame_of(blocks, frame.index.copy(), frame.columns.copy())
    if type(frame) is not pd.DataFrame:
        result = frame._constructor(result)
    result = result.__finalize__(frame)
    if report:
        print(_table(list(frame.columns), before, arrays_of(result)))
    return result


def _as_categories(values: Array) -> Array | None:
    """Text as categories, if each one appears twice or more on average."""
    if isinstance(values, pd.Categorical) or pd.api.types.infer_dtype(values) != "string":
        return None
    coded = series_of(values).astype("category")
    return array_of(coded) if 2 * len(coded.cat.categories) <= len(values) else None


def _table(labels: list[Hashable], before: list[Array], after: list[Array]) -> str:
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        groups[str(old.dtype), str(new.dtype)].append(position)

    def sizes(positions: list[int]) -> list[int]:
        return [sum(side[position].nbytes for position in positions) for side in (before, after)]

    rows = [["Columns", "From", "To", "Before", "After"]]
    for (old, new), positions in sorted(groups.items(), key=lambda item: item[0][0] == item[0][1]):
        names = _names([labels[position] for position in positions])
        rows.append(
            [names, old, "kept" if new == old else new, *map(format_size, sizes(positions))]
        )
    total = sizes(list(range(len(labels))))
    rows.append([f"All {len(labels):,}", "", "", *map(format_size, total)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)
        )
        for row in rows
    ]
    lines[-1] += f"  {1 - total[1] / total[0] if total[0] else 0:.0%} less"
    if any(old == "object" for old, _ in groups):
        lines.append("Object columns count 8 bytes a row, without the objects themselves.")
    if any(old != new and "32" in new and "float" in new.lower() for old, new in groups):
        lines.append("Arithmetic on float32 columns keeps about seven digits.")
    if any(old != new and new.lower().startswith(("int8", "int16")) for old, new in groups):
        lines.append("Arithmetic on int8 and int16 columns overflows past 127 and 32,767.")
    return "\n".join(lines)


def _names(labels: list[Hashable]) -> str:
    names = [" ".join(str(label).split())[:_NAMES_WIDTH] for label in labels]
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= _NAMES_WIDTH:
        shown += 1
    more = f" and {len(names) - shown:,} more" if shown < len(names) else ""
    return ", ".join(names[:shown]) + more
