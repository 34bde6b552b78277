"""Counts of a key's values in bounded memory, and what follows from them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import Array

_MOST_KEYS = 60_000
# A key this frequent is kept even when only a share of the others is.
_HOT = 64
_NULL = np.uint64(1)
_MIX = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(columns: Sequence[pd.Series]) -> Array:
    """One number a row, equal for equal keys whatever their dtypes, as in a merge."""
    combined = _hash_column(columns[0])
    for column in columns[1:]:
        combined = combined * _MIX + _hash_column(column)
    return combined


def _hash_column(column: pd.Series) -> Array:
    kind = column.dtype.kind
    if kind in "iufb" and not isinstance(column.dtype, pd.CategoricalDtype):
        values = column.to_numpy("float64", na_value=np.nan)
        hashed = pd.util.hash_array(values + 0.0, categorize=False)
        return np.where(values != values, _NULL, hashed)
    if kind in "mM":
        ticks = pd.Series(column.array.as_unit("us").asi8, copy=False)
        return np.where(column.isna(), _NULL, _hash_column(ticks))
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, values = column.array.codes, column.dtype.categories
    else:
        codes, values = column.factorize()
    if values.dtype.kind in "iufbmM":
        hashed = _hash_column(pd.Series(values))
    else:
        # Python's own hash is the same in every fork of one process.
        objects = np.asarray(values, dtype=object)
        hashed = np.fromiter(map(hash, objects), np.int64, len(objects)).view(np.uint64) * _MIX
    return np.append(hashed, _NULL).take(np.asarray(codes))


@dataclass(frozen=True)
class Tally:
    """Sorted hashes and their counts, among ``seen`` of a column's ``rows``."""

    hashes: Array
    counts: Array
    seen: int
    rows: float
    # Only this share of the distinct keys is listed, chosen by hash, along with the hot ones.
    listed: float = 1
    # How often a row has its neighbour's key: near 1 where the column is sorted or grouped.
    adjacency: float = 0
    doubt: float = 1

    @property
    def complete(self) -> bool:
        return self.seen >= self.rows * 0.97

    @property
    def unique(self) -> bool:
        return bool(np.all(self.counts == 1))

    def weights(self) -> Array:
        """How many keys each listed one stands for."""
        return np.where(self.counts >= _HOT, 1, 1 / self.listed)

    def distinct(self) -> tuple[float, float]:
        """The number of distinct keys in all the rows, and its doubt."""
        weights = self.weights()
        found = float(weights.sum())
        if self.complete or not self.seen:
            return found, self.doubt
        ratio = self.rows / self.seen
        if self.adjacency > 0.5 and found > 0.7 * self.seen * (1 - self.adjacency):
            # Each key's rows lie together, so a key begins wherever the value changes.
            changes = max(found - min(256, found * 0.5 * self.adjacency), 1)
            return min(changes * ratio, self.rows), 1.5
        once, twice = (float(weights[self.counts == times].sum()) for times in (1, 2))
        if not once:
            return found, 1.05
        # Chao's estimate of the keys not yet met, and the share of them that the rest will show.
        unmet = once * once / (2 * twice) if twice else once * once
        met_later = unmet * -math.expm1(-(ratio - 1) * once / unmet)
        best = found + met_later
        # With a long tail there are more. Keys that are all equally likely give this many thrice.
        thrice = float(weights[self.counts == 3].sum())
        even = 2 * twice * twice / (3 * once)
        long_tail = thrice > 1.4 * even + 2 * math.sqrt(even + 1)
        if not long_tail:
            return best, 1.05 + min(1, 1.5 / math.sqrt(twice + 1)) * met_later / best * (
                twice > 0 or 0.2
            )
        heaps = found * ratio ** (once / found)
        return math.sqrt(best * max(heaps, best)), max(1.2, math.sqrt(heaps / best))

    def as_ancestor_of(self, sample: Tally, rows: float) -> Tally:
        """This tally for a column that has since been filtered or repeated to ``rows``."""
        if not self.complete or np.isin(sample.hashes, self.hashes).mean() < 0.7 * self.listed:
            return sample
        kept = rows / self.rows
        present = -np.expm1(self.counts * math.log1p(-min(kept, 0.999999)))
        expected = float((present * self.weights()).sum())
        estimate, doubt = sample.distinct()
        if estimate * doubt < expected / 1.5 and doubt < 1.2:
            # The filter went by this key. Where its rows lie together, the sample meets few keys.
            covered = float(self.count_of(sample.hashes).sum()) / self.listed
            if 0 < covered < 0.6 * rows:
                return self.with_keys_left(len(sample.counts) * rows / covered, rows)
            return sample
        chosen = (self.hashes * _MIX).astype(np.float64) / 2**64 < present
        counts = self.counts[chosen] * kept / present[chosen]
        return replace(
            self, hashes=self.hashes[chosen], counts=counts, seen=round(rows), rows=rows,
            doubt=1.05 if kept > 0.8 else 1.3,
        )  # fmt: skip

    def with_keys_left(self, keys: float, rows: float) -> Tally:
        """This tally for a column that now has about that many keys and rows."""
        chosen = (self.hashes * _MIX).astype(np.float64) / 2**64 < keys / self.weights().sum()
        counts = self.counts[chosen] * rows / max((self.counts * self.weights())[chosen].sum(), 1)
        return Tally(self.hashes[chosen], counts, round(rows), rows, self.listed, doubt=1.2)

    def count_of(self, hashes: Array) -> Array:
        if not len(self.hashes):
            return np.zeros(len(hashes))
        places = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.counts[places], 0)


def tally_of(batches: Iterable[Array], rows: float) -> Tally:
    hashes, counts = np.empty(0, np.uint64), np.empty(0, np.int64)
    listed, seen, adjacent = 1.0, 0, 0
    for batch in batches:
        seen += len(batch)
        adjacent += int(np.count_nonzero(batch[1:] == batch[:-1]))
        new, new_counts = np.unique(batch, return_counts=True)
        if listed < 1:
            keep = _is_listed(new, new_counts, listed) | np.isin(new, hashes[counts >= _HOT])
            new, new_counts = new[keep], new_counts[keep]
        hashes, places = np.unique(np.concatenate([hashes, new]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, new_counts])).astype(np.int64)
        while np.count_nonzero(counts < _HOT) > _MOST_KEYS:
            listed /= 2
            keep = _is_listed(hashes, counts, listed)
            hashes, counts = hashes[keep], counts[keep]
    return Tally(hashes, counts, seen, max(rows, seen), listed, adjacent / max(seen, 1))


def _is_listed(hashes: Array, counts: Array, listed: float) -> Array:
    return np.asarray((hashes.astype(np.float64) <= listed * 2**64) | (counts >= _HOT))


@dataclass(frozen=True)
class Join:
    pairs: float
    # The shares of each side's rows that have a partner.
    left_matched: float
    right_matched: float
    doubt: float

    def rows(self, how: str, left: float, right: float) -> float:
        lone_left = left * (1 - self.left_matched) if how in ("left", "outer", "full") else 0
        lone_right = right * (1 - self.right_matched) if how in ("right", "outer", "full") else 0
        return self.pairs + lone_left + lone_right


def join_of(left: Tally, right: Tally) -> Join:
    left_matched, right_matched = _matched(left, right), _matched(right, left)
    doubt = max(left.doubt, right.doubt)
    if right.unique or left.unique:
        many, one, matched = (
            (left, right, left_matched) if right.unique else (right, left, right_matched)
        )
        if one.complete or one.distinct()[0] > 0.8 * one.rows:
            return Join(
                many.rows * matched, left_matched, right_matched, doubt if one.complete else 1.2
            )
    listed = min(left.listed, right.listed)
    partners = right.count_of(left.hashes)
    common = left.hashes.astype(np.float64) <= listed * 2**64
    hot = (left.counts >= _HOT) & (partners >= _HOT)
    products = left.counts * partners.astype(np.float64)
    pairs = float(products[hot].sum() + products[common & ~hot].sum() / listed)
    ratio = left.rows / max(left.seen, 1) * right.rows / max(right.seen, 1)
    if not (left.complete and right.complete):
        doubt *= 1.15 + 2 / math.sqrt(np.count_nonzero(products) + 0.1)
        # Rows that lie together are met together, which makes a partial count too high.
        if min(left.adjacency, right.adjacency) > 0.5:
            ratio, doubt = math.sqrt(ratio), doubt * 2
    return Join(pairs * ratio, left_matched, right_matched, doubt)


def _matched(side: Tally, other: Tally) -> float:
    """The share of one side's rows whose key the other side has."""
    comparable = side.hashes.astype(np.float64) <= other.listed * 2**64
    rows = (side.counts * side.weights())[comparable]
    if not rows.sum():
        return 1
    share = float(rows[other.count_of(side.hashes[comparable]) > 0].sum() / rows.sum())
    if other.complete:
        return share
    met = float(other.weights().sum()) / max(other.distinct()[0], 1)
    return min(1, share / met) if share or met * len(rows) > 5 else 1
