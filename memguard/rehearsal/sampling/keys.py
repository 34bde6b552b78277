"""Finds a column's distinct values, their counts and its extremes, which a sample can't tell.

Where a column of the rehearsal comes from a variable or a file, these are read from the whole of
it, in batches. Otherwise they are estimated from the sample, with an error factor to match.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.sampling.cohorts import Cohort, Cohorts
from memguard.rehearsal.sampling.key_counts import TOGETHER, KeyCounts, count_keys, hash_rows
from memguard.rehearsal.sampling.shapes import ScaledShapes
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_table, take_rows

# The rows of a sample by which its columns are recognised.
_PROBES = 24
# Passes may take as long again as the run itself, and one of them this share of what is left.
_PASS_SHARE = 0.6
_ENOUGH_GROUPS = 50
# A whole column is read only if an estimate's error could come to this many bytes.
_WORTH_A_PASS = 10_000_000
_MOST_SEARCHED = 64
# Where this share of the rows repeat their neighbour's key, every few rows show all of its values.
_LONG_RUNS, _STRIDE = 0.45, 4
# What a result is taken to hold for each key, where the call says no more.
KEY_BYTES = 64
_MOST_ORIGINS = 256
_MOST_STACKED = _MOST_LISTED = 32
# The seconds that passes have at the start, however short the run, and that a later one has.
_LEAST_SECONDS, _LEAST_SECONDS_LEFT = 0.5, 0.05
# A caller's own pass stops at this share of its time, to leave some for finishing.
_OWN_PASS_SHARE = 0.8
# The error factor of a count from whole groups, before that of their number.
_WHOLE_GROUPS_ERROR = 1.05
# The rows of an aggregate may come to this many times its counted keys.
_LISTED_ERROR = 1.1
# For a column from a lookup table, not all of whose rows need be used.
_LOOKED_UP_ERROR = 1.2
# A sample has met every key if no more than this share of them occur only once or twice.
_RARE_KEYS = 0.01
# A column descends from one of its name if it has more than this share of that one's probe.
_SHARED_VALUES = 0.1


@dataclass
class Origin:
    """A variable or file that a sample was taken from."""

    number: int
    rows: int
    sample_rows: int
    # A few rows of the sample, by which its columns are recognised later.
    probe: pd.DataFrame
    # Gives the named columns in batches, or None.
    batches: Callable[[Sequence[Any]], Iterator[list[pd.Series]] | None]


@dataclass(frozen=True)
class WholeColumns:
    """The columns of a variable or file that some columns of a sample come from."""

    origin: Origin
    labels: tuple[Any, ...]
    # False where rows have since been dropped, repeated or moved.
    exact: bool


class Keys:
    """Traces a run's columns to their origins, and reads those whole within a time limit."""

    def __init__(
        self,
        scaled_shapes: ScaledShapes,
        passes: dict[Any, Any],
        seconds: float,
        clock: Clock,
        cohorts: Cohorts,
    ) -> None:
        self._scaled_shapes = scaled_shapes
        self._passes = passes
        self._left = max(seconds, _LEAST_SECONDS)
        self._clock = clock
        self._origins: list[Origin] = []
        self._postponed: list[Callable[[], None]] = []
        self._cohorts = cohorts
        # The sample's values and the real number of each key whose distinct values were asked for.
        self._listed: deque[tuple[KeyCounts, float]] = deque(maxlen=_MOST_LISTED)
        self._looked_up: dict[Any, KeyCounts] = {}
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
        if (
            len(sample) > _PROBES
            and sample.columns.is_unique
            and len(self._origins) < _MOST_ORIGINS
        ):
            probe = take_rows(sample, _probe_positions(len(sample)))
            self._origins.append(Origin(len(self._origins), rows, len(sample), probe, batches))

    def add_lookup(self, table: pd.DataFrame) -> None:
        """Count the values of a whole table that is joined to a sample of only a few groups."""
        if self._cohorts.has_few_groups and table.columns.is_unique:
            for label in table.columns[:_MOST_SEARCHED]:
                if table[label].dtype.kind != "f":
                    self._looked_up[label] = count_keys([hash_rows([table[label]])], len(table))

    def postpone(self, add_origin: Callable[[], None]) -> None:
        """Add an origin only once a rule looks for one, since making it would import pandas."""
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

    def count_keys(self, columns: Sequence[pd.Series], rows: float) -> KeyCounts:
        """How often each combination of values occurs, in columns that stand for ``rows``."""
        in_sample = replace(count_keys([hash_rows(columns)], rows), adjacency=0)
        whole = self.find(columns) if rows > len(columns[0]) else None
        if whole is None:
            return in_sample
        found: KeyCounts | None = self.scan(whole, "counts", _count_batches(whole.origin.rows))
        if found is None or whole.exact:
            return found or in_sample
        if self.is_unique(columns, rows):
            return found.with_unique_keys(rows)
        if cohort := self._cohorts.of(columns):
            return found.with_keys_left(_drawn_groups(in_sample, cohort), rows)
        return found.as_ancestor_of(in_sample, rows)

    def is_unique(self, columns: Sequence[pd.Series], rows: float) -> bool:
        """Whether these are the keys of an aggregate, or of other rows that were made distinct."""
        values = np.unique(hash_rows(columns))
        return len(values) == len(columns[0]) and any(
            rows <= most and listed.lists_all(values) for listed, most in self._listed
        )

    def deadline(self) -> Callable[[], bool]:
        """Tells when a pass that begins now has had its time."""
        end = Clock.now() + self._left * _PASS_SHARE * _OWN_PASS_SHARE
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
            self._left = max(self._left - spent, _LEAST_SECONDS_LEFT)
            self._clock.postpone(spent - 2 * allowance - 1)
        return self._passes[key]

    def distinct(
        self,
        columns: Sequence[pd.Series],
        rows: float,
        key_bytes: float = math.inf,
        *,
        sets_sizes: bool = False,
    ) -> tuple[float, float]:
        """The number of distinct keys, and its error factor. Each key makes about ``key_bytes``.

        ``sets_sizes`` is for a call that gives the cell this number, or codes that go up to it.
        That may become the side of a matrix, so it is worth a pass however little the call makes.
        """
        in_sample = count_keys([hash_rows(columns)], rows)
        worth_a_pass = 0 if sets_sizes else _WORTH_A_PASS
        found, error_factor = self._distinct(columns, rows, key_bytes, in_sample, worth_a_pass)
        if self._coarsened and not self._cohorts.of(columns):
            met = len(in_sample.counts)
            found = max(found, min(rows, met * math.prod(map(self._unmet_ratio, columns))))
        counted = found, error_factor
        self._listed.append((in_sample, found * max(error_factor, _LISTED_ERROR)))
        self._counted[len(columns[0]), len(in_sample.counts)] = counted
        return counted

    def behind_codes(self, codes: pd.Series, rows: float) -> tuple[float, float]:
        """As ``distinct``, for codes: they have as many values as the key that they number."""
        in_sample = count_keys([hash_rows([codes])], rows)
        counted = self._counted.get((len(codes), len(in_sample.counts)))
        return counted or in_sample.distinct()

    def _distinct(
        self,
        columns: Sequence[pd.Series],
        rows: float,
        key_bytes: float,
        in_sample: KeyCounts,
        worth_a_pass: float,
    ) -> tuple[float, float]:
        met, cohort = len(in_sample.counts), self._cohorts.of(columns)
        if cohort and (key_bytes < math.inf or self.find(columns) is None):
            # A few whole groups may be unlike the rest, so they are counted if they can be.
            whole = self.find(columns) if cohort.groups < _ENOUGH_GROUPS else None
            if not (whole and abs(whole.origin.rows - rows) <= 1):
                error_factor = _WHOLE_GROUPS_ERROR + cohort.noise
                return _drawn_groups(in_sample, cohort), error_factor
        # A sample meets too few keys where their rows lie together in the data, or in its groups.
        in_groups = self._cohorts.may_hide(met)
        whole = self.find(columns) if (in_sample.lies_together or in_groups) and met > 2 else None
        listed = self._looked_up.get(columns[0].name) if len(columns) == 1 else None
        if in_groups and not whole and listed and listed.lists_all(in_sample.hashes):
            return listed.distinct()[0], _LOOKED_UP_ERROR
        if not (whole and (whole.exact or in_groups or self._lies_together(whole))):
            estimate, error_factor = replace(in_sample, adjacency=0).distinct()
            saturated = np.count_nonzero(in_sample.counts <= 2) <= met * _RARE_KEYS
            at_stake = (
                min(rows, estimate * error_factor**2 * 2) - estimate / error_factor
            ) * key_bytes
            if not cohort and (saturated or at_stake < worth_a_pass):
                return estimate, error_factor
        found, error_factor = self.count_keys(columns, rows).distinct()
        return max(found, met), error_factor

    def _unmet_ratio(self, column: pd.Series) -> float:
        """How many real values a key from ``coarsen`` has for each one in the sample."""
        values = np.unique(hash_rows([column]))
        count = self._coarsened.get(values.tobytes())
        return max(1, count() / len(values)) if count else 1

    def _lies_together(self, whole: WholeColumns) -> bool:
        hashes = hash_rows([whole.origin.probe[label] for label in whole.labels])
        return bool(np.mean(hashes[1::2] == hashes[:-1:2]) > TOGETHER)

    def reduce(
        self, column: pd.Series, purpose: str, summary: Callable[[pd.Series], Any]
    ) -> tuple[list[Any], float]:
        """A summary of each batch of the whole column, and the share of its rows that they cover.

        Where rows were dropped, or the column was computed, it is the sample's summary.
        """
        rows = self._scaled_shapes.rows_of(column)
        whole = self.find([column]) if rows > len(column) else None
        if whole and abs(whole.origin.rows - rows) <= 1:
            found = self.scan(
                whole, purpose, lambda batches: [(summary(part), len(part)) for (part,) in batches]
            )
            if found:
                return [part for part, _ in found], sum(length for _, length in found) / rows
        return [summary(column)], len(column) / max(rows, 1)

    def stack(self, parts: Sequence[Any], result: pd.DataFrame, rows: int) -> None:
        """Add an origin for a concatenation, whose whole columns are its parts' in turn."""
        frames = [part for part in parts if isinstance(part, pd.DataFrame) and part.shape[1]]
        if len(frames) > _MOST_STACKED or not result.columns.is_unique:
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
        """Note how to count the real values of a key such as the day of a time.

        Where its rows lie together, a sample meets only one of its values in each run. It is known
        again by those values, which outlast a groupby.
        """
        in_sample = count_keys([hash_rows([result])], len(result))
        may_lack_some = in_sample.adjacency > _LONG_RUNS and len(in_sample.counts) > _ENOUGH_GROUPS
        whole = self.find([source]) if may_lack_some else None
        if whole is None or abs(whole.origin.rows - self._scaled_shapes.rows_of(source)) > 1:
            return

        def count(batches: Iterator[list[pd.Series]]) -> float:
            strided = (hash_rows([convert(part.iloc[::_STRIDE])]) for (part,) in batches)
            return count_keys(strided, whole.origin.rows / _STRIDE).distinct()[0]

        self._coarsened[in_sample.hashes.tobytes()] = lambda: self.scan(whole, site, count) or 0

    def derive(self, source: pd.Series, result: pd.Series, convert: Callable[[Any], Any]) -> None:
        """Add an origin for ``result``, which is ``convert(source)`` row by row."""
        whole = self.find([source])
        if whole is None or abs(whole.origin.rows - self._scaled_shapes.rows_of(source)) > 1:
            return

        def batches(_: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
            parts = whole.origin.batches(whole.labels)
            return parts and ([convert(part)] for (part,) in parts)

        self.add_origin(result.to_frame(f"<{len(self._origins)}>"), whole.origin.rows, batches)


def _drawn_groups(in_sample: KeyCounts, cohort: Cohort) -> float:
    """The real number of groups, where those of the sample are whole."""
    met, ratio = float(in_sample.weights().sum()), in_sample.rows / max(in_sample.seen, 1)
    return (
        in_sample.rows if in_sample.unique else min(cohort.real_groups(met, ratio), in_sample.rows)
    )


def _count_batches(rows: int) -> Callable[[Iterator[list[pd.Series]]], KeyCounts]:
    return lambda batches: count_keys((hash_rows(batch) for batch in batches), rows)


def _until(deadline: float, batches: Iterator[list[pd.Series]]) -> Iterator[list[pd.Series]]:
    for batch in batches:
        yield batch
        if Clock.now() > deadline:
            return


def _probe_positions(length: int) -> Any:
    """The positions of a probe's rows, which are pairs of neighbours."""
    firsts = np.arange(_PROBES // 2, dtype=np.int64) * (length // 2) // (_PROBES // 2) * 2
    return np.minimum(np.stack([firsts, firsts + 1], axis=1).ravel(), length - 1)


def _same_column(origin: Origin, column: pd.Series) -> Any:
    alone = origin.probe.columns if origin.probe.shape[1] == 1 else []
    named = [column.name] if column.name in origin.probe else alone
    if column.name is None and not len(named):
        return _column_with_values_of(origin, column)
    probed = hash_rows([column.iloc[_probe_positions(len(column))]]) if len(named) else ()
    return next((n for n in named if np.array_equal(hash_rows([origin.probe[n]]), probed)), None)


def _column_with_values_of(origin: Origin, column: pd.Series) -> Any:
    """The label of a column that has lost it, as `.values` has. Only varied values can tell."""
    probed = hash_rows([column.iloc[_probe_positions(len(column))]])
    if origin.probe.shape[1] > _MOST_SEARCHED or len(np.unique(probed)) < _PROBES / 3:
        return None
    alike = (
        label for label, dtype in origin.probe.dtypes.items() if dtype.kind == column.dtype.kind
    )
    return next((n for n in alike if np.array_equal(hash_rows([origin.probe[n]]), probed)), None)


def _descends(origin: Origin, column: pd.Series) -> bool:
    """Whether the origin has a column of this name, with some of the same values."""
    if column.name is None or column.name not in origin.probe:
        return False
    return bool(
        np.isin(hash_rows([origin.probe[column.name]]), hash_rows([column])).mean() > _SHARED_VALUES
    )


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
    if isinstance(values, list) or (is_table(values) and getattr(values, "ndim", None) == 1):
        dtype = object if isinstance(values, list) or values.dtype == object else None
        return pd.Series(values, name=getattr(values, "name", None), dtype=dtype, copy=False)
    return None
