"""Grouping. A sample has fewer groups than the data, or thinner ones."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import arrays_in, shallow_bytes
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Evidence
from memguard.rehearsal.rules.distinct import as_real_counts, real_hash_table
from memguard.rehearsal.rules.folding import (
    binned,
    fold,
    grouper_column,
    index_columns,
    key_columns,
    with_columns,
)
from memguard.rehearsal.rules.group_functions import GROUPS_TRIED, PIECE_BYTES, on_some_groups
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, names, quoted, rough_count

_REDUCTIONS = (
    "agg aggregate all any count describe first idxmax idxmin last max mean median min nunique "
    "prod quantile sem size skew std sum var ohlc unique"
)
_WINDOWS = {"shift": "periods", "diff": "periods", "pct_change": "periods", "rolling": "window"}
_PER_ROW = "transform rank cumsum cumcount cummax cummin cumprod ngroup ffill bfill"
_PANDAS_OWN = names("builtins numpy pandas")


@dataclass
class _Grouping:
    """Kept on pandas' own grouper, which every selection from a groupby shares."""

    columns: list[pd.Series]
    rows: float
    # Set where every combination of the keys' categories gets a row.
    combinations: float | None = None
    cause: str = ""
    counted: tuple[float, float] | None = None


def _grouping_of(grouped: Any) -> _Grouping | None:
    return getattr(getattr(grouped, "_grouper", None), "_memguard_grouping", None)


def _sampled_grouping(grouped: Any, stage: Stage) -> _Grouping | None:
    sampled = isinstance(grouped, pd.GroupBy) and stage.extents.knows(grouped)
    return _grouping_of(grouped) if sampled else None


def count_groups(grouped: Any, stage: Stage, group_bytes: float = 0) -> tuple[float, float]:
    """The real number of groups, and its doubt. The step makes ``group_bytes`` for each."""
    grouping = _grouping_of(grouped)
    if grouping is None:
        return grouped.ngroups, 1
    if grouping.combinations:
        return grouping.combinations, 1.02
    if grouping.counted is None or group_bytes > 0:
        grouping.counted = stage.keys.distinct(grouping.columns, grouping.rows, group_bytes)
    return grouping.counted


def _groupby(call: Call, stage: Stage) -> Any:
    table, by, level = call.receiver, call.argument(0, "by"), call.kwargs.get("level")
    if not isinstance(table, pd.DataFrame | pd.Series):
        return PASS
    try:
        columns = index_columns(table, level) if by is None else key_columns(table, by)
    except (LookupError, TypeError, ValueError):
        return PASS
    for place, key in enumerate(by if type(by) is list else ()):
        if isinstance(key, pd.Grouper) and key.freq is not None:
            to_bins = functools.partial(binned, frequency=key.freq)
            stage.keys.coarsen(grouper_column(table, key), columns[place], to_bins, call.site)
    grouping = _Grouping(columns, stage.extents.rows_of(table))
    categorical = [isinstance(column.dtype, pd.CategoricalDtype) for column in columns]
    run = call.run
    if any(categorical) and not call.kwargs.get("observed", pd.major_version() >= 3):
        sizes = [_all_values(column, grouping.rows, stage) for column in columns]
        grouping.combinations = math.prod(sizes)
        grouping.cause = (
            f"every combination of {quoted([c.name for c in columns])} gets a row, used or not: "
            f"{' x '.join(map(count, sizes))} give {rough_count(grouping.combinations)}"
        )
        most = stage.scale.derived_rows(grouping.combinations, 8 * (len(columns) + 2))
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
                else call.with_argument(0, "by", folded).with_argument(None, "level", None)
            )
            run = smaller.run
    grouped = stage.measure(call, Ruling(run))
    grouped._grouper._memguard_grouping = grouping
    return grouped


def _all_values(column: pd.Series, rows: float, stage: Stage) -> float:
    categories = (
        len(column.dtype.categories) if isinstance(column.dtype, pd.CategoricalDtype) else 0
    )
    return max(categories, stage.keys.distinct([column], rows)[0])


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
    """The keys are hashed by the first call on a groupby, which pandas then remembers."""
    done = {"group_info", "result_index_and_ids"} & set(getattr(grouped._grouper, "_cache", ()))
    if done or all(isinstance(column.dtype, pd.CategoricalDtype) for column in grouping.columns):
        return None
    groups = (
        grouping.counted[0]
        if grouping.counted
        else min(grouping.rows, 4 * grouping.columns[0].nunique())
    )
    return len(grouping.columns[0]), real_hash_table(grouping.rows, groups)


def _reduce(call: Call, stage: Stage) -> Any:
    grouped = call.receiver
    if not isinstance(grouped, pd.GroupBy) or (grouping := _grouping_of(grouped)) is None:
        return PASS
    if not stage.extents.knows(grouped) and not grouping.combinations:
        return PASS
    stage.counted_groups = True
    width = grouped._obj_with_exclusions.size / max(len(grouped.obj), 1) + len(grouping.columns)
    groups, doubt = count_groups(grouped, stage, 8 * width * (6 if call.args or call.kwargs else 1))
    hashing = _hashing(grouped, grouping)
    if _calls_python(call) and grouped.ngroups > 2 * GROUPS_TRIED:
        return on_some_groups(call, stage, grouping.columns, (groups, doubt))

    def shape(result: Any) -> tuple[float]:
        per_group = (
            1 if grouping.combinations else max(1, round(len(result) / max(grouped.ngroups, 1)))
        )
        return (max(groups * per_group, len(result)),)

    ruling = Ruling(
        shape=shape,
        doubt=doubt,
        hashing=hashing,
        basis="the distinct values of its keys",
        evidence=Evidence.RULE,
    )
    ruling.cause = f"makes a row for each of {count(groups)} groups"
    if grouping.combinations and grouping.combinations > grouping.rows:
        ruling.cause, ruling.by_result, ruling.facts = grouping.cause, True, {"unobserved": True}
    elif call.name in ("size", "count"):
        return as_real_counts(stage.measure(call, ruling), _thinning(grouped, stage))
    return ruling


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


def _thinning(grouped: Any, stage: Stage) -> float:
    """How many times fewer rows a group has in the sample."""
    ratio = stage.extents.row_ratio(grouped.obj)
    if ratio == 1:
        return 1
    return max(1, ratio * grouped.ngroups / max(count_groups(grouped, stage)[0], 1))


def with_thinned_window(call: Call, thinning: float) -> Call:
    """`shift(28)` in a group that is 100 times too thin would leave nothing but gaps."""
    keyword = _WINDOWS.get(call.name)
    window = call.argument(0, keyword, 1) if keyword and call.library == "pandas" else None
    if not isinstance(window, int) or thinning < 1.5 or keyword is None:
        return call
    thinned = round(window / thinning)
    if keyword == "window":
        call = call.with_argument(1, "min_periods", 1)
    return call.with_argument(0, keyword, max(thinned, int(keyword == "window")))


def _per_row(call: Call, stage: Stage) -> Any:
    grouped = call.receiver
    if (grouping := _sampled_grouping(grouped, stage)) is None:
        return PASS
    if call.name == "ngroup":
        count_groups(grouped, stage, 64)  # Its codes may go on to size a matrix.
    hashing = _hashing(grouped, grouping)
    if call.name in _WINDOWS:
        return _window(call, stage, grouping, hashing)
    counts = any(arg in ("size", "count") for arg in call.args if isinstance(arg, str))
    stage.counted_groups |= counts
    if _calls_python(call):
        return on_some_groups(
            call, stage, grouping.columns, count_groups(grouped, stage, PIECE_BYTES)
        )
    result = stage.measure(call, Ruling(hashing=hashing))
    return as_real_counts(result, _thinning(grouped, stage)) if counts else result


def _window(call: Call, stage: Stage, grouping: _Grouping, hashing: Any) -> Any:
    grouped, thinning = call.receiver, _thinning(call.receiver, stage)
    periods, values = call.argument(0, "periods", 1), grouped._obj_with_exclusions
    kinds = {
        dtype.kind if isinstance(dtype, np.dtype) else "?" for dtype in np.ravel(values.dtypes)
    }
    if (
        call.name == "rolling"
        or thinning < 1.5
        or not isinstance(periods, int)
        or kinds - set("iuf")
    ):
        return Ruling(with_thinned_window(call, thinning).run, hashing=hashing)
    # A shift by one gives the real dtypes. Its gaps are then given their real share.
    by_one = call.with_argument(0, "periods", int(np.sign(periods)))
    result = stage.measure(call, Ruling(by_one.run, hashing=hashing))
    share = abs(periods) * count_groups(grouped, stage)[0] / grouping.rows
    filled = np.arange(len(values)) * 0.6180339887 % 1 >= share
    for part in arrays_in(result):
        if part.dtype.kind == "f" and part.shape[-1] == len(filled):
            part[np.isnan(part) & filled] = 1
            part[..., ~filled] = np.nan
    return result


def _long_window(call: Call, stage: Stage) -> Any:
    """A window that is a small part of the real column may be longer than its sample."""
    table, window = call.receiver, call.argument(0, _WINDOWS[call.name], 1)
    if not isinstance(table, pd.DataFrame | pd.Series) or not isinstance(window, int):
        return PASS
    ratio = stage.extents.row_ratio(table)
    return Ruling(with_thinned_window(call, ratio).run) if abs(window) > len(table) / 20 else PASS


def _first_rows(call: Call, stage: Stage) -> Any:
    grouped = call.receiver
    if (grouping := _sampled_grouping(grouped, stage)) is None:
        return PASS
    number = call.argument(0, "n", 1 if call.name == "sample" else 5)
    if not isinstance(number, int) or "frac" in call.kwargs:
        return PASS
    groups, doubt = count_groups(
        grouped, stage, shallow_bytes(grouped.obj) / len(grouped.obj) * number
    )
    rows = min(groups * (1 if call.name == "nth" else number), grouping.rows)
    if call.name == "sample":
        call = call.with_argument(
            0, "n", max(1, round(number / _thinning(grouped, stage)))
        ).with_argument(None, "replace", True)
    return Ruling(call.run, (rows,), doubt * 1.2)


def _pairs(call: Call, stage: Stage) -> Any:
    """`value_counts` in each group gives a row for each pair of key and value."""
    grouped = call.receiver
    grouping = _grouping_of(grouped) if isinstance(grouped, pd.GroupBy) else None
    if grouping is None or grouped.obj.ndim != 1 or not stage.extents.knows(grouped):
        return PASS
    rows, doubt = stage.keys.distinct([*grouping.columns, grouped.obj], grouping.rows)
    return Ruling(shape=(rows,), doubt=doubt)


RULES: Rules = [
    ("pandas", "groupby", _groupby),
    ("pandas", _REDUCTIONS, _reduce),
    ("pandas", f"{_PER_ROW} {' '.join(_WINDOWS)} apply filter", _per_row),
    ("pandas", "head tail nth sample nlargest nsmallest", _first_rows),
    ("pandas", " ".join(_WINDOWS), _long_window),
    ("pandas", "value_counts", _pairs),
]
