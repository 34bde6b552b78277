"""Iterators over scale models, which must still know how long the real loop is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import (
    CONTAINERS,
    arrays_in,
    is_table,
    owner_of,
    shallow_bytes,
    shape_of,
)
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.numbers import FEW_ROWS, SCALED, at_full_size, plain, scaled
from memguard.rehearsal.repeats.rounds import Rounds, lengths_of
from memguard.rehearsal.rules.groups import count_groups
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Shown

# Each row's group number, its place in the order, and its label there.
_ORDER_BYTES = 32


def iterate(iterable: Any, stage: Stage) -> Any:
    """What a loop should go over in place of ``iterable``."""
    if not isinstance(iterable, pd.GroupBy) or not stage.extents.knows(iterable):
        return iterable
    total, doubt = count_groups(iterable, stage)
    count = max(iterable.ngroups, 1)
    ratio = max(1, stage.extents.row_ratio(iterable.obj) * count / max(total, 1))
    sizes: list[float] = []
    groups = Rounds(_groups(iterable, ratio, doubt, sizes, stage), count, max(total, count))
    groups.rows, groups.sizes = stage.extents.rows_of(iterable.obj), sizes
    return groups


def _groups(
    grouped: Any, ratio: float, doubt: float, sizes: list[float], stage: Stage
) -> Iterator[Any]:
    # pandas sorts a copy of the whole frame, and each group is a view of that.
    pairs = iter(grouped)
    first = Call(0, next, "builtins", "next", None, (pairs,), {})
    sorted_copy = stage.extents.of(grouped.obj)
    for index in range(grouped.ngroups):
        try:
            key, group = stage.measure(first, Ruling(ratio=1)) if index == 0 else next(pairs)
        except StopIteration:
            return
        if index == 0 and sorted_copy:
            _count_sorted_copy(grouped.obj, group, sorted_copy, stage)
        shape = group.shape
        stage.extents.remember(group, Extent(shape, (shape[0] * ratio, *shape[1:]), doubt))
        sizes.append(shape[0] * ratio)
        yield key, group


def _count_sorted_copy(table: Any, group: Any, extent: Extent, stage: Stage) -> None:
    stage.ledger.add(group, extent)
    # The ledger follows NumPy's buffers. Arrow's columns live for as long as those do.
    in_arrow = max(0, shallow_bytes(table) - sum(part.nbytes for part in arrays_in(table)))
    holder = next(map(owner_of, arrays_in(group)), group)
    stage.ledger.add_unseen(Amount.within(in_arrow * (extent.row_ratio - 1), 1.1), holder)
    order = Amount.within(extent.full[0] * _ORDER_BYTES, 1.5)
    stage.use_briefly(order, "the rows are copied in their groups' order", "its number of rows")


def _range(call: Call, stage: Stage) -> Any:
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
    stage.extents.remember(sample, Extent((len(sample),), (len(full),)))
    return sample


def _same_length(call: Call, stage: Stage) -> Any:
    """`enumerate`, `zip` and the like."""
    iterables = (
        call.args if call.name in ("zip", "zip_longest", "product", "chain") else call.args[:1]
    )
    if not iterables or (call.name == "iter" and len(call.args) > 1):
        return PASS
    iterables = tuple(iterate(iterable, stage) for iterable in iterables)
    lengths = [lengths_of(item, stage.extents) for item in iterables if not isinstance(item, Shown)]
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


def _flattened(call: Call, stage: Stage) -> Any:
    """`chain.from_iterable` over a scale model of a list of lists."""
    (parts,) = call.args
    ratio = stage.extents.row_ratio(parts)
    if ratio == 1 or not all(isinstance(part, CONTAINERS) for part in parts):
        return PASS
    return Rounds(call.run(), sum(map(len, parts)), sum(map(stage.extents.rows_of, parts)) * ratio)


def _combinations(call: Call, stage: Stage) -> Any:
    count, total = lengths_of(call.args[0], stage.extents)
    if count is None or total is None:
        return PASS
    choose = math.comb if call.name == "combinations" else math.perm
    size = call.argument(1, "r")
    return Rounds(call.run(), choose(count, size), choose(round(total), size))


def _slice_of(call: Call, stage: Stage) -> Any:
    _, total = lengths_of(call.args[0], stage.extents)
    wanted = slice(*map(at_full_size, call.args[1:]))
    if total is None and wanted.stop is None:
        return PASS
    length = len(range(round(total) if total is not None else wanted.stop)[wanted])
    return Rounds(call.run(), None, length) if total is not None else Rounds(call.run(), None, None)


def _progress_bar(call: Call, stage: Stage) -> Any:
    if call.name in ("trange", "tnrange"):
        return stage.call(call.site, range, *call.args)
    iterable = call.argument(0, "iterable")
    if iterable is None:
        return Shown()
    iterable = iterate(iterable, stage)
    count, total = lengths_of(iterable, stage.extents)
    if total is None and call.kwargs.get("total"):
        total = at_full_size(call.kwargs["total"])
    return Rounds(iterable, count, total, getattr(iterable, "limit", None), iterable)


def _rows(call: Call, stage: Stage) -> Any:
    table = call.receiver
    extent = stage.extents.of(table) if shape_of(table) else None
    if extent is None or (call.name == "items" and isinstance(table, pd.DataFrame)):
        return PASS
    if not is_table(table):
        return Rounds(call.run(), len(table), extent.full[0]) if extent.scaled else call.run()
    if call.name == "iterrows":
        # It first makes one array of the whole frame, of objects if the dtypes differ.
        rows = stage.measure(call, Ruling(lambda: _started(call.run())))
        return Rounds(rows, len(table), extent.full[0])
    return Rounds(call.run(), len(table), extent.full[0])


def _started(rows: Iterator[Any]) -> Rounds:
    return Rounds(itertools.chain(list(itertools.islice(rows, 1)), rows), None, None)


def _grow(call: Call, stage: Stage) -> Any:
    """`items.extend(more)` and `items += more`."""
    items, more = (call.receiver, *call.args)[-2:]
    if not isinstance(items, list | bytearray) or shape_of(more) is None:
        return PASS
    rows = stage.extents.rows_of(items) + stage.extents.rows_of(more)
    return Ruling(shape=(rows,), working=Amount() if isinstance(items, bytearray) else None)


def _few_items(call: Call, stage: Stage) -> Any:
    """A copy of what a loop made in a few rounds, which is too short to be told by its length."""
    items = call.args[0] if call.args else None
    extent = stage.extents.of(items) if isinstance(items, CONTAINERS) else None
    if extent is None or not extent.scaled or extent.sample[0] > FEW_ROWS:
        return PASS
    copied = stage.measure(call)
    stage.extents.remember(copied, extent)
    if not isinstance(items, dict):
        stage.ledger.hand_on_unseen(items, copied)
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
