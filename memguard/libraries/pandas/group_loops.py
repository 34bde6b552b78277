"""Gives a loop over a groupby its sample's groups, with their real number and sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from memguard.libraries.pandas.groups import count_groups
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values import lazy_pandas as pd
from memguard.values.tables import arrays_in, owner_of, shallow_bytes

# Each row's group number, its place in the order, and its label there.
_ORDER_BYTES = 32
_ORDER_ERROR = 1.5
_ARROW_COPY_ERROR = 1.1


def iterate(iterable: Any, context: RunContext) -> Any:
    """What a loop should go over in place of ``iterable``."""
    if not isinstance(iterable, pd.GroupBy) or not context.scaled_shapes.knows(iterable):
        return PASS
    # A round may keep any amount, so their number is worth counting.
    total, error_factor = count_groups(iterable, context, sets_sizes=True)
    count = max(iterable.ngroups, 1)
    ratio = max(1, context.scaled_shapes.row_ratio(iterable.obj) * count / max(total, 1))
    sizes: list[float] = []
    groups = Rounds(
        _groups(iterable, ratio, error_factor, sizes, context), count, max(total, count)
    )
    groups.rows, groups.sizes = context.scaled_shapes.rows_of(iterable.obj), sizes
    return groups


def _groups(
    grouped: Any, ratio: float, error_factor: float, sizes: list[float], context: RunContext
) -> Iterator[Any]:
    # pandas sorts a copy of the whole frame, and each group is a view of that.
    pairs = iter(grouped)
    first = Call(0, next, "builtins", "next", None, (pairs,), {})
    sorted_copy = context.scaled_shapes.of(grouped.obj)
    for index in range(grouped.ngroups):
        try:
            key, group = (
                context.measure(first, SizeOverride(ratio=1)) if index == 0 else next(pairs)
            )
        except StopIteration:
            return
        if index == 0 and sorted_copy:
            _count_sorted_copy(grouped.obj, group, sorted_copy, context)
        shape = group.shape
        context.scaled_shapes.remember(
            group, ScaledShape(shape, (shape[0] * ratio, *shape[1:]), error_factor)
        )
        context.scaled_shapes.mark(group, context.scaled_shapes.provenance_of(grouped))
        sizes.append(shape[0] * ratio)
        yield key, group


def _count_sorted_copy(
    table: Any, group: Any, scaled_shape: ScaledShape, context: RunContext
) -> None:
    context.ledger.add(group, scaled_shape)
    # The ledger follows NumPy's buffers. Arrow's columns live for as long as those do.
    in_arrow = max(0, shallow_bytes(table) - sum(part.nbytes for part in arrays_in(table)))
    holder = next(map(owner_of, arrays_in(group)), group)
    context.ledger.add_unseen(
        ByteRange.within(in_arrow * (scaled_shape.row_ratio - 1), _ARROW_COPY_ERROR), holder
    )
    order = ByteRange.within(scaled_shape.full[0] * _ORDER_BYTES, _ORDER_ERROR)
    context.add_working_memory(
        order, "the rows are copied in their groups' order", "its number of rows"
    )
