"""Puts a key's values in a random order that is the same for every table, and finds the first rows.

Each value has a place between 0 and 1. A sample of whole groups is the rows below some place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.sampling.key_counts import NULL, hash_rows
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array

# Without it, 0 would always come first.
_SALT = np.uint64(0x5851F42D4C957F2D)
# A value is common if it has this share of a sample's rows, this many times the usual number, and
# occurs in this many of the sample's parts.
_COMMON_SHARE, _COMMON_TIMES, _COMMON_PARTS, _PARTS = 0.01, 5, 4, 32
# A pass is given up if it is too slow to finish, once it has had this share of its time.
_TRIAL_SHARE = 0.1
# Or if it finds this many times the rows that it should.
_MOST_TIMES = 4


@dataclass(frozen=True)
class Link:
    """Gives a key the places of the coarser key that it belongs to, as an order has its user's."""

    # Only of the values whose place is below ``limit``.
    hashes: pd.Index
    # One for each of those, and then 1 for any other.
    places: Array
    limit: float

    @classmethod
    def of(cls, hashes: Array, places: Array, limit: float) -> Link:
        distinct, first = np.unique(hashes, return_index=True)
        return cls(pd.Index(distinct), np.append(places[first], 1), limit)


def places_of(hashes: Array, link: Link | None) -> Array:
    """The place of each row's key."""
    if link is None:
        mixed = pd.util.hash_array(hashes ^ _SALT, categorize=False)
        return np.asarray((mixed >> np.uint64(11)).view(np.int64) / 2**53)
    return np.asarray(link.places[link.hashes.get_indexer(hashes)])


def common_values(hashes: Array) -> Array:
    """The values whose groups no sample could hold, to judge by these rows, and the missing one."""
    values, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    in_parts = np.unique(
        inverse * _PARTS + np.arange(len(hashes), dtype=np.int64) * _PARTS // len(hashes)
    )
    least = max(_COMMON_SHARE * len(hashes), _COMMON_TIMES * float(np.median(counts)))
    common = (counts > least) & (np.bincount(in_parts // _PARTS) >= _COMMON_PARTS)
    return np.append(values[common], NULL)


@dataclass(frozen=True)
class FirstRows:
    """All the rows of a table whose place is below ``limit``, in the table's order."""

    positions: Array
    places: Array
    limit: float
    # The hashes of the table's own ids in those rows, one array for each such column.
    ids: list[Array]
    # The rows of these values have places of their own, so a sample has its share of them.
    common: Array
    is_common: Array


def first_rows(
    batches: Iterator[list[pd.Series]],
    sample: Sequence[pd.Series],
    link: Link | None,
    rows: int,
    limit: float,
    *,
    seconds: float,
) -> FirstRows | None:
    """Those of a table's ``rows`` that are below ``limit``; None if that takes too much.

    A batch has the key's columns, of which ``sample`` has some rows, and then any columns of ids.
    """
    in_sample = hash_rows(sample)
    common = common_values(in_sample)
    common_rows = max(np.isin(in_sample, common).mean(), 1 / len(in_sample)) * rows
    limit = min(limit, link.limit if link else 1)
    start, seen, common_seen, kept = Clock.now(), 0, 0, []
    for batch in batches:
        hashes = hash_rows(batch[: len(sample)])
        places, is_common = places_of(hashes, link), np.isin(hashes, common)
        number = int(is_common.sum())
        places[is_common] = (common_seen + np.arange(number) + 0.5) / common_rows
        (chosen,) = np.nonzero(places < limit)
        ids = [hash_rows([column.iloc[chosen]]) for column in batch[len(sample) :]]
        kept.append((chosen + seen, places[chosen], is_common[chosen], *ids))
        seen, common_seen, spent = seen + len(hashes), common_seen + number, Clock.now() - start
        too_slow = spent > _TRIAL_SHARE * seconds and spent * rows > seconds * seen
        if too_slow or sum(len(part[0]) for part in kept) > _MOST_TIMES * limit * rows:
            return None
    if not kept:
        return None
    positions, places, is_common, *ids = map(np.concatenate, zip(*kept, strict=True))
    return FirstRows(positions, places, limit, ids, common, is_common)
