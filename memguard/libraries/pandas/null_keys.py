"""Counts the rows that a join makes of missing keys, which pandas matches with each other."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from memguard.libraries.pandas.join_sides import Side
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.sampling.key_counts import KeyCounts, hash_rows
from memguard.rehearsal.sampling.provenance import WithoutNulls
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array


def counts_of(left: Side, right: Side, context: RunContext) -> list[KeyCounts]:
    """The keys of both whole sides, without the nulls that have been dropped from either."""
    counts = [context.keys.count_keys(side.keys(), side.rows) for side in (left, right)]
    for place, side in enumerate((left, right)):
        dropped = context.attached(side.table, WithoutNulls)
        keys = side.keys()
        if dropped and all(key.name in dropped.labels for key in keys):
            found = counts[place]
            kept = ~np.isin(found.hashes, _null_hashes(left, right))
            counts[place] = replace(found, hashes=found.hashes[kept], counts=found.counts[kept])
    return counts


def null_pairs(left: Side, right: Side, context: RunContext) -> float:
    """About how many pairs of rows match because both lack a key."""
    nulls = _null_hashes(left, right)
    one, other = (
        counts.count_of(nulls) * counts.rows / max(counts.seen, 1)
        for counts in counts_of(left, right, context)
    )
    return float((one * other).sum())


def _null_hashes(*sides: Side) -> Array:
    """The hashes of a key that is all nulls, and of those in the samples that have any."""
    found = [hash_rows([pd.Series([np.nan])] * len(sides[0].keys()))]
    for keys in (side.keys() for side in sides):
        gaps = np.any([key.isna().to_numpy() for key in keys], axis=0)
        found.append(hash_rows(keys)[gaps])
    return np.unique(np.concatenate(found))
