"""What a sample can't tell about a column: its distinct values, their counts, and its extremes.

Where a column of the rehearsal comes from a variable or a file, these are read from the whole of
it, in batches. Otherwise they are estimated from the sample, with a doubt to match.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import take_rows
from memguard.rehearsal.clock import Clock
from memguard.rehearsal.samples.extents import Extents
from memguard.rehearsal.samples.tally import Tally, hash_rows, tally_of
from memguard.rehearsal.words import names

_PROBES = 24
# Passes may take as long again as the run itself, and one of them this share of what is left.
_PASS_SHARE = 0.6
_ENOUGH_GROUPS = 50
_WORTH_A_PASS = 10_000_000
_MOST_SEARCHED = 64
# Where this share of the rows repeat their neighbour's key, every few rows show all of its values.
_LONG_RUNS, _STRIDE = 0.45, 4
# In a cell with these, a count of keys may become the side of a matrix.
_MATRICES = names(
    "zeros ones empty full csr_matrix csc_matrix coo_matrix csr_array csc_array coo_array"
)


@dataclass
class Origin:
    """A variable or file that a scale model was taken from."""

    number: int
    rows: int
    sample_rows: int
    # A few rows of the sample, by which its columns are recognised later.
    probe: pd.DataFrame
    # Gives the named columns in batches, or None.
    batches: Callable[[Sequence[Any]], Iterator[list[pd.Series]] | None]


@dataclass(frozen=True)
class WholeColumns:
    origin: Origin
    labels: tuple[Any, ...]
    # False where rows have since been dropped, repeated or moved.
    exact: bool


class Keys:
    def __init__(
        self,
        extents: Extents,
        passes: dict[Any, Any],
        seconds: float,
        clock: Clock,
        words: set[str],
    ) -> None:
        self._extents = extents
        self._passes = passes
        self._left = max(seconds, 0.5)
        self._clock = clock
        self._worth_a_pass = 0 if words & _MATRICES else _WORTH_A_PASS
        self._origins: list[Origin] = []
        self._postponed: list[Callable[[], None]] = []
        # The keys whose groups the scale models have whole.
        self.whole_groups: set[tuple[Any, ...]] = set()
        # Counts of distinct keys, by the sample's rows and the keys that it has met.
        self._counted: dict[tuple[int, int], tuple[float, float]] = {}
        # What counts a coarsened key's values, by those that the sample has.
        self._coarsened: dict[bytes, Callable[[], float]] = {}

    def add_origin(
        self,
        sample: pd.DataFrame,
        rows: int,
        batches: Callable[[Sequence[Any]], Iterator[list[pd.Series]] | None],
    ) -> None:
        if len(sample) > _PROBES and sample.columns.is_unique and len(self._origins) < 256:
            probe = take_rows(sample, _probe_positions(len(sample)))
            self._origins.append(Origin(len(self._origins), rows, len(sample), probe, batches))

    def postpone(self, add_origin: Callable[[], None]) -> None:
        """An origin is a frame, so it waits until a rule has a reason to load pandas."""
        self._postponed.append(add_origin)

    def find(self, columns: Sequence[pd.Series]) -> WholeColumns | None:
        """The whole columns that these are a sample of."""
        while self._postponed:
            self._postponed.pop(0)()
        related = []
        for origin in self._origins:
            if origin.sample_rows == len(columns[0]):
                labels = [_same_column(origin, column) for column in columns]
                if None not in labels:
                    return WholeColumns(origin, tuple(labels), exact=True)
            if all(_descends(origin, column) for column in columns):
                related.append(origin)
        if not related:
            return None
        origin = max(related, key=lambda origin: origin.rows)
        return WholeColumns(origin, tuple(column.name for column in columns), exact=False)

    def tally(self, columns: Sequence[pd.Series], rows: float) -> Tally:
        """How often each combination of values occurs, in columns that stand for ``rows``."""
        in_sample = replace(tally_of([hash_rows(columns)], rows), adjacency=0)
        whole = self.find(columns) if rows > len(columns[0]) else None
        if whole is None:
            return in_sample
        found: Tally | None = self.scan(whole, "tally", _tally_batches(whole.origin.rows))
        if found is None or whole.exact:
            return found or in_sample
        if tuple(column.name for column in columns) in self.whole_groups:
            return found.with_keys_left(len(in_sample.counts) * rows / len(columns[0]), rows)
        return found.as_ancestor_of(in_sample, rows)

    def deadline(self) -> Callable[[], bool]:
        """Tells when a pass that begins now has had its time."""
        end = Clock.now() + self._left * _PASS_SHARE * 0.8
        return lambda: Clock.now() > end

    def scan(
        self, whole: WholeColumns, purpose: Any, reduce: Callable[[Iterator[list[pd.Series]]], Any]
    ) -> Any:
        """Reduce whole columns once for all runs. The batches stop early if time runs out."""
        key = (whole.origin.number, whole.origin.rows, whole.labels, purpose)
        if key not in self._passes:
            allowance = self._left * _PASS_SHARE
            self._clock.postpone(2 * allowance + 1)
            start = Clock.now()
            batches = whole.origin.batches(whole.labels)
            self._passes[key] = batches and reduce(_until(start + allowance, batches))
            spent = Clock.now() - start
            self._left = max(self._left - spent, 0.05)
            self._clock.postpone(spent - 2 * allowance - 1)
        return self._passes[key]

    def distinct(
        self, columns: Sequence[pd.Series], rows: float, key_bytes: float = math.inf
    ) -> tuple[float, float]:
        """The number of distinct keys, and its doubt. Each key makes about ``key_bytes``."""
        in_sample = tally_of([hash_rows(columns)], rows)
        found, doubt = self._distinct(columns, rows, key_bytes, in_sample)
        if self._coarsened and not self._has_whole_groups(columns):
            met = len(in_sample.counts)
            found = max(found, min(rows, met * math.prod(map(self._unmet_ratio, columns))))
        counted = found, doubt
        self._counted[len(columns[0]), len(in_sample.counts)] = counted
        return counted

    def behind_codes(self, codes: pd.Series, rows: float) -> tuple[float, float]:
        """As ``distinct``, for codes: they have as many values as the key that they number."""
        in_sample = tally_of([hash_rows([codes])], rows)
        counted = self._counted.get((len(codes), len(in_sample.counts)))
        return counted or in_sample.distinct()

    def _distinct(
        self, columns: Sequence[pd.Series], rows: float, key_bytes: float, in_sample: Tally
    ) -> tuple[float, float]:
        met, labels = len(in_sample.counts), tuple(column.name for column in columns)
        # Part of the key is enough: a finer group lies within one that is whole.
        by_share = key_bytes < math.inf or self.find(columns) is None
        if self._has_whole_groups(columns) and met >= _ENOUGH_GROUPS and by_share:
            return met * rows / len(columns[0]), 1.05 + 1 / math.sqrt(met)
        # Where a key's rows lie together in the data, a sample's runs meet too few keys.
        whole = self.find(columns) if in_sample.adjacency > 0.5 and met > 2 else None
        if not (whole and (whole.exact or self._lies_together(whole))):
            estimate, doubt = replace(in_sample, adjacency=0).distinct()
            saturated = np.count_nonzero(in_sample.counts <= 2) <= met / 100
            at_stake = (min(rows, estimate * doubt**2 * 2) - estimate / doubt) * key_bytes
            if labels not in self.whole_groups and (saturated or at_stake < self._worth_a_pass):
                return estimate, doubt
        found, doubt = self.tally(columns, rows).distinct()
        return max(found, met), doubt

    def _has_whole_groups(self, columns: Sequence[pd.Series]) -> bool:
        labels = {column.name for column in columns}
        return any(labels.issuperset(key) for key in self.whole_groups)

    def _unmet_ratio(self, column: pd.Series) -> float:
        """How many real values a key from ``coarsen`` has for each one in the sample."""
        values = np.unique(hash_rows([column]))
        count = self._coarsened.get(values.tobytes())
        return max(1, count() / len(values)) if count else 1

    def _lies_together(self, whole: WholeColumns) -> bool:
        hashes = hash_rows([whole.origin.probe[label] for label in whole.labels])
        return bool(np.mean(hashes[1::2] == hashes[:-1:2]) > 0.5)

    def reduce(
        self, column: pd.Series, purpose: str, summary: Callable[[pd.Series], Any]
    ) -> tuple[list[Any], float]:
        """A summary of each batch of the whole column, and the share of its rows that they cover.

        Where rows were dropped, or the column was computed, it is the sample's summary.
        """
        rows = self._extents.rows_of(column)
        whole = self.find([column]) if rows > len(column) else None
        if whole and abs(whole.origin.rows - rows) <= 1:
            found = self.scan(
                whole, purpose, lambda batches: [(summary(part), len(part)) for (part,) in batches]
            )
            if found:
                return [part for part, _ in found], sum(length for _, length in found) / rows
        return [summary(column)], len(column) / max(rows, 1)

    def stack(self, parts: Sequence[Any], result: pd.DataFrame, rows: int) -> None:
        """``result`` is the parts one after another, and so are its whole columns."""
        frames = [part for part in parts if isinstance(part, pd.DataFrame) and part.shape[1]]
        if len(frames) > 32 or not result.columns.is_unique:
            return
        origins = [self._origin_of(frame) for frame in frames]
        if not origins or None in origins:
            return

        def batches(labels: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
            if not all(label in origin.probe for origin in origins if origin for label in labels):
                return None
            each = [origin.batches(labels) for origin in origins if origin]
            return None if None in each else itertools.chain(*filter(None, each))

        self.add_origin(result, rows, batches)

    def _origin_of(self, frame: pd.DataFrame) -> Origin | None:
        first = frame.iloc[:, 0]
        alike = (origin for origin in reversed(self._origins) if origin.sample_rows == len(frame))
        return next((origin for origin in alike if _same_column(origin, first) is not None), None)

    def coarsen(
        self, source: pd.Series, result: pd.Series, convert: Callable[[Any], Any], site: int
    ) -> None:
        """As ``derive``, for a key such as the day of a time.

        Where its rows lie together, a sample meets only one of its values in each run. It is known
        again by those values, which outlast a groupby.
        """
        in_sample = tally_of([hash_rows([result])], len(result))
        may_lack_some = in_sample.adjacency > _LONG_RUNS and len(in_sample.counts) > _ENOUGH_GROUPS
        whole = self.find([source]) if may_lack_some else None
        if whole is None or abs(whole.origin.rows - self._extents.rows_of(source)) > 1:
            return

        def count(batches: Iterator[list[pd.Series]]) -> float:
            thinned = (hash_rows([convert(part.iloc[::_STRIDE])]) for (part,) in batches)
            return tally_of(thinned, whole.origin.rows / _STRIDE).distinct()[0]

        self._coarsened[in_sample.hashes.tobytes()] = lambda: self.scan(whole, site, count) or 0

    def derive(self, source: pd.Series, result: pd.Series, convert: Callable[[Any], Any]) -> None:
        """``result`` is ``convert(source)`` row by row, so its whole column can be made too."""
        whole = self.find([source])
        if whole is None or abs(whole.origin.rows - self._extents.rows_of(source)) > 1:
            return

        def batches(_: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
            parts = whole.origin.batches(whole.labels)
            return parts and ([convert(part)] for (part,) in parts)

        self.add_origin(result.to_frame(f"<{len(self._origins)}>"), whole.origin.rows, batches)


def _tally_batches(rows: int) -> Callable[[Iterator[list[pd.Series]]], Tally]:
    return lambda batches: tally_of((hash_rows(batch) for batch in batches), rows)


def _until(deadline: float, batches: Iterator[list[pd.Series]]) -> Iterator[list[pd.Series]]:
    for batch in batches:
        yield batch
        if Clock.now() > deadline:
            return


def _probe_positions(length: int) -> Any:
    """Pairs of neighbours."""
    firsts = np.arange(_PROBES // 2) * (length // 2) // (_PROBES // 2) * 2
    return np.minimum(np.stack([firsts, firsts + 1], axis=1).ravel(), length - 1)


def _same_column(origin: Origin, column: pd.Series) -> Any:
    alone = origin.probe.columns if origin.probe.shape[1] == 1 else []
    named = [column.name] if column.name in origin.probe else alone
    if column.name is None and not len(named):
        return _column_with_values_of(origin, column)
    probed = hash_rows([column.iloc[_probe_positions(len(column))]]) if len(named) else ()
    return next((n for n in named if np.array_equal(hash_rows([origin.probe[n]]), probed)), None)


def _column_with_values_of(origin: Origin, column: pd.Series) -> Any:
    """`frame["key"].values` has lost its name. Only varied values can tell which it was."""
    probed = hash_rows([column.iloc[_probe_positions(len(column))]])
    if origin.probe.shape[1] > _MOST_SEARCHED or len(np.unique(probed)) < _PROBES / 3:
        return None
    alike = (
        label for label, dtype in origin.probe.dtypes.items() if dtype.kind == column.dtype.kind
    )
    return next((n for n in alike if np.array_equal(hash_rows([origin.probe[n]]), probed)), None)


def _descends(origin: Origin, column: pd.Series) -> bool:
    """A column with the same name that still has some of the same values."""
    if column.name is None or column.name not in origin.probe:
        return False
    return bool(np.isin(hash_rows([origin.probe[column.name]]), hash_rows([column])).mean() > 0.1)


def as_column(values: Any) -> pd.Series | None:
    """A one-dimensional table or a list as a Series, without a copy where it can be."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.DataFrame):
        return values.iloc[:, 0] if values.shape[1] == 1 else None
    if isinstance(values, pd.MultiIndex):
        return None
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if isinstance(values, list) or getattr(values, "ndim", None) == 1:
        dtype = object if isinstance(values, list) or values.dtype == object else None
        return pd.Series(values, name=getattr(values, "name", None), dtype=dtype, copy=False)
    return None
