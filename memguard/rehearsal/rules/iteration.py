"""Rules for iterators over samples, which must still know how long the real loop is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds, lengths_of, limit_of
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.placeholders import DisplayPlaceholder
from memguard.rehearsal.model.rule_sets import rule_sets
from memguard.rehearsal.model.scaled_numbers import FEW_ROWS, SCALED, at_full_size, plain, scaled
from memguard.rehearsal.sampling.provenance import Provenance
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values import lazy_pandas as pd
from memguard.values.tables import (
    CONTAINERS,
    is_table,
    shape_of,
)


def iterate(iterable: Any, context: RunContext) -> Any:
    """What a loop should go over in place of ``iterable``."""
    for rules in rule_sets():
        if rules.iterate and (items := rules.iterate(iterable, context)) is not PASS:
            return items
    return iterable


def _range(call: Call, context: RunContext) -> Any:
    if not any(type(bound) in SCALED for bound in call.args):
        return call.run()
    full = range(*(round(at_full_size(bound)) for bound in call.args))
    guide = next(bound for bound in call.args if type(bound) in SCALED)
    share = guide / max(guide.full, 1)
    if abs(full.step) > 1:
        # Batches: as many as at full size, each starting at its share of the sample.
        starts = (scaled(round(start * share), start) for start in full)
        return Rounds(starts, len(full), len(full))
    # The first of the real positions, as many as the sample has rows.
    few = all(type(bound) in SCALED or abs(bound) <= FEW_ROWS for bound in call.args)
    sample = range(*map(plain, call.args)) if few else full[: max(2, round(len(full) * share))]
    context.scaled_shapes.remember(sample, ScaledShape((len(sample),), (len(full),)))
    context.scaled_shapes.mark(sample, Provenance.ROW_NUMBERS)
    return sample


def _same_length(call: Call, context: RunContext) -> Any:
    """Give `enumerate`, `zip` and the like the real length of what they go over."""
    iterables = (
        call.args if call.name in ("zip", "zip_longest", "product", "chain") else call.args[:1]
    )
    if not iterables or (call.name == "iter" and len(call.args) > 1):
        return PASS
    iterables = tuple(iterate(iterable, context) for iterable in iterables)
    lengths = [
        lengths_of(item, context.scaled_shapes)
        for item in iterables
        if not isinstance(item, DisplayPlaceholder)
    ]
    known = [(count, total) for count, total in lengths if count is not None and total is not None]
    endless = [item for item in iterables if type(item).__name__ in ("count", "cycle", "repeat")]
    items = call.function(*iterables, *map(plain, call.args[len(iterables) :]), **call.kwargs)
    if not known or len(known) + len(endless) < len(lengths):
        # A generator of the cell's own, so that one that it draws from can say how long it is.
        return Rounds(items, None, None)
    combine: Any = {"product": math.prod, "chain": sum, "zip_longest": max}.get(call.name, min)
    power = call.kwargs.get("repeat", 1)
    limits = [item.limit for item in iterables if isinstance(item, Rounds) and item.limit]
    count, total = (combine(side) ** power for side in zip(*known, strict=True))
    return Rounds(items, count, total, min(limits, default=None), iterables[0])


def _flattened(call: Call, context: RunContext) -> Any:
    """Give `chain.from_iterable` over a sample of lists its real length."""
    (parts,) = call.args
    ratio = context.scaled_shapes.row_ratio(parts)
    if ratio == 1 or not all(isinstance(part, CONTAINERS) for part in parts):
        return PASS
    return Rounds(
        call.run(), sum(map(len, parts)), sum(map(context.scaled_shapes.rows_of, parts)) * ratio
    )


def _combinations(call: Call, context: RunContext) -> Any:
    count, total = lengths_of(call.argument("iterable"), context.scaled_shapes)
    if count is None or total is None:
        return PASS
    choose = math.comb if call.name == "combinations" else math.perm
    size = call.argument("r")
    return Rounds(call.run(), choose(count, size), choose(round(total), size))


def _slice_of(call: Call, context: RunContext) -> Any:
    _, total = lengths_of(call.args[0], context.scaled_shapes)
    wanted = slice(*map(at_full_size, call.args[1:]))
    if total is None and wanted.stop is None:
        return PASS
    length = len(range(round(total) if total is not None else wanted.stop)[wanted])
    return Rounds(call.run(), None, length) if total is not None else Rounds(call.run(), None, None)


def _progress_bar(call: Call, context: RunContext) -> Any:
    if call.name in ("trange", "tnrange"):
        return context.call(call.site, range, *call.args)
    iterable = call.argument("iterable")
    if iterable is None:
        return DisplayPlaceholder()
    iterable = iterate(iterable, context)
    count, total = lengths_of(iterable, context.scaled_shapes)
    if total is None and call.kwargs.get("total"):
        total = at_full_size(call.kwargs["total"])
    return Rounds(iterable, count, total, limit_of(iterable), iterable)


def _rows(call: Call, context: RunContext) -> Any:
    table = call.receiver
    scaled_shape = context.scaled_shapes.of(table) if shape_of(table) else None
    if scaled_shape is None or (call.name == "items" and isinstance(table, pd.DataFrame)):
        return PASS
    if not is_table(table):
        return (
            Rounds(call.run(), len(table), scaled_shape.full[0])
            if scaled_shape.scaled
            else call.run()
        )
    if call.name == "iterrows":
        # It first makes one array of the whole frame, of objects if the dtypes differ.
        rows = context.measure(call, SizeOverride(lambda: _started(call.run())))
        return Rounds(rows, len(table), scaled_shape.full[0])
    return Rounds(call.run(), len(table), scaled_shape.full[0])


def _started(rows: Iterator[Any]) -> Rounds:
    return Rounds(itertools.chain(list(itertools.islice(rows, 1)), rows), None, None)


def _grow(call: Call, context: RunContext) -> Any:
    """Add up the real lengths in `items.extend(more)` and `items += more`."""
    items, more = (call.receiver, *call.args)[-2:]
    if not isinstance(items, list | bytearray) or shape_of(more) is None:
        return PASS
    rows = context.scaled_shapes.rows_of(items) + context.scaled_shapes.rows_of(more)
    return SizeOverride(
        shape=(rows,), working=ByteRange() if isinstance(items, bytearray) else None
    )


def _few_items(call: Call, context: RunContext) -> Any:
    """Pass the real length on to a copy of a few items, whose own length doesn't identify it."""
    items = call.args[0] if call.args else None
    scaled_shape = context.scaled_shapes.of(items) if isinstance(items, CONTAINERS) else None
    if scaled_shape is None or not scaled_shape.scaled or scaled_shape.sample[0] > FEW_ROWS:
        return PASS
    copied = context.measure(call)
    context.scaled_shapes.remember(copied, scaled_shape)
    if not isinstance(items, dict):
        context.ledger.hand_on_unseen(items, copied)
    return copied


RULES: Rules = [
    ("builtins", "range", _range),
    ("builtins", "sorted list tuple", _few_items),
    ("builtins itertools", "enumerate zip zip_longest reversed iter product chain", _same_length),
    ("itertools", "combinations permutations", _combinations),
    ("itertools", "from_iterable", _flattened),
    ("itertools", "islice", _slice_of),
    ("tqdm", "tqdm tqdm_notebook tqdm_asyncio trange tnrange", _progress_bar),
    ("pandas", "iterrows itertuples items", _rows),
    ("builtins collections", "items values keys", _rows),
    ("builtins", "extend __iadd__ __add__", _grow),
]
