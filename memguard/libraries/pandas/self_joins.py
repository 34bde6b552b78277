"""Estimates the real size of a join between two samples of the same rows.

A row meets itself and its neighbours in any sample, so those pairs grow with the rows and not with
their square. They show as more pairs than the keys of distant rows can explain.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from memguard.rehearsal.sampling.key_counts import Join, KeyCounts, count_keys, join_of
from memguard.rehearsal.sampling.scale import run_lengths
from memguard.values.tables import Array

# Among this many partners, it no longer matters that one is the row itself.
_ENOUGH_PARTNERS = 40
# A sample's groups are left as they are if they have this share of the partners that are wanted.
_NEARLY_ENOUGH = 0.9
_BISECTIONS = 16
# Error factors: where one side is part of the other or keys are row numbers, and the least of any.
_EXTENDED_ERROR, _LEAST_ERROR = 1.2, 1.05
# Pairs of neighbours are left out of account below this share of the rows or the distant pairs.
_FEW_NEIGHBOURS = 0.02
# The sample's runs cut real groups short by a factor. Above the first of these that adds an error,
# and from the second a larger one, each as a share of the neighbours' pairs.
_SLIGHT_CUT, _DEEP_CUT = 1.1, 4
_SLIGHT_CUT_ERROR, _DEEP_CUT_ERROR = 0.4, 2
# The gaps between runs show if keys change this many times as often there, or at this share.
_GAP_CONTRAST, _MOST_GAPS = 3, 0.9
# A row's group is as long as the mean if all are alike, and twice that if they vary freely.
_OWN_GROUP_LENGTH = 1.5


def counted_self_join(left: KeyCounts, right: KeyCounts) -> Join:
    """The join, from a pass over the longer side's whole key that may have been cut short."""
    if left.complete and right.complete:
        return join_of(left, right)
    short, long = sorted((left, right), key=lambda side: (side.rows, side.seen))
    join = join_of(long, long)
    if not (long.complete or long.unique or long.lies_together):
        others = max(join.pairs - long.rows**2 / long.seen, 0)
        join = replace(join, pairs=long.rows + others)
    share = short.rows / long.rows
    matched = min(1, share * join.pairs / long.rows)
    shares = (1.0, matched) if short is left else (matched, 1.0)
    return Join(
        join.pairs * share,
        *shares,
        error_factor=join.error_factor * (_EXTENDED_ERROR if share < 1 else 1),
    )


def fuller_groups(left: Array, right: Array, partners: float) -> tuple[Array, Array] | None:
    """For each row of both samples, the row whose key it is to take; None if none need change.

    A sample's groups are short, so most of its pairs are a row and itself. Neighbouring keys are
    made one until a row has as many ``partners`` as a real one. The keys are given by their ranks.
    """
    shared = np.intersect1d(left, right)
    if not len(shared):
        return None
    sides = left, right
    counts = [np.bincount(side, minlength=shared[-1] + 1)[shared] for side in sides]
    rows = min(map(len, sides))
    wanted = min(partners, _ENOUGH_PARTNERS) * rows
    if (counts[0] * counts[1]).sum() - rows >= _NEARLY_ENOUGH * (wanted - rows):
        return None
    starts = np.cumsum(counts[0]) - counts[0]
    narrow, wide = 1.0, float(len(left))
    for _ in range(_BISECTIONS):
        width = math.sqrt(narrow * wide)
        groups = (starts / width).astype(np.int64)
        pairs = np.bincount(groups, counts[0]) @ np.bincount(groups, counts[1])
        narrow, wide = (width, wide) if pairs < wanted else (narrow, width)
    leaders = np.arange(max(left.max(), right.max()) + 1)
    leaders[shared] = shared[np.searchsorted(groups, groups)]

    def donors(side: Array) -> Array:
        keys, first = np.unique(side, return_index=True)
        return np.asarray(first[np.searchsorted(keys, leaders[side])])

    return donors(left), donors(right)


def self_join(left: Array, right: Array, rows: tuple[float, float], *, counts_rows: bool) -> Join:
    """The join, from only the samples' hashes and the real numbers of ``rows``.

    ``counts_rows`` says that both tables were computed from row numbers, as by `cumsum`.
    """
    sides = count_keys([left], rows[0]), count_keys([right], rows[1])
    unrelated = join_of(*(replace(side, adjacency=0) for side in sides))
    found = float((sides[0].counts * sides[1].count_of(sides[0].hashes)).sum())
    ratio = rows[0] / len(left) * rows[1] / len(right)
    if counts_rows and _is_numbered_afresh(left) and _is_numbered_afresh(right):
        return replace(unrelated, pairs=found * math.sqrt(ratio), error_factor=_EXTENDED_ERROR)
    (left_apart, left_cut), (right_apart, right_cut) = _spread(left), _spread(right)
    apart = math.sqrt(left_apart * right_apart)
    if found - apart < _FEW_NEIGHBOURS * max(min(len(left), len(right)), apart):
        return unrelated
    cut = min(math.sqrt(left_cut * right_cut), math.sqrt(ratio))
    near = (found - apart) * math.sqrt(ratio) * cut
    pairs = near + apart * ratio
    cut_error = _SLIGHT_CUT_ERROR if cut < _DEEP_CUT else _DEEP_CUT_ERROR
    unsure = near * cut_error * (cut > _SLIGHT_CUT) + math.sqrt(apart + 1) * 3 * ratio
    return replace(unrelated, pairs=pairs, error_factor=_LEAST_ERROR + unsure / pairs)


def _run_numbers(count: int) -> Array:
    lengths = run_lengths(count)
    return np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)


def _is_numbered_afresh(hashes: Array) -> bool:
    """Whether each key's rows lie together, with no sign of the gaps between the sample's runs."""
    changes, gaps = hashes[1:] != hashes[:-1], np.diff(_run_numbers(len(hashes))) > 0
    together = np.count_nonzero(changes) + 1 == len(np.unique(hashes)) > 8
    return bool(together and changes[gaps].mean() < min(_GAP_CONTRAST * changes.mean(), _MOST_GAPS))


def _spread(hashes: Array) -> tuple[float, float]:
    """The pairs of distant rows that share a key, and by how much the runs cut groups short."""
    runs = _run_numbers(len(hashes))
    in_runs = hashes + runs
    every, near = (float((_counts(h) ** 2).sum()) for h in (hashes, in_runs))
    neighbours = len(hashes) - int(runs[-1]) - 1
    changes = neighbours - np.count_nonzero(in_runs[1:] == in_runs[:-1])
    group = 1 + _OWN_GROUP_LENGTH * ((neighbours + 1) / (changes + 1) - 1)
    return every - near, max(1, group * len(hashes) / near)


def _counts(hashes: Array) -> Array:
    return np.unique(hashes, return_counts=True)[1]
