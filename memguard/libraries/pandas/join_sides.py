"""Changes the two samples that go into a join, so that they match as the real tables do."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.libraries.pandas.key_columns import index_columns, is_label, key_columns
from memguard.libraries.pandas.self_joins import fuller_groups
from memguard.rehearsal.sampling.key_counts import KeyCounts, count_keys, hash_rows
from memguard.rehearsal.sampling.scale import spread_positions
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array, take_rows


@dataclass
class Side:
    """One side of a join: its sample, its key and its real number of rows."""

    table: Any
    # The key's labels; None where the key is the index.
    on: Any
    rows: float

    def keys(self) -> list[pd.Series]:
        if self.on is None:
            return index_columns(self.table)
        return key_columns(self.table if self.table.ndim == 2 else self.table.to_frame(), self.on)

    def key_counts(self) -> KeyCounts:
        return count_keys([hash_rows(self.keys())], len(self.table))

    @property
    def sampled(self) -> bool:
        return self.rows > len(self.table)

    @property
    def holds_its_keys(self) -> bool:
        """False where a key is given as an array, so that the table can't be changed alone."""
        return all(map(is_label, self.on if type(self.on) is list else [self.on]))

    def rekeyed(self, table: Any, arrays: list[Any]) -> Any:
        """``table``, which is a copy of some of this side's rows, with other values in its key."""
        if self.on is None:
            names = table.index.names
            table.index = (
                pd.MultiIndex.from_arrays(arrays, names=names)
                if len(arrays) > 1
                else pd.Index(arrays[0], name=names[0])
            )
            return table
        on = self.on if type(self.on) is list else [self.on]
        in_index = [label for label in on if table.ndim == 1 or label not in table.columns]
        table = table.reset_index(in_index) if in_index else table.reset_index(drop=True)
        for label, values in zip(on, arrays, strict=True):
            table[label] = values
        return table


def share_rows(left: Side, right: Side) -> bool:
    """Whether the sides are samples of one table, or of a table and some of its rows."""
    if not (left.sampled and right.sampled and len(left.table) and len(right.table)):
        return False
    hashes = hash_rows(left.keys()), hash_rows(right.keys())
    if np.array_equal(*hashes):
        return True
    labels = left.table.index, right.table.index
    if left.on is None or right.on is None or not all(index.is_unique for index in labels):
        return False
    if labels[0].nlevels > 1 or labels[0].dtype != labels[1].dtype:
        return False
    places = labels[1].get_indexer(labels[0])
    alike = np.count_nonzero((places >= 0) & (hashes[1][places] == hashes[0]))
    return bool(alike == min(map(len, labels)))


def fill_groups(left: Side, right: Side, partners: float) -> None:
    """Change the keys of a self-join's samples, so that a row has about that many partners."""
    sides = left, right
    donors = fuller_groups(*_ranks(left, right), partners)
    for side, rows in zip(sides, donors or (), strict=False):
        keys = side.keys()
        arrays = [key.array.take(rows) for key in keys]
        side.table = side.rekeyed(side.table.copy(), arrays)


def _ranks(left: Side, right: Side) -> tuple[Array, Array]:
    """Each row's key as a small number, in the order of the values: near keys have like rows."""
    keys = left.keys()
    hashes = hash_rows(keys), hash_rows(right.keys())
    codes = [hashes[0]]
    with contextlib.suppress(TypeError):
        codes += [key.factorize(sort=True)[0] for key in reversed(keys)]
    ranks, _ = pd.factorize(np.concatenate([hashes[0][np.lexsort(codes)], *hashes]))
    return ranks[len(hashes[0]) : -len(hashes[1])], ranks[-len(hashes[1]) :]


def at_most(table: Any, rows: int) -> Any:
    return table if rows >= len(table) else take_rows(table, spread_positions(len(table), rows))


def with_matching_keys(one: Side, many: Side, matched: float) -> Any:
    """Rows of one side with keys from the other's sample, so that the real share match."""
    keys = many.keys()
    _, first = np.unique(hash_rows(keys), return_index=True)
    chosen = np.sort(first[: max(1, round(len(first) * matched))])
    table = one.table.take(np.arange(len(chosen)) % len(one.table))
    return one.rekeyed(table, [key.array.take(chosen) for key in keys])
