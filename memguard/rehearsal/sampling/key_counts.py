"""Counts a key's values in bounded memory, and estimates distinct keys and joins from that."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array

# A pass that has seen this share of a column's rows counts as complete.
NEARLY_ALL = 0.97
_MOST_KEYS = 60_000
# A key this frequent is kept even when only a share of the others is.
_FREQUENT = 64
NULL = np.uint64(1)
_MIX = np.uint64(0x9E3779B97F4A7C15)
# Texts of equal length are told apart by this many words of eight bytes.
_MOST_WORDS = 128
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
# A key's rows lie together if more than this share of the rows have their neighbour's key.
TOGETHER = 0.5
# Error factors: of a count that is all but exact, of one that is extended from part of a column,
# and of one whose rows were filtered or lie together.
_CLOSE_ERROR, _EXTENDED_ERROR, _FILTERED_ERROR, _RUNS_ERROR = 1.05, 1.2, 1.3, 1.5
# Each run of equal keys is a new key, if there are keys for this share of the runs.
_NEW_RUNS = 0.7
# A sample has at most this many runs, whose first rows aren't changes of key in the real column.
_SAMPLE_RUNS = 256
# Keys have a long tail if this many times more occur thrice than would among equally likely ones.
_LONG_TAIL = 1.4
# The error of Chao's estimate, which falls with the root of the number of keys that were met twice,
# and the share of it that is left where none was.
_CHAO_ERROR, _ALL_UNIQUE_SHARE = 1.5, 0.2
# A column descends from another if this share of its keys are among that one's.
_INHERITED_KEYS = 0.7
# A filter went by the key if it leaves this many times fewer keys than one at random would.
_FEWER_KEYS = 1.5
# The sample has then missed some keys, if its own hold less than this share of the rows.
_COVERED_ROWS = 0.6
# A filter that keeps more than this share of the rows hardly changes the counts.
_MOST_KEPT = 0.8
# A side that wasn't read to its end has unique keys, if their estimate is this share of its rows.
_UNIQUE_SHARE = 0.8
# The error factor of pairs from partial counts, before that of the number of shared keys.
_PARTIAL_JOIN_ERROR = 1.15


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
        return np.where(values != values, NULL, hashed)
    if kind in "mM":
        if isinstance(column.dtype, pd.ArrowDtype):
            column = pd.Series(column.to_numpy(f"{kind}8[us]", na_value=np.array("NaT", kind)[()]))
        ticks = pd.Series(column.array.as_unit("us").asi8, copy=False)
        return np.where(column.isna(), NULL, _hash_column(ticks))
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, values = column.array.codes, column.dtype.categories
    elif column.dtype != object and pd.api.types.is_string_dtype(column.dtype):
        return _hash_text(column.array)
    else:
        try:
            codes, values = column.factorize()
        except TypeError:
            # Lists and dicts can't be hashed, but pandas still counts them.
            codes, values = column.map(repr).factorize()
    if values.dtype.kind in "iufbmM":
        hashed = _hash_column(pd.Series(values))
    else:
        hashed = _hash_objects(np.asarray(values, dtype=object))
    return np.append(hashed, NULL).take(np.asarray(codes))


def _hash_objects(objects: Array) -> Array:
    if pd.api.types.infer_dtype(objects) == "string":
        with contextlib.suppress(UnicodeError):
            return _hash_text(objects)
    return np.fromiter(map(hash, objects), np.int64, len(objects)).view(np.uint64) * _MIX


def _hash_text(values: Any) -> Array:
    """Hash text eight bytes at a time. Python's own hash is slower, and differs between kernels."""
    text = pa.array(values, from_pandas=True).cast(pa.large_string())
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    if not len(text):
        return np.empty(0, np.uint64)
    offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)
    data = bytes(memoryview(text.buffers()[2] or b"")[offsets[0] : offsets[-1]]) + bytes(8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashed, rows = (left + 2).view(np.uint64) * _MIX, np.arange(len(text))
    for _ in range(_MOST_WORDS):
        mixed = (hashed[rows] ^ (words[starts] & _FIRST_BYTES[np.minimum(left, 8)])) * _MIX
        hashed[rows] = (mixed ^ (mixed >> np.uint64(32))) * _MIX
        if not (more := left > 8).any():
            break
        rows, starts, left = rows[more], starts[more] + 8, left[more] - 8
    return np.where(text.is_null().to_numpy(zero_copy_only=False), NULL, hashed)


@dataclass(frozen=True)
class KeyCounts:
    """Sorted hashes and their counts, among ``seen`` of a column's ``rows``."""

    hashes: Array
    counts: Array
    seen: int
    rows: float
    # Only this share of the distinct keys is listed, chosen by hash, along with the frequent ones.
    listed: float = 1
    # How often a row has its neighbour's key: near 1 where the column is sorted or grouped.
    adjacency: float = 0
    error_factor: float = 1

    @property
    def complete(self) -> bool:
        return self.seen >= self.rows * NEARLY_ALL

    @property
    def unique(self) -> bool:
        return bool(np.all(self.counts == 1))

    @property
    def lies_together(self) -> bool:
        return self.adjacency > TOGETHER

    def weights(self) -> Array:
        """How many keys each listed one stands for."""
        return np.asarray(np.where(self.counts >= _FREQUENT, 1, 1 / self.listed))

    def distinct(self) -> tuple[float, float]:
        """The number of distinct keys in all the rows, and its error factor."""
        weights = self.weights()
        found = float(weights.sum())
        if self.complete or not self.seen:
            return found, self.error_factor
        ratio = self.rows / self.seen
        if self.lies_together and found > _NEW_RUNS * self.seen * (1 - self.adjacency):
            # Each key's rows lie together, so a key begins wherever the value changes.
            changes = max(found - min(_SAMPLE_RUNS, found / 2 * self.adjacency), 1)
            return min(changes * ratio, self.rows), _RUNS_ERROR
        once, twice = (float(weights[self.counts == times].sum()) for times in (1, 2))
        if not once:
            return found, _CLOSE_ERROR
        # Chao's estimate of the keys not yet met, and the share of them that the rest will show.
        unmet = once * once / (2 * twice) if twice else once * once
        met_later = unmet * -math.expm1(-(ratio - 1) * once / unmet)
        best = found + met_later
        # With a long tail there are more. Keys that are all equally likely give this many thrice.
        thrice = float(weights[self.counts == 3].sum())
        even = 2 * twice * twice / (3 * once)
        long_tail = thrice > _LONG_TAIL * even + 2 * math.sqrt(even + 1)
        if not long_tail:
            spread = min(1, _CHAO_ERROR / math.sqrt(twice + 1)) * (twice > 0 or _ALL_UNIQUE_SHARE)
            return best, _CLOSE_ERROR + spread * met_later / best
        # Heaps' law, with the share of keys that were met once as its power.
        heaps = found * ratio ** (once / found)
        return math.sqrt(best * max(heaps, best)), max(_EXTENDED_ERROR, math.sqrt(heaps / best))

    def as_ancestor_of(self, sample: KeyCounts, rows: float) -> KeyCounts:
        """These counts for a column that has since been filtered or repeated to ``rows``."""
        if (
            not self.complete
            or np.isin(sample.hashes, self.hashes).mean() < _INHERITED_KEYS * self.listed
        ):
            return sample
        kept = rows / self.rows
        present = -np.expm1(self.counts * math.log1p(-min(kept, 0.999999)))
        expected = float((present * self.weights()).sum())
        estimate, error_factor = sample.distinct()
        if estimate * error_factor < expected / _FEWER_KEYS and error_factor < _EXTENDED_ERROR:
            # The filter went by this key. Where its rows lie together, the sample meets few keys.
            covered = float(self.count_of(sample.hashes).sum()) / self.listed
            if 0 < covered < _COVERED_ROWS * rows:
                return self.with_keys_left(len(sample.counts) * rows / covered, rows)
            return sample
        chosen = (self.hashes * _MIX).astype(np.float64) / 2**64 < present
        counts = self.counts[chosen] * kept / present[chosen]
        return replace(
            self, hashes=self.hashes[chosen], counts=counts, seen=round(rows), rows=rows,
            error_factor=_CLOSE_ERROR if kept > _MOST_KEPT else _FILTERED_ERROR,
        )  # fmt: skip

    def with_keys_left(self, keys: float, rows: float) -> KeyCounts:
        """These counts for a column that now has about that many keys and rows."""
        chosen = (self.hashes * _MIX).astype(np.float64) / 2**64 < keys / self.weights().sum()
        counts = self.counts[chosen] * rows / max((self.counts * self.weights())[chosen].sum(), 1)
        return KeyCounts(
            self.hashes[chosen],
            counts,
            round(rows),
            rows,
            self.listed,
            error_factor=_EXTENDED_ERROR,
        )

    def with_unique_keys(self, rows: float) -> KeyCounts:
        """These counts for a column that now has one row for each of that many keys."""
        listed = self.hashes.astype(np.float64) <= self.listed * 2**64
        share = rows / self.distinct()[0]
        hashes = self.hashes[listed & ((self.hashes * _MIX).astype(np.float64) / 2**64 < share)]
        seen = round(rows * min(1, self.seen / self.rows / NEARLY_ALL))
        error_factor = _CLOSE_ERROR if share > _MOST_KEPT else _FILTERED_ERROR
        return KeyCounts(hashes, np.ones(len(hashes)), seen, rows, self.listed, 0, error_factor)

    def lists_all(self, hashes: Array) -> bool:
        """Whether it has each of these keys, of those that it would list."""
        return bool(self.count_of(hashes[hashes.astype(np.float64) <= self.listed * 2**64]).all())

    def count_of(self, hashes: Array) -> Array:
        if not len(self.hashes):
            return np.zeros(len(hashes))
        places = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.counts[places], 0)


def count_keys(batches: Iterable[Array], rows: float) -> KeyCounts:
    hashes, counts = np.empty(0, np.uint64), np.empty(0, np.int64)
    listed, seen, adjacent = 1.0, 0, 0
    for batch in batches:
        seen += len(batch)
        adjacent += int(np.count_nonzero(batch[1:] == batch[:-1]))
        new, new_counts = np.unique(batch, return_counts=True)
        if listed < 1:
            keep = _is_listed(new, new_counts, listed) | np.isin(new, hashes[counts >= _FREQUENT])
            new, new_counts = new[keep], new_counts[keep]
        hashes, places = np.unique(np.concatenate([hashes, new]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, new_counts])).astype(np.int64)
        while np.count_nonzero(counts < _FREQUENT) > _MOST_KEYS:
            listed /= 2
            keep = _is_listed(hashes, counts, listed)
            hashes, counts = hashes[keep], counts[keep]
    return KeyCounts(hashes, counts, seen, max(rows, seen), listed, adjacent / max(seen, 1))


def _is_listed(hashes: Array, counts: Array, listed: float) -> Array:
    return np.asarray((hashes.astype(np.float64) <= listed * 2**64) | (counts >= _FREQUENT))


@dataclass(frozen=True)
class Join:
    """The pairs of rows that have equal keys, and how many rows are in any."""

    pairs: float
    # The shares of each side's rows that have a partner.
    left_matched: float
    right_matched: float
    error_factor: float

    def rows(self, how: str, left: float, right: float) -> float:
        if how in ("left_anti", "right_anti"):
            rows, matched = (
                (left, self.left_matched) if how == "left_anti" else (right, self.right_matched)
            )
            return rows * (1 - matched)
        lone_left = left * (1 - self.left_matched) if how in ("left", "outer", "full") else 0
        lone_right = right * (1 - self.right_matched) if how in ("right", "outer", "full") else 0
        return self.pairs + lone_left + lone_right


def join_of(left: KeyCounts, right: KeyCounts) -> Join:
    left_matched, right_matched = _matched(left, right), _matched(right, left)
    error_factor = max(left.error_factor, right.error_factor)
    if right.unique or left.unique:
        many, one, matched = (
            (left, right, left_matched) if right.unique else (right, left, right_matched)
        )
        if one.complete or one.distinct()[0] > _UNIQUE_SHARE * one.rows:
            return Join(
                many.rows * matched,
                left_matched,
                right_matched,
                error_factor if one.complete else _EXTENDED_ERROR,
            )
    listed = min(left.listed, right.listed)
    partners = right.count_of(left.hashes)
    common = left.hashes.astype(np.float64) <= listed * 2**64
    frequent = (left.counts >= _FREQUENT) & (partners >= _FREQUENT)
    products = left.counts * partners.astype(np.float64)
    pairs = float(products[frequent].sum() + products[common & ~frequent].sum() / listed)
    ratio = left.rows / max(left.seen, 1) * right.rows / max(right.seen, 1)
    if not (left.complete and right.complete):
        error_factor *= _PARTIAL_JOIN_ERROR + 2 / math.sqrt(np.count_nonzero(products) + 0.1)
        # Rows that lie together are met together, which makes a partial count too high.
        if left.lies_together and right.lies_together:
            ratio, error_factor = math.sqrt(ratio), error_factor * 2
    return Join(pairs * ratio, left_matched, right_matched, error_factor)


def _matched(side: KeyCounts, other: KeyCounts) -> float:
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
