"""Sizes a memo or a vocabulary by its distinct keys, which are cheaper to count than to run.

Where the keys are the items themselves, or the words in them, they are counted in much more of the
data than the function was tried on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.growth import Curve, Growth
from memguard.rehearsal.loops.holders import Holder
from memguard.rehearsal.model.clock import Clock, Stopwatch
from memguard.rehearsal.model.rule_sets import Batches
from memguard.values import lazy_pandas as pd

_SHARE = 0.3
_MOST_HASHES = 60_000
_MOST_PENDING = 100_000
_SPLIT_AT_ONCE = 64
_MIX = np.uint64(0x9E3779B97F4A7C15)
# For each slot of a hash table.
_DICT_SLOT, _SET_SLOT = 17, 26

# A holder's keys are the items, or their words, if as many of those were met within these shares.
_SAME_ITEMS, _SAME_WORDS = 0.02, 0.1
# The noise in a count of all the keys, and in a count of a share of them.
_NOISE, _SHARE_NOISE = 0.02, 0.05


@dataclass(frozen=True)
class KeySupply:
    """Where a function's keys can be counted, and how many items it will go through."""

    # The plain values in the first so many items that were tried.
    tried: Callable[[int], list[Any]]
    whole: Callable[[], Batches]
    wanted: float


def plain_rows(columns: Sequence[pd.Series]) -> list[Any]:
    """The values of one column, or tuples of those of several."""
    values = [column.tolist() for column in columns]
    return values[0] if len(values) == 1 else list(zip(*values, strict=True))


def key_columns(holder: Holder, gained: int, rows: pd.DataFrame) -> list[int]:
    """The places of the columns that a memo's newest keys came from, having met these rows."""
    keys = [key if type(key) is tuple else (key,) for key in holder.some_keys()[:gained]]
    columns = [set(_themselves(column.tolist())) for _, column in rows.items()]
    places = []
    for parts in zip(*keys, strict=False):
        places.append(next((n for n, met in enumerate(columns) if set(parts) <= met), -1))
    return [] if -1 in places else places


def whole_columns(context: RunContext, columns: Sequence[pd.Series]) -> Callable[[], Batches]:
    """The real rows that some columns are a sample of, or failing that their own."""

    def batches() -> Batches:
        found = context.keys.find(columns)
        whole = found.origin.batches(found.labels) if found and found.exact else None
        for parts in whole or [list(columns)]:
            start = 0
            while start < len(parts[0]):
                rows = slice(start, start + min(max(start // 4, 64), 2048))
                values = plain_rows([part.iloc[rows] for part in parts])
                start += len(values)
                yield len(values), values

    return batches


def by_keys(
    context: RunContext, site: int, holder: Holder, keys: Curve, kept: Curve, supply: KeySupply
) -> Growth:
    """A holder's growth. ``keys`` are the entries that it gained, and ``kept`` their bytes."""
    tried = round(keys.items[-1])
    early = tried // 4
    curve, unit, per_item = Curve.of_keys(keys.items, keys.values), "entry", 1.0
    units = keys.values[-1]
    new_keys = new_units = units - keys.within(early)
    values = supply.tried(tried) if holder.kind != "items" else []
    if split := context.tracing.run(False, _source_of_keys, holder, values, units):
        key = ("keys", context.sites[site])
        if key not in context.config.passes:
            context.config.passes[key] = _count(context, supply, split)
        curve, per_item = context.config.passes[key]
        unit = "word" if split is _words else "value"
        units, before = (
            len(context.tracing.run(False, _distinct, split, some))
            for some in (values, supply.tried(early))
        )
        new_units = max(units - before, 1)
    unit_bytes = max(kept.values[-1] - kept.within(early), 0) / new_units
    if store := holder.store:
        # Its first words cost up to twice the long-run figure. Anything beyond is something else's.
        more = max(unit_bytes - 2 * store.word_bytes * max(new_keys / new_units, 1), 0)
        share = min(new_keys / new_units, 1) if unit == "word" else 1
        unit_bytes = store.word_bytes * share + more
    had = holder.length() - keys.values[-1]
    slot = (
        0 if holder.kind != "keys" else _DICT_SLOT if isinstance(holder.value, dict) else _SET_SLOT
    )
    return Growth(
        tried, max(kept.values[-1] - units * unit_bytes, 0), curve, unit, unit_bytes, per_item,
        holder.most - had, holder.label, holder.kind, (had, new_keys / new_units, slot),
        store.word_error if store else 0,
    )  # fmt: skip


def _words(values: list[Any]) -> list[Any]:
    return " ".join(value for value in values if isinstance(value, str)).split()


def _themselves(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, str | int | float | tuple)]


def _distinct(split: Callable[[list[Any]], list[Any]], values: list[Any]) -> set[Any]:
    """The distinct keys, split a few values at a time, since there may be millions of words."""
    found: set[Any] = set()
    for start in range(0, len(values), _SPLIT_AT_ONCE):
        found.update(split(values[start : start + _SPLIT_AT_ONCE]))
    return found


def _source_of_keys(
    holder: Holder, values: list[Any], gained: float
) -> Callable[[list[Any]], list[Any]] | None:
    if holder.store:
        return _words if _words(values[:100]) else None
    if abs(len(set(_themselves(values))) - gained) <= _SAME_ITEMS * gained:
        keys = set(holder.some_keys())
        if keys <= set(_themselves(values)):
            return _themselves
    keys = {key.lower() for key in holder.some_keys() if isinstance(key, str)}
    words = _distinct(_words, values)
    if holder.kind == "cache":
        return _words if abs(len(words) - gained) <= _SAME_WORDS * gained else None
    return _words if keys and len(keys & set(map(str.lower, words))) > len(keys) / 3 else None


def _count(
    context: RunContext, supply: KeySupply, split: Callable[[list[Any]], list[Any]]
) -> tuple[Curve, float]:
    """Distinct keys by the keys met, and the keys in an item. Of very many, a share is listed."""
    seconds = (context.clock.deadline - Clock.now()) * _SHARE
    watch = Stopwatch()
    hashes, listed = np.empty(0, np.uint64), 1
    pending: list[Any] = []
    items = met = 0
    points: dict[int, int] = {0: 0}

    def note() -> None:
        nonlocal hashes, listed
        hashes = np.unique(np.concatenate([hashes, *pending]))
        pending.clear()
        while len(hashes) > _MOST_HASHES:
            listed *= 2
            hashes = hashes[hashes < np.uint64(2**64 // listed)]
        points[met] = len(hashes) * listed

    for count, values in supply.whole():
        found = split(values)
        mixed = np.fromiter(map(hash, found), np.int64, len(found)).view(np.uint64) * _MIX
        pending.append(mixed[mixed <= np.uint64(2**64 // listed - 1)])
        items, met = items + count, met + len(found)
        if met > max(points) * 1.15 or sum(map(len, pending)) > _MOST_PENDING:
            note()
        if items >= supply.wanted or watch.seconds() > seconds:
            break
    note()
    noise = _NOISE if listed == 1 else _SHARE_NOISE
    curve = Curve.of_keys([*points][1:], [*points.values()][1:], noise)
    return curve, met / items
