"""Rules for `groupby` and its methods. A sample has fewer groups, or shorter ones."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.libraries.pandas import compat
from memguard.libraries.pandas.distinct import SHORT_GROUPS, as_real_counts, real_hash_table
from memguard.libraries.pandas.folding import fold, with_columns
from memguard.libraries.pandas.group_functions import (
    GROUPS_TRIED,
    PIECE_BYTES,
    WINDOWS,
    on_some_groups,
    with_shorter_window,
)
from memguard.libraries.pandas.key_columns import binned, grouper_column, index_columns, key_columns
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rules, SizeOverride
from memguard.rehearsal.model.details import UnobservedGroups
from memguard.rehearsal.model.findings import Evidence
from memguard.rehearsal.sampling.keys import KEY_BYTES
from memguard.rehearsal.sampling.scale import GOLDEN_RATIO
from memguard.values import lazy_pandas as pd
from memguard.values.tables import arrays_in, shallow_bytes
from memguard.words import count, names, quoted, rough_count

_REDUCTIONS = (
    "agg aggregate all any count describe first idxmax idxmin last max mean median min nunique "
    "prod quantile sem size skew std sum var ohlc unique"
)
_PER_ROW = "transform rank cumsum cumcount cummax cummin cumprod ngroup ffill bfill"
_PANDAS_OWN = names("builtins numpy pandas")
_COMBINATIONS_ERROR = 1.02
# For the first rows of each group, some of which have fewer than were asked for.
_FIRST_ROWS_ERROR = 1.2
# A window that is longer than this share of a sample is shortened.
_LONG_WINDOW = 0.05
# Until they are counted, there are taken to be this many keys for each that the sample has.
_KEYS_PER_SAMPLED_KEY = 4
# A reduction with arguments is taken to make this many values of each column.
_VALUES_PER_AGGREGATE = 6


@dataclass
class _Grouping:
    """A groupby's keys. It is attached to the grouper, which each selection of columns shares."""

    columns: list[pd.Series]
    rows: float
    # Whether the sample has all the rows of each of its groups.
    whole: bool = False
    # Set where every combination of the keys' categories gets a row.
    combinations: float | None = None
    cause: str = ""
    counted: tuple[float, float] | None = None


def _grouping_of(grouped: Any, context: RunContext) -> _Grouping | None:
    if not isinstance(grouped, pd.GroupBy):
        return None
    return context.attached(compat.grouper_of(grouped), _Grouping)


def _sampled_grouping(grouped: Any, context: RunContext) -> _Grouping | None:
    return _grouping_of(grouped, context) if context.scaled_shapes.knows(grouped) else None


def count_groups(
    grouped: Any, context: RunContext, group_bytes: float = 0, *, sets_sizes: bool = False
) -> tuple[float, float]:
    """The real number of groups, and its error factor. See ``Keys.distinct`` for the options."""
    grouping = _grouping_of(grouped, context)
    if grouping is None:
        return grouped.ngroups, 1
    if grouping.combinations:
        return grouping.combinations, _COMBINATIONS_ERROR
    if grouping.counted is None or group_bytes > 0 or sets_sizes:
        grouping.counted = context.keys.distinct(
            grouping.columns, grouping.rows, group_bytes, sets_sizes=sets_sizes
        )
    return grouping.counted


def _groupby(call: Call, context: RunContext) -> Any:
    table, by, level = call.receiver, call.first_argument(), call.kwargs.get("level")
    if not isinstance(table, pd.DataFrame | pd.Series):
        return PASS
    if by is None and level is None:
        raise CannotTell
    try:
        columns = index_columns(table, level) if by is None else key_columns(table, by)
    except CannotTell:
        # Its reductions are measured like any other call.
        return PASS
    for place, key in enumerate(by if type(by) is list else ()):
        if isinstance(key, pd.Grouper) and key.freq is not None:
            to_bins = functools.partial(binned, frequency=key.freq)
            context.keys.coarsen(grouper_column(table, key), columns[place], to_bins, call.site)
    if table.ndim == 2:
        context.cohorts.add_finer(table, columns)
    grouping = _Grouping(columns, context.scaled_shapes.rows_of(table))
    grouping.whole = context.cohorts.of(columns) is not None
    categorical = [isinstance(column.dtype, pd.CategoricalDtype) for column in columns]
    run = call.run
    if any(categorical) and not call.kwargs.get("observed", pd.major_version() >= 3):
        sizes = [_all_values(column, grouping.rows, context) for column in columns]
        grouping.combinations = math.prod(sizes)
        grouping.cause = (
            f"every combination of {quoted([c.name for c in columns])} gets a row, used or not: "
            f"{' x '.join(map(count, sizes))} give {rough_count(grouping.combinations)}"
        )
        most = context.scale.derived_rows(grouping.combinations, 8 * (len(columns) + 2))
        if grouping.combinations > most and len(columns) > 1:
            folded = _fold_all(columns, sizes, most)
            by_label = (
                isinstance(table, pd.DataFrame)
                and by is not None
                and all(isinstance(k, str) and k in table for k in by)
            )
            smaller = (
                call.on(with_columns(table, dict(zip(by, folded, strict=True))))
                if by_label
                else call.with_argument("by", folded).with_argument("level", None)
            )
            run = smaller.run
    grouped = context.measure(call, SizeOverride(run))
    context.attach(compat.grouper_of(grouped), grouping)
    return grouped


def _all_values(column: pd.Series, rows: float, context: RunContext) -> float:
    categories = (
        len(column.dtype.categories) if isinstance(column.dtype, pd.CategoricalDtype) else 0
    )
    return max(categories, context.keys.distinct([column], rows)[0])


def _fold_all(columns: list[pd.Series], sizes: list[float], most: int) -> list[pd.Series]:
    shrink = (most / math.prod(sizes)) ** (1 / len(sizes))
    folded, room = {}, float(most)
    for place, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        last = place == len(sizes) - 1
        keep = max(1, round(room if last else min(sizes[index], max(2, sizes[index] * shrink))))
        folded[index] = fold(columns[index], keep)
        room /= keep
    return [folded[index] for index in range(len(sizes))]


def _hashing(grouped: Any, grouping: _Grouping) -> tuple[int, float] | None:
    """The ``SizeOverride.hashing`` of a groupby's first call. Later ones hash nothing."""
    done = compat.has_numbered_groups(grouped)
    if done or all(isinstance(column.dtype, pd.CategoricalDtype) for column in grouping.columns):
        return None
    groups = (
        grouping.counted[0]
        if grouping.counted
        else min(grouping.rows, _KEYS_PER_SAMPLED_KEY * grouping.columns[0].nunique())
    )
    return len(grouping.columns[0]), real_hash_table(grouping.rows, groups)


def _reduce(call: Call, context: RunContext) -> Any:
    grouped = call.receiver
    if (grouping := _grouping_of(grouped, context)) is None:
        return PASS
    if not context.scaled_shapes.knows(grouped) and not grouping.combinations:
        return PASS
    context.counted_groups = True
    width = compat.grouped_values(grouped).size / max(len(grouped.obj), 1) + len(grouping.columns)
    groups, error_factor = count_groups(
        grouped, context, 8 * width * (_VALUES_PER_AGGREGATE if call.args or call.kwargs else 1)
    )
    hashing = _hashing(grouped, grouping)
    if _calls_python(call) and grouped.ngroups > 2 * GROUPS_TRIED:
        return on_some_groups(call, context, grouping.columns, (groups, error_factor))

    def shape(result: Any) -> tuple[float]:
        per_group = (
            1 if grouping.combinations else max(1, round(len(result) / max(grouped.ngroups, 1)))
        )
        return (max(groups * per_group, len(result)),)

    override = SizeOverride(
        shape=shape,
        error_factor=error_factor,
        hashing=hashing,
        basis="the distinct values of its keys",
        evidence=Evidence.RULE,
    )
    override.cause = f"makes a row for each of {count(groups)} groups"
    if grouping.combinations and grouping.combinations > grouping.rows:
        override.cause, override.by_result = grouping.cause, True
        override.details.append(UnobservedGroups())
    elif call.name in ("size", "count"):
        return as_real_counts(context.measure(call, override), _group_ratio(grouped, context))
    return override


def _calls_python(call: Call) -> bool:
    given = [
        part
        for value in (*call.args, *call.kwargs.values())
        for part in (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else [value]
        )
    ]
    own = (getattr(part, "__module__", "").partition(".")[0] for part in given if callable(part))
    return (
        call.name in ("apply", "filter", "unique", "describe")
        or any(module not in _PANDAS_OWN for module in own)
        or any(part in (list, set, tuple) for part in given if isinstance(part, type))
    )


def _group_ratio(grouped: Any, context: RunContext) -> float:
    """How many times fewer rows a group has in the sample."""
    ratio = context.scaled_shapes.row_ratio(grouped.obj)
    if ratio == 1 or getattr(_grouping_of(grouped, context), "whole", False):
        return 1
    return max(1, ratio * grouped.ngroups / max(count_groups(grouped, context)[0], 1))


def _per_row(call: Call, context: RunContext) -> Any:
    grouped = call.receiver
    if (grouping := _sampled_grouping(grouped, context)) is None:
        return PASS
    if call.name == "ngroup":
        count_groups(grouped, context, KEY_BYTES, sets_sizes=True)
    hashing = _hashing(grouped, grouping)
    if call.name in WINDOWS:
        return _window(call, context, grouping, hashing)
    counts = any(arg in ("size", "count") for arg in call.operands() if isinstance(arg, str))
    context.counted_groups |= counts
    if _calls_python(call):
        return on_some_groups(
            call, context, grouping.columns, count_groups(grouped, context, PIECE_BYTES)
        )
    result = context.measure(call, SizeOverride(hashing=hashing))
    return as_real_counts(result, _group_ratio(grouped, context)) if counts else result


def _window(call: Call, context: RunContext, grouping: _Grouping, hashing: Any) -> Any:
    grouped, group_ratio = call.receiver, _group_ratio(call.receiver, context)
    periods, values = call.optional_argument("periods", 1), compat.grouped_values(grouped)
    kinds = {
        dtype.kind if isinstance(dtype, np.dtype) else "?" for dtype in np.ravel(values.dtypes)
    }
    if (
        call.name == "rolling"
        or group_ratio < SHORT_GROUPS
        or not isinstance(periods, int)
        or kinds - set("iuf")
    ):
        return SizeOverride(with_shorter_window(call, group_ratio).run, hashing=hashing)
    # A shift by one gives the real dtypes. Its gaps are then given their real share.
    by_one = call.with_argument("periods", int(np.sign(periods)))
    result = context.measure(call, SizeOverride(by_one.run, hashing=hashing))
    share = abs(periods) * count_groups(grouped, context)[0] / grouping.rows
    filled = np.arange(len(values)) * GOLDEN_RATIO % 1 >= share
    for part in arrays_in(result):
        if part.dtype.kind == "f" and part.shape[-1] == len(filled):
            part[np.isnan(part) & filled] = 1
            part[..., ~filled] = np.nan
    return result


def _long_window(call: Call, context: RunContext) -> Any:
    """Shorten a window that is a small part of the real column, but not of its sample."""
    table, window = call.receiver, call.argument(WINDOWS[call.name], 1)
    if not isinstance(table, pd.DataFrame | pd.Series) or not isinstance(window, int):
        return PASS
    ratio = context.scaled_shapes.row_ratio(table)
    return (
        SizeOverride(with_shorter_window(call, ratio).run)
        if abs(window) > len(table) * _LONG_WINDOW
        else PASS
    )


def _first_rows(call: Call, context: RunContext) -> Any:
    grouped = call.receiver
    if (grouping := _sampled_grouping(grouped, context)) is None:
        return PASS
    number = call.argument("n", 1 if call.name == "sample" else 5)
    if not isinstance(number, int) or "frac" in call.kwargs:
        return PASS
    groups, error_factor = count_groups(
        grouped, context, shallow_bytes(grouped.obj) / max(len(grouped.obj), 1) * number
    )
    if grouping.whole:
        ratio = groups / max(grouped.ngroups, 1)
        return SizeOverride(shape=lambda first: (len(first) * ratio,), error_factor=error_factor)
    rows = min(groups * (1 if call.name == "nth" else number), grouping.rows)
    if call.name == "sample":
        call = call.with_argument(
            "n", max(1, round(number / _group_ratio(grouped, context)))
        ).with_argument("replace", True)
    return SizeOverride(call.run, (rows,), error_factor * _FIRST_ROWS_ERROR)


def _pairs(call: Call, context: RunContext) -> Any:
    """Give `value_counts` in groups a row for each pair of key and value."""
    grouped = call.receiver
    grouping = _grouping_of(grouped, context)
    if grouping is None or grouped.obj.ndim != 1 or not context.scaled_shapes.knows(grouped):
        return PASS
    rows, error_factor = context.keys.distinct([*grouping.columns, grouped.obj], grouping.rows)
    return SizeOverride(shape=(rows,), error_factor=error_factor)


RULES: Rules = [
    ("pandas", "groupby", _groupby),
    ("pandas", _REDUCTIONS, _reduce),
    ("pandas", f"{_PER_ROW} {' '.join(WINDOWS)} apply filter", _per_row),
    ("pandas", "head tail nth sample nlargest nsmallest", _first_rows),
    ("pandas", " ".join(WINDOWS), _long_window),
    ("pandas", "value_counts", _pairs),
]
