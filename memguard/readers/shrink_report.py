"""What ``shrink`` prints: what it saved, what each option would save, and what each risks."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.readers.narrow_types import numbers_in
from memguard.readers.parts import Array, Dtype, arrays_of
from memguard.readers.shrink_options import Narrowing, extent_of, is_text
from memguard.readers.slices import Slices
from memguard.readers.text_sharing import likely_distinct, object_bytes, object_columns, sample_of
from memguard.sizes import format_size

_NAMES_WIDTH = 44
_WIDTH = 96
_FLOAT_RISK = (
    "In float32, values and results are rounded to about seven digits, and a running total of "
    "ones stops at 16,777,216."
)
_CATEGORY_RISK = (
    "Categories refuse new values, and counts and groups can list values that no row has any more."
)


def describe(before: pd.DataFrame, after: pd.DataFrame, asked: Narrowing, variable: str) -> str:
    """``variable`` is the caller's name for the frame, for the calls that are suggested."""
    labels, old, new = list(before.columns), arrays_of(before), arrays_of(after)
    lines = _table(labels, old, new, Slices(before).unused_bytes)
    changed = [b.dtype for a, b in zip(old, new, strict=True) if a.dtype != b.dtype]
    same = "Every type is kept, so later arithmetic gives the same results."
    lines += textwrap.wrap(_risks(changed) or same, _WIDTH)
    offers = list(_offers(new, asked))
    lines += ["", "These would save more, but can change later results:"] * bool(offers)
    for options, saving, dtypes in offers:
        call = f"memguard.shrink({', '.join([variable, *options.arguments()])})"
        names = _names([labels[position] for position in dtypes])
        text = f"Saves {saving} more, on {names}. {_risks(list(dtypes.values()))}"
        lines.append(f"  {variable} = {call}")
        lines += textwrap.wrap(text, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _table(labels: list[Hashable], before: list[Array], after: list[Array], cut: int) -> list[str]:
    """``cut`` is the unused part of the buffers that the frame was a slice of."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    sizes = [(_bytes_of(old), _bytes_of(new)) for old, new in zip(before, after, strict=True)]
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        kept = "shared" if sizes[position][1] < sizes[position][0] else "kept"
        kept = kept if object_columns(new) else "kept"
        groups[str(old.dtype), kept if new.dtype == old.dtype else str(new.dtype)].append(position)

    rows = [["Columns", "From", "To", "Before", "After"]]
    for (was, now), positions in sorted(groups.items(), key=lambda item: item[0][1] == "kept"):
        sums = (sum(sizes[position][side] for position in positions) for side in (0, 1))
        rows.append([_names([labels[p] for p in positions]), was, now, *map(format_size, sums)])
    if cut:
        rows.append(["Rest of a sliced buffer", "", "let go", format_size(cut), format_size(0)])
    total = [cut + sum(size for size, _ in sizes), sum(size for _, size in sizes)]
    rows.append([f"All {len(labels):,}", "", "", *map(format_size, total)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)
        )
        for row in rows
    ]
    share = 1 - total[1] / total[0] if total[0] else 0
    lines[-1] += f"  {abs(share):.0%} {'less' if share >= 0 else 'more'}"
    return lines


def _bytes_of(values: Array) -> int:
    """A column's size, with an object that is in many rows counted once."""
    if isinstance(values, pd.Categorical):
        return int(values.codes.nbytes + _bytes_of(values.categories.array))
    try:
        own = values.nbytes
    except pa.ArrowException:  # Not every type can tell the size of a slice.
        own = values.__arrow_array__().get_total_buffer_size()  # type: ignore[union-attr]
    return int(own + sum(map(object_bytes, object_columns(values))))


def _offers(
    columns: list[Array], asked: Narrowing
) -> Iterator[tuple[Narrowing, str, dict[int, Dtype]]]:
    """Further options, each with what it would save and the dtypes that it gives, by position."""
    numbers = {p: v for p, v in enumerate(columns) if numbers_in(v.dtype) is not None}
    extents = {position: extent_of(values) for position, values in numbers.items()}
    further = [replace(asked, min_bits=bits) for bits in (32, 8) if bits < asked.min_bits]
    further += [] if asked.float32 else [replace(asked, float32=True)]
    offered: list[dict[int, Dtype]] = [{}]
    for options in further:
        dtypes = {p: options.dtype_for(v.dtype, extents[p]) for p, v in numbers.items()}
        dtypes = {p: dtype for p, dtype in dtypes.items() if dtype != numbers[p].dtype}
        if dtypes not in offered:
            offered.append(dtypes)
            widths = (_width(numbers[p].dtype) - _width(dtype) for p, dtype in dtypes.items())
            yield options, format_size(sum(widths) * len(columns[0])), dtypes
    savings = {} if asked.categories else dict(enumerate(map(_saved_by_categories, columns)))
    if coded := {position: pd.CategoricalDtype() for position in savings if savings[position]}:
        yield replace(asked, categories=True), f"about {format_size(sum(savings.values()))}", coded


def _width(dtype: Dtype) -> int:
    stored = numbers_in(dtype)
    return 0 if stored is None else stored.itemsize


def _saved_by_categories(values: Array) -> int:
    """Going by a sample, since counting the distinct values takes as long as converting them."""
    if not len(values) or not is_text(values):
        return 0
    sample = sample_of(values)
    distinct = likely_distinct(sample[~pd.isna(sample)], len(values) / len(sample))
    if 2 * distinct > len(values):
        return 0
    codes = np.min_scalar_type(-round(distinct) - 2).itemsize * len(values)
    return max(0, round(values.nbytes * (1 - distinct / len(values))) - codes)


def _risks(dtypes: list[Dtype]) -> str:
    """What can go wrong in later work on columns of these dtypes."""
    numbers = {stored for dtype in dtypes if (stored := numbers_in(dtype)) is not None}
    integers = sorted((dtype for dtype in numbers if dtype.kind == "i"), key=_width)
    limits = " or ".join(f"{np.iinfo(dtype).max:,} in {dtype}" for dtype in integers)
    overflow = f"A sum or product past {limits} overflows to a wrong number, with no error."
    risks = [overflow] * bool(integers) + [_FLOAT_RISK] * (len(integers) < len(numbers))
    risks += [_CATEGORY_RISK] * any(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes)
    return " ".join(risks)


def _names(labels: list[Hashable]) -> str:
    names = [" ".join(str(label).split())[:_NAMES_WIDTH] for label in labels]
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= _NAMES_WIDTH:
        shown += 1
    more = f" and {len(names) - shown:,} more" if shown < len(names) else ""
    return ", ".join(names[:shown]) + more
