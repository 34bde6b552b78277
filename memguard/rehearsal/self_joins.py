"""The size of a join between two samples of the same rows, on a key that the cell computed.

A row meets itself and its neighbours in any sample, so those pairs grow with the rows and not with
their square. They show as more pairs than the keys of distant rows can explain.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from memguard.rehearsal.anatomy import Array
from memguard.rehearsal.scale import run_lengths
from memguard.rehearsal.tally import Join, join_of, tally_of


def self_join(left: Array, right: Array, rows: tuple[float, float], *, counts_rows: bool) -> Join:
    """``left`` and ``right`` are the samples' hashes, and ``rows`` the real lengths.

    ``counts_rows`` says that the cell numbers rows as it goes, as `cumsum` and `arange` do.
    """
    sides = tally_of([left], rows[0]), tally_of([right], rows[1])
    unrelated = join_of(*(replace(side, adjacency=0) for side in sides))
    found = float((sides[0].counts * sides[1].count_of(sides[0].hashes)).sum())
    ratio = rows[0] / len(left) * rows[1] / len(right)
    if counts_rows and _is_numbered_afresh(left) and _is_numbered_afresh(right):
        return replace(unrelated, pairs=found * math.sqrt(ratio), doubt=1.2)
    (left_apart, left_cut), (right_apart, right_cut) = _spread(left), _spread(right)
    apart = math.sqrt(left_apart * right_apart)
    if found - apart < 0.02 * max(min(len(left), len(right)), apart):
        return unrelated
    cut = min(math.sqrt(left_cut * right_cut), math.sqrt(ratio))
    near = (found - apart) * math.sqrt(ratio) * cut
    pairs = near + apart * ratio
    unsure = near * (0.4 if cut < 4 else 2) * (cut > 1.1) + math.sqrt(apart + 1) * 3 * ratio
    return replace(unrelated, pairs=pairs, doubt=1.05 + unsure / pairs)


def _run_numbers(count: int) -> Array:
    lengths = run_lengths(count)
    return np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)


def _is_numbered_afresh(hashes: Array) -> bool:
    """Each key's rows lie together, and the gaps between the sample's runs don't show in them."""
    changes, gaps = hashes[1:] != hashes[:-1], np.diff(_run_numbers(len(hashes))) > 0
    together = np.count_nonzero(changes) + 1 == len(np.unique(hashes)) > 8
    return bool(together and changes[gaps].mean() < min(3 * changes.mean(), 0.9))


def _spread(hashes: Array) -> tuple[float, float]:
    """The pairs of distant rows that share a key, and by how much the runs cut groups short."""
    runs = _run_numbers(len(hashes))
    in_runs = hashes + runs
    every, near = (float((_counts(h) ** 2).sum()) for h in (hashes, in_runs))
    neighbours = len(hashes) - int(runs[-1]) - 1
    changes = neighbours - np.count_nonzero(in_runs[1:] == in_runs[:-1])
    # A row's group is as long as the mean if all are alike, and twice that if they vary freely.
    group = 1.5 * (neighbours + 1) / (changes + 1) - 0.5
    return every - near, max(1, group * len(hashes) / near)


def _counts(hashes: Array) -> Array:
    return np.unique(hashes, return_counts=True)[1]
