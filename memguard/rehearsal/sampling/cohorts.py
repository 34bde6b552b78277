"""Samples related tables by the same keys, so that their groups are whole and their joins match.

The first table with one of the cell's keys draws a share of that key's values: a cohort. Later
tables take all their rows with those values, or with the ids that such rows have in an earlier one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.cells.keys import Labels
from memguard.cells.summary import CellSummary
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.sampling.key_counts import hash_rows
from memguard.rehearsal.sampling.key_order import FirstRows, Link, first_rows, places_of
from memguard.rehearsal.sampling.scale import Scale, spread_positions
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array
from memguard.words import names

_JOINS = names("isin join map merge")
_WINDOWS = names("diff ewm expanding pct_change rolling shift")
# Without one of these calls, whole groups aren't worth a pass over a file.
_NEED_WHOLE_GROUPS = _JOINS | _WINDOWS | names("filter transform")
# The fewest groups in a sample at factor 1. Windows need whole series more than they need many.
_FEWEST_GROUPS, _FEWEST_SERIES = 96, 12
# And at any factor.
_FEWEST_OF_ALL = 3
_MOST_KEYS_TRIED = 2
# One pass may take this share of the time that is left for them.
_PASS_SHARE = 0.6
# A pass keeps this many times the rows that a sample may have.
_SPARE = 1.5
# A group is left out if it has this share of a sample's rows, and this many times the usual number.
_OVERSIZE_SHARE, _OVERSIZE_TIMES = 0.25, 5
# Groups are skewed if a row's own is this many times as long as the mean.
_SKEWED = 4
_ROWS_CHECKED = 2048
# Values are taken to come from a cohort if they would all be in it by chance less often than this.
_CHANCE = 1e-4
# A column has shown all its values if a sample has this many groups for each.
_HIDING = 4
# Finer groups are whole if there are this many for each drawn one, and this share of rows repeat.
_FINER, _REPEATING = 1.2, 0.1


@dataclass(frozen=True)
class Table:
    """A variable or a file that is about to be sampled."""

    # The same in every run.
    name: Any
    rows: int
    row_bytes: float
    # Some rows from all over it.
    probe: pd.DataFrame
    # Gives the named columns in batches, in order, or None.
    batches: Callable[[Sequence[Any]], Iterator[list[pd.Series]] | None]


@dataclass(frozen=True)
class Cohort:
    """The values of a key whose place is below ``share``. Samples have all the rows of those."""

    labels: tuple[Any, ...]
    share: float
    # The key whose order it follows, and how, if that is another.
    root: Labels
    link: Link | None = None
    # Values of which samples have only a share of the rows.
    common: tuple[Any, ...] = ()
    groups: int = 0
    # A few groups hold many of the rows, so a sample's rows say little of its share of the groups.
    skewed: bool = False

    @property
    def noise(self) -> float:
        """How far off a figure from these groups may be, as a share of it."""
        return (_SKEWED if self.skewed else 1) / math.sqrt(self.groups)

    def real_groups(self, met: float, row_ratio: float) -> float:
        """The number of groups in a table whose sample has ``met`` of them."""
        is_cut = row_ratio * self.share > _SKEWED
        return met * (1 / self.share if self.skewed and not is_cut else row_ratio)


class Cohorts:
    """One run's cohorts. ``passes`` keeps what was found in whole columns, for the next run."""

    def __init__(self, summary: CellSummary, seconds: float) -> None:
        self._keys = summary.keys
        self._joins = bool(summary.words & _JOINS)
        self._fewest = _FEWEST_SERIES if summary.words & _WINDOWS else _FEWEST_GROUPS
        self.from_files = bool(summary.keys and summary.words & _NEED_WHOLE_GROUPS)
        self.seconds = seconds
        self._cohorts: list[Cohort] = []

    def choose(self, table: Table, scale: Scale, passes: dict[Any, Any]) -> bool:
        """Give ``scale`` whole groups as the rows for this table's length, if it has fit ones."""
        most = Scale(1, lookups_whole=False).derived_rows(table.rows, table.row_bytes) / table.rows
        for cohort in self._candidates(table)[:_MOST_KEYS_TRIED]:
            ids = [key for key in self._keys if key != cohort.labels and _is_id(table.probe, key)]
            # Runs up to factor 1 share one pass, from which a larger run knows what to keep.
            key = ("first rows", table.name, cohort.labels, cohort.root)
            if key not in passes:
                passes[key] = self._first_rows(table, cohort, ids, _SPARE * most)
            found: FirstRows | None = passes[key]
            share = self._share(table, cohort, found, scale, most) if found else 0
            if share >= 1:
                scale.keep_rows(table.rows, np.arange(table.rows))
                return True
            if found and share > found.limit:
                found = self._first_rows(table, cohort, ids, share)
            if found and share and len(rows := self._add(cohort, share, found, ids, table.rows)):
                scale.keep_rows(table.rows, rows)
                return True
        return False

    def of(self, columns: Sequence[pd.Series]) -> Cohort | None:
        """The narrowest cohort that these columns, or some of them, have all their values from."""
        if not self._cohorts:
            return None
        length = len(columns[0])
        rows = spread_positions(length, _ROWS_CHECKED) if length > _ROWS_CHECKED else slice(None)
        named = {column.name: column.iloc[rows] for column in columns}
        singles = [hash_rows([column.iloc[rows]]) for column in columns]
        for cohort in sorted(self._cohorts, key=lambda cohort: cohort.share):
            keys = singles if len(cohort.labels) == 1 else []
            if len(cohort.labels) > 1 and named.keys() >= set(cohort.labels):
                keys = [hash_rows([named[label] for label in cohort.labels])]
            for hashes in keys:
                values = np.setdiff1d(hashes, np.array(cohort.common, np.uint64))
                telling = cohort.share ** len(values) < _CHANCE
                if telling and places_of(values, cohort.link).max() < cohort.share:
                    return cohort
        return None

    def of_both(self, left: Sequence[pd.Series], right: Sequence[pd.Series]) -> Cohort | None:
        """The cohort that two keys are from, if they match each other as the real ones do."""
        first, second = self.of(left), self.of(right)
        if not (first and second and (first.root, first.share) == (second.root, second.share)):
            return None
        # A common value's rows are in one table's sample, and not in the other's.
        common = np.array([value for cohort in self._cohorts for value in cohort.common], np.uint64)
        has_common = any(np.isin(hash_rows(key), common).any() for key in (left, right))
        return None if has_common else first

    @property
    def has_few_groups(self) -> bool:
        return any(cohort.groups < _FEWEST_GROUPS for cohort in self._cohorts)

    def may_hide(self, met: int) -> bool:
        """Whether a column with that many values in a sample may have others in other groups."""
        return any(cohort.groups / _HIDING < met <= cohort.groups for cohort in self._cohorts)

    def add_finer(self, frame: pd.DataFrame, columns: Sequence[pd.Series]) -> None:
        """Count a key as drawn if its groups lie within drawn ones, as sessions do within users."""
        if not self._cohorts or not frame.columns.is_unique or self.of(columns):
            return
        labels = {label for cohort in self._cohorts for label in cohort.labels if label in frame}
        cohort = self.of([frame[label] for label in labels if frame[label].ndim == 1])
        if cohort is None or not labels.issuperset(cohort.labels):
            return
        hashes, outer = hash_rows(columns), hash_rows([frame[label] for label in cohort.labels])
        groups = len(np.unique(hashes))
        finer = _FINER * len(np.unique(outer)) < groups < (1 - _REPEATING) * len(hashes)
        if finer and len(np.unique(hashes + outer)) == groups:
            link = Link.of(hashes, np.zeros(len(hashes)), cohort.share)
            key = tuple(column.name for column in columns)
            self._cohorts.append(replace(cohort, labels=key, link=link, common=()))

    def _candidates(self, table: Table) -> list[Cohort]:
        """The cohorts to follow, and then new ones, whose share is still 0."""
        probe = table.probe
        keys = [key for key in self._keys if all(label in probe for label in key)]
        known = {
            cohort.labels: cohort for cohort in reversed(self._cohorts) if cohort.labels in keys
        }
        new = [
            Cohort(key, 0, key)
            for key in keys
            if key not in known
            if len(np.unique(hash_rows([probe[label] for label in key]))) > 2 * _FEWEST_SERIES
        ]
        return sorted(known.values(), key=lambda cohort: self._keys.index(cohort.root)) + new

    def _first_rows(
        self, table: Table, cohort: Cohort, ids: list[Labels], limit: float
    ) -> FirstRows | None:
        start = Clock.now()
        batches = table.batches([*cohort.labels, *(label for (label,) in ids)])
        if batches is None or self.seconds <= 0:
            return None
        probe = [table.probe[label] for label in cohort.labels]
        found = first_rows(
            batches, probe, cohort.link, table.rows, limit, seconds=self.seconds * _PASS_SHARE
        )
        self.seconds -= Clock.now() - start
        return found

    def _share(
        self, table: Table, cohort: Cohort, found: FirstRows, scale: Scale, most: float
    ) -> float:
        """The share of the keys to take: the cohort's own if that gives a fit sample; 0 for none.

        ``most`` is the share of the rows that a sample can afford at factor 1.
        """
        places = np.unique(found.places[~found.is_common])
        if len(places) <= self._fewest:
            return 0
        least = max(places[self._fewest] * scale.factor, places[_FEWEST_OF_ALL])
        most *= scale.factor
        if least / 2 <= cohort.share <= _SPARE * most:
            return cohort.share
        share = scale.rows(table.rows, table.row_bytes) / table.rows
        if cohort.share > most:
            share = most
        elif self._joins:
            # A longer table must be able to follow.
            share = min(share, scale.derived_rows(scale.longest, 1) / scale.longest)
        share = min(max(share, least), cohort.link.limit if cohort.link else 1)
        return float(share) if least <= 2 * _SPARE * most else 0

    def _add(
        self, cohort: Cohort, share: float, found: FirstRows, ids: list[Labels], rows: int
    ) -> Array:
        """Record a cohort and its links to a table's ids, and return the positions of its rows."""
        _, groups, sizes = np.unique(found.places, return_inverse=True, return_counts=True)
        own = sizes[np.unique(groups[~found.is_common])]
        largest = max(_OVERSIZE_SHARE * share * rows, _OVERSIZE_TIMES * float(np.median(own)))
        chosen = (found.places < share) & (sizes[groups] <= largest)
        number = len(np.unique(groups[chosen & ~found.is_common]))
        if number < 2:
            return found.positions[:0]
        skewed = bool(np.mean(own**2) > _SKEWED * np.mean(own) ** 2)
        cohort = replace(
            cohort, share=share, common=tuple(found.common), groups=number, skewed=skewed
        )
        self._cohorts.append(cohort)
        for key, hashes in zip(ids, found.ids, strict=True):
            link = Link.of(hashes, found.places, found.limit)
            self._cohorts.append(replace(cohort, labels=key, link=link, common=()))
        return np.asarray(found.positions[chosen])


def _is_id(probe: pd.DataFrame, key: Labels) -> bool:
    """Whether the key is one column, with another value in each row."""
    if len(key) > 1 or key[0] not in probe:
        return False
    return len(np.unique(hash_rows([probe[key[0]]]))) == len(probe)
