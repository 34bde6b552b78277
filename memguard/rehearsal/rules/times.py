"""Rows made from a span of time, which one stray timestamp can stretch over decades."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Evidence
from memguard.rehearsal.numbers import at_full_size
from memguard.rehearsal.rules.constructors import scale_shape
from memguard.rehearsal.rules.folding import with_columns
from memguard.rehearsal.rules.groups import count_groups
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, rough_count

_RANGES = {"resample", "asfreq", "date_range", "Grouper"}
_KEYED = {"groupby", "pivot", "pivot_table", "crosstab", "unstack", "get_dummies"}
_DATE_PARTS = {"date", "dayofyear", "day_of_year"}
_PARTS = "floor ceil round normalize to_period strftime"
_REDUCTIONS = "count first last max mean min prod sem std sum var"
_RESAMPLED = (
    f"{_REDUCTIONS} agg aggregate apply asfreq bfill ffill interpolate median nearest nunique ohlc "
    "quantile size"
)


def _step(frequency: Any) -> pd.Timedelta | None:
    """The length of a fixed frequency; None for months and the like, which make few rows."""
    offset = pd.tseries.frequencies.to_offset(frequency)
    if isinstance(offset, pd.offsets.Day):
        return pd.Timedelta(days=offset.n)
    return pd.Timedelta(offset) if isinstance(offset, pd.offsets.Tick) else None


def _times_of(table: Any, on: Any) -> pd.Series:
    return table[on] if on is not None else pd.Series(table.index, copy=False)


def _with_real_ends(table: Any, on: Any, stage: Stage) -> tuple[Any, Any, Any, float]:
    """The sample with the real first and last times in it, those times, and their doubt."""
    column = _times_of(table, on)
    ends, share = stage.keys.reduce(column, "ends", lambda part: (part.min(), part.max()))
    if not isinstance(pd.Series([end for pair in ends for end in pair]).min(), pd.Timestamp):
        ends, share = [(column.min(), column.max())], 0
    listed = pd.Series([end for pair in ends for end in pair])
    first, last = listed.min(), listed.max()
    if first < column.min() or last > column.max():
        column = column.copy()
        column.iloc[np.argmin(column.array)], column.iloc[np.argmax(column.array)] = first, last
        table = (
            with_columns(table, {on: column})
            if on is not None
            else table.set_axis(pd.Index(column))
        )
    return table, first, last, 1 if share > 0.97 else 1.5


def _coarser(step: pd.Timedelta, bins: float, ratio: float, stage: Stage) -> pd.Timedelta:
    """A frequency at which the sample's bins are as full as the real ones, if that's affordable."""
    wanted = min(
        max(bins / ratio, min(bins, 1000 * stage.direction.factor)),
        stage.scale.derived_rows(bins, 32),
    )
    return step * max(1, round(bins / wanted))


def _resample(call: Call, stage: Stage) -> Any:
    grouped = isinstance(call.receiver, pd.GroupBy)
    table = call.receiver.obj if grouped else call.receiver
    keyword = "rule" if call.name == "resample" else "freq"
    step, on = _step(call.argument(0, keyword)), call.kwargs.get("on")
    if step is None or not len(table) or (dtype := _times_of(table, on).dtype).kind != "M":
        return PASS
    if grouped:
        return _resample_groups(call, stage, step, on)
    rows, ratio = stage.extents.rows_of(table), stage.extents.row_ratio(table)
    sample, first, last, doubt = _with_real_ends(table, on, stage)
    bins = (last - first) / step + 1
    cause = (
        f"the times run from {first:%Y-%m-%d} to {last:%Y-%m-%d}, which makes {rough_count(bins)} "
        f"bins for {count(rows)} rows"
    )
    coarser = _coarser(step, bins, ratio, stage)
    ruling = Ruling(
        shape=(bins,),
        doubt=doubt,
        cause=cause,
        basis="the first and last of its times",
        evidence=Evidence.RULE,
    )
    ruling.by_result = bins > 4 * rows
    ruling.facts = {"bins": round(bins), "rows": round(rows), "dtype": str(dtype)}
    if call.name == "asfreq":
        ruling.run = call.on(sample).with_argument(0, keyword, coarser).run
        return ruling
    # pandas makes the bins now, and the rows when it is told how to fill them.
    binning = Ruling(ratio=max(ratio, bins / ((last - first) / coarser + 1)), cause=cause)
    if not _times_of(sample, on).is_monotonic_increasing:
        sorting = f"the times aren't in order, so all {count(rows)} rows are sorted first"
        if ruling.by_result:
            # The sorted copy grows with the rows, and not with the bins.
            in_order = functools.partial(sample.take, _times_of(sample, on).array.argsort())
            sample = stage.measure(call, Ruling(in_order, (rows,), cause=sorting))
        else:
            binning.cause = sorting
    binning.run = call.on(sample).with_argument(0, keyword, coarser).run
    resampler = stage.measure(call, binning)
    if ruling.by_result:
        ruling.written = _occupied_share(sample, on, last - first)
    resampler._grouper._memguard_ruling = ruling
    return resampler


def _occupied_share(table: Any, on: Any, span: pd.Timedelta) -> float:
    """A reduction's sums start as zeros, and those far from any row are never written to."""
    early, late = _times_of(table, on).quantile([0.01, 0.99])
    return float(min(1, 0.2 + (late - early) / span))


def _resample_groups(call: Call, stage: Stage, step: pd.Timedelta, on: Any) -> Any:
    grouped = call.receiver
    table = grouped.obj
    times = _times_of(table, on).groupby(grouped.ngroup().to_numpy())
    # The gaps beyond a thin group's first and last rows are as long as those between its rows.
    spans = (
        (times.max() - times.min())
        / step
        * (1 + 2 / (times.size() - 1).clip(lower=1) * (stage.extents.row_ratio(table) > 1))
    )
    groups, doubt = count_groups(grouped, stage)
    bins = (spans.mean() + 1) * groups
    coarser = step * max(1, math.ceil(spans.sum() / stage.scale.derived_rows(bins, 32)))
    resampler = stage.measure(call, Ruling(call.with_argument(0, "rule", coarser).run))
    cause = f"each of {count(groups)} groups gets its own bins: {rough_count(bins)} in all"
    resampler._groupby._grouper._memguard_ruling = Ruling(
        shape=(bins,), doubt=doubt * 1.25, cause=cause
    )
    return resampler


def _fill_bins(call: Call, stage: Stage) -> Any:
    resampler = call.receiver
    if not isinstance(resampler, pd.Resampler | pd.GroupBy):
        return PASS
    by_group = vars(resampler).get("_groupby")
    grouper = (resampler if by_group is None else by_group)._grouper
    ruling = getattr(grouper, "_memguard_ruling", PASS)
    return (
        ruling if ruling is PASS or call.name in _REDUCTIONS.split() else replace(ruling, written=1)
    )


def _group_by_time(call: Call, stage: Stage) -> Any:
    """`groupby(pd.Grouper(freq=...))` alone is a resample."""
    by = call.argument(0, "by")
    by = by[0] if type(by) is list and len(by) == 1 else by
    if not isinstance(by, pd.Grouper) or by.freq is None or by.level is not None:
        return PASS
    options = {} if by.key is None else {"on": by.key}
    return _resample(Call.of(call.site, call.receiver.resample, (by.freq,), options), stage)


def _date_range(call: Call, stage: Stage) -> Any:
    start, end = call.argument(0, "start"), call.argument(1, "end")
    periods, frequency = call.argument(2, "periods"), call.argument(3, "freq")
    if periods is not None:
        (rows,) = scale_shape((periods,), 8, stage)
        step = _step(frequency or "D") if start is None or end is None else None
        if step is not None and rows != at_full_size(rows):
            call = call.with_argument(3, "freq", step * max(1, at_full_size(rows) // rows))
        return Ruling(call.with_argument(2, "periods", rows).run, (at_full_size(rows),))
    if (step := _step(frequency or "D")) is None:
        return PASS
    full = int((pd.Timestamp(end) - pd.Timestamp(start)) / step) + 1
    (rows,) = scale_shape((full,), 8, stage)
    if rows == full:
        return PASS
    smaller = (
        call.with_argument(1, "end", None)
        .with_argument(2, "periods", rows)
        .with_argument(3, "freq", step * (full // rows))
    )
    cause = (
        f"{pd.Timestamp(start):%Y-%m-%d} to {pd.Timestamp(end):%Y-%m-%d} makes "
        f"{rough_count(full)} times"
    )
    return Ruling(
        smaller.run, (full,), cause=cause, basis="its stated size", evidence=Evidence.RULE
    )


def _extreme(call: Call, stage: Stage) -> Any:
    """The real first or last time, since a range is about to be built from it."""
    column = as_column(call.receiver) if call.receiver is not None else None
    if (
        column is None
        or column.dtype.kind != "M"
        or call.args
        or stage.extents.row_ratio(call.receiver) == 1
    ):
        return PASS
    if not stage.words & _RANGES:
        return PASS
    _, first, last, _ = (
        _with_real_ends(column.to_frame(column.name), column.name or 0, stage)
        if column.name
        else _with_real_ends(pd.Series(0, index=pd.Index(column)), None, stage)
    )
    return first if call.name == "min" else last


def _parse_times(call: Call, stage: Stage) -> Any:
    source = call.argument(0, "arg")
    result = stage.measure(call)
    if (
        isinstance(source, pd.Series)
        and stage.words & (_RANGES | _KEYED)
        and stage.extents.row_ratio(source) > 1
    ):
        function, args, kwargs = call.function, call.args[1:], call.kwargs
        stage.keys.derive(source, result, lambda part: function(part, *args, **kwargs))
    return result


def _part_of_times(call: Call, stage: Stage) -> Any:
    """`times.dt.date`, `index.floor("h")` and the like, which may go on to be a key."""
    kind = type(call.receiver).__name__
    if kind not in ("DatetimeProperties", "DatetimeIndex") or not stage.words & _KEYED:
        return PASS
    name, args, kwargs = call.name, call.args, call.kwargs
    if is_attribute := name == "__getattr__":
        name, args = args[1], ()
    if is_attribute and name not in _DATE_PARTS:
        return PASS

    def convert(times: pd.Series) -> Any:
        found = getattr(times.dt, name)
        return found if is_attribute else found(*args, **kwargs)

    result = stage.measure(call)
    if stage.extents.row_ratio(result) > 1 and (key := as_column(result)) is not None:
        times = call.receiver.to_series() if kind == "DatetimeIndex" else call.receiver._parent
        stage.keys.coarsen(times, key, convert, call.site)
    return result


RULES: Rules = [
    ("pandas", f"__getattr__ {_PARTS}", _part_of_times),
    ("pandas", _RESAMPLED, _fill_bins),
    ("pandas", "resample asfreq", _resample),
    ("pandas", "groupby", _group_by_time),
    ("pandas", "date_range", _date_range),
    ("pandas", "min max", _extreme),
    ("pandas", "to_datetime", _parse_times),
]
