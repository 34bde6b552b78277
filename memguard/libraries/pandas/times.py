"""Rules for rows that are made from a span of time, which one stray timestamp can stretch."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.libraries.pandas import compat
from memguard.libraries.pandas.folding import with_columns
from memguard.libraries.pandas.groups import count_groups
from memguard.libraries.pandas.key_columns import key_columns
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rules, SizeOverride
from memguard.rehearsal.model.details import TimeBins
from memguard.rehearsal.model.findings import Evidence
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.rules.constructors import scale_shape
from memguard.rehearsal.sampling.key_counts import NEARLY_ALL
from memguard.rehearsal.sampling.keys import as_column
from memguard.values import lazy_pandas as pd
from memguard.words import count, rough_count

# For a span of time whose ends come from only some of the rows.
_UNSEEN_ENDS_ERROR = 1.5
_DATE_PARTS = {"date", "dayofyear", "day_of_year"}
_PARTS = "floor ceil round normalize to_period strftime"
_REDUCTIONS = "count first last max mean min prod sem std sum var"
_RESAMPLED = (
    f"{_REDUCTIONS} agg aggregate apply asfreq bfill ffill interpolate median nearest nunique ohlc "
    "quantile size"
)
# What a bin is taken to cost, in choosing how many a sample makes.
_BIN_BYTES = 32
# The largest run makes at least this many bins, if there are that many.
_FEWEST_BINS = 1000
# With this many bins for each row, the working memory goes by the bins alone.
_MOSTLY_BINS = 4
# Times outside these quantiles are strays, and this share of the bins is written to in any case.
_USUAL_TIMES, _ALWAYS_WRITTEN = [0.01, 0.99], 0.2
# For the spans of groups, which are estimated from the sample's rows.
_GROUP_SPANS_ERROR = 1.25


@dataclass(frozen=True)
class _Bins:
    """Attached to a resampler's grouper: how to size the call that fills its bins."""

    filling: SizeOverride


def _step(frequency: Any) -> pd.Timedelta | None:
    """The length of a fixed frequency; None for months and the like, which make few rows."""
    try:
        offset = pd.tseries.frequencies.to_offset(frequency)
    except ValueError:
        raise CannotTell from None
    if isinstance(offset, pd.offsets.Day):
        return pd.Timedelta(days=offset.n)
    return pd.Timedelta(offset) if isinstance(offset, pd.offsets.Tick) else None


def _times_of(table: Any, on: Any) -> pd.Series:
    (times,) = key_columns(table, table.index if on is None else on)
    return times


def _real_ends(column: pd.Series, context: RunContext) -> tuple[Any, Any, float]:
    """The first and last times of the whole column, and their error factor."""
    ends, share = context.keys.reduce(column, "ends", lambda part: (part.min(), part.max()))
    listed = pd.Series([end for pair in ends for end in pair])
    first, last = listed.min(), listed.max()
    if not isinstance(first, pd.Timestamp) or isinstance(column.dtype, pd.ArrowDtype):
        return column.min(), column.max(), _UNSEEN_ENDS_ERROR
    # The cell may have given the column another time zone, which leaves its instants as they were.
    first, last = (
        (end if end.tz else end.tz_localize("UTC")).tz_convert(column.dt.tz)
        for end in (first, last)
    )
    return first, last, 1 if share > NEARLY_ALL else _UNSEEN_ENDS_ERROR


def _with_ends(table: Any, on: Any, first: Any, last: Any) -> Any:
    """The sample, with those times in place of its own first and last."""
    column = _times_of(table, on)
    if not (first < column.min() or last > column.max()):
        return table
    column = column.copy()
    column.iloc[np.argmin(column.array)], column.iloc[np.argmax(column.array)] = first, last
    return table.set_axis(pd.Index(column)) if on is None else with_columns(table, {on: column})


def _coarser(step: pd.Timedelta, bins: float, ratio: float, context: RunContext) -> pd.Timedelta:
    """A frequency at which the sample's bins are as full as the real ones, if that's affordable."""
    wanted = min(
        max(bins / ratio, min(bins, _FEWEST_BINS * context.config.factor)),
        context.scale.derived_rows(bins, _BIN_BYTES),
    )
    return step * max(1, round(bins / wanted))


def _resample(call: Call, context: RunContext) -> Any:
    grouped = isinstance(call.receiver, pd.GroupBy)
    table = call.receiver.obj if grouped else call.receiver
    keyword = "rule" if call.name == "resample" else "freq"
    step, on = _step(call.optional_argument(keyword)), call.kwargs.get("on")
    if "level" in call.kwargs:
        raise CannotTell
    if step is None or not len(table) or (dtype := _times_of(table, on).dtype).kind != "M":
        return PASS
    if grouped:
        return _resample_groups(call, context, step, on)
    rows, ratio = context.scaled_shapes.rows_of(table), context.scaled_shapes.row_ratio(table)
    first, last, error_factor = _real_ends(_times_of(table, on), context)
    sample = _with_ends(table, on, first, last)
    if pd.isna(first):
        return PASS
    bins = (last - first) / step + 1
    cause = (
        f"the times run from {first:%Y-%m-%d} to {last:%Y-%m-%d}, which makes {rough_count(bins)} "
        f"bins for {count(rows)} rows"
    )
    coarser = _coarser(step, bins, ratio, context)
    override = SizeOverride(
        shape=(bins,),
        error_factor=error_factor,
        cause=cause,
        basis="the first and last of its times",
        evidence=Evidence.RULE,
    )
    override.by_result = bins > _MOSTLY_BINS * rows
    override.details.append(TimeBins(round(bins), round(rows), str(dtype)))
    if call.name == "asfreq":
        override.run = call.on(sample).with_argument(keyword, coarser).run
        return override
    # pandas makes the bins now, and the rows when it is told how to fill them.
    binning = SizeOverride(ratio=max(ratio, bins / ((last - first) / coarser + 1)), cause=cause)
    if not _times_of(sample, on).is_monotonic_increasing:
        sorting = f"the times aren't in order, so all {count(rows)} rows are sorted first"
        if override.by_result:
            # The sorted copy grows with the rows, and not with the bins.
            in_order = functools.partial(sample.take, _times_of(sample, on).array.argsort())
            sample = context.measure(call, SizeOverride(in_order, (rows,), cause=sorting))
        else:
            binning.cause = sorting
    binning.run = call.on(sample).with_argument(keyword, coarser).run
    resampler = context.measure(call, binning)
    if override.by_result:
        override.written = _occupied_share(sample, on, last - first)
    context.attach(compat.grouper_of(resampler), _Bins(override))
    return resampler


def _occupied_share(table: Any, on: Any, span: pd.Timedelta) -> float:
    """The share of a reduction's sums that are written to. Those far from any row stay zeros."""
    early, late = _times_of(table, on).quantile(_USUAL_TIMES)
    return float(min(1, _ALWAYS_WRITTEN + (late - early) / span)) if span else 1


def _resample_groups(call: Call, context: RunContext, step: pd.Timedelta, on: Any) -> Any:
    grouped = call.receiver
    table = grouped.obj
    times = _times_of(table, on).groupby(grouped.ngroup().to_numpy())
    # The gaps beyond a sampled group's first and last rows are as long as those between its rows.
    spans = (
        (times.max() - times.min())
        / step
        * (1 + 2 / (times.size() - 1).clip(lower=1) * (context.scaled_shapes.row_ratio(table) > 1))
    )
    groups, error_factor = count_groups(grouped, context)
    bins = (spans.mean() + 1) * groups
    coarser = step * max(1, math.ceil(spans.sum() / context.scale.derived_rows(bins, _BIN_BYTES)))
    resampler = context.measure(call, SizeOverride(call.with_argument("rule", coarser).run))
    cause = f"each of {count(groups)} groups gets its own bins: {rough_count(bins)} in all"
    override = SizeOverride(
        shape=(bins,), error_factor=error_factor * _GROUP_SPANS_ERROR, cause=cause
    )
    context.attach(compat.grouper_of(resampler), _Bins(override))
    return resampler


def _fill_bins(call: Call, context: RunContext) -> Any:
    resampler = call.receiver
    if not isinstance(resampler, pd.Resampler | pd.GroupBy):
        return PASS
    if (bins := context.attached(compat.grouper_of(resampler), _Bins)) is None:
        return PASS
    return bins.filling if call.name in _REDUCTIONS.split() else replace(bins.filling, written=1)


def _group_by_time(call: Call, context: RunContext) -> Any:
    """Treat `groupby(pd.Grouper(freq=...))` with no other key as a resample."""
    by = call.first_argument()
    by = by[0] if type(by) is list and len(by) == 1 else by
    if not isinstance(by, pd.Grouper) or by.freq is None or by.level is not None:
        return PASS
    options = {} if by.key is None else {"on": by.key}
    return _resample(Call.of(call.site, call.receiver.resample, (by.freq,), options), context)


def _date_range(call: Call, context: RunContext) -> Any:
    start, end = call.argument("start"), call.argument("end")
    periods, frequency = call.argument("periods"), call.argument("freq")
    if periods is not None:
        (rows,) = scale_shape((periods,), 8, context)
        step = _step(frequency or "D") if start is None or end is None else None
        if step is not None and rows != at_full_size(rows):
            call = call.with_argument("freq", step * max(1, at_full_size(rows) // rows))
        return SizeOverride(call.with_argument("periods", rows).run, (at_full_size(rows),))
    if (step := _step(frequency or "D")) is None or pd.isna(start) or pd.isna(end):
        return PASS
    full = int((pd.Timestamp(end) - pd.Timestamp(start)) / step) + 1
    (rows,) = scale_shape((full,), 8, context)
    if rows == full:
        return PASS
    smaller = (
        call.with_argument("end", None)
        .with_argument("periods", rows)
        .with_argument("freq", step * (full // rows))
    )
    cause = (
        f"{pd.Timestamp(start):%Y-%m-%d} to {pd.Timestamp(end):%Y-%m-%d} makes "
        f"{rough_count(full)} times"
    )
    return SizeOverride(
        smaller.run, (full,), cause=cause, basis="its stated size", evidence=Evidence.RULE
    )


def _extreme(call: Call, context: RunContext) -> Any:
    """Give the real first or last time, from which a range may be built."""
    times = call.receiver
    if not isinstance(times, pd.Series | pd.Index) or times.dtype.kind != "M":
        return PASS
    if call.args or call.kwargs or context.scaled_shapes.row_ratio(times) == 1:
        return PASS
    first, last, _ = _real_ends(pd.Series(times, copy=False), context)
    return first if call.name == "min" else last


def _parse_times(call: Call, context: RunContext) -> Any:
    """Note how `to_datetime` made a column, so that the whole of it can be made if it is needed."""
    source = call.argument("arg")
    result = context.measure(call)
    if isinstance(source, pd.Series) and context.scaled_shapes.row_ratio(source) > 1:
        function, args = call.function, call.args[1:]
        options = {name: value for name, value in call.kwargs.items() if name != "arg"}
        context.keys.derive(source, result, lambda part: function(part, *args, **options))
    return result


def _part_of_times(call: Call, context: RunContext) -> Any:
    """Note how `times.dt.date` or `index.floor("h")` was made, in case it becomes a key."""
    kind = type(call.receiver).__name__
    if kind not in ("DatetimeProperties", "DatetimeIndex"):
        return PASS
    name, args, kwargs = call.name, call.args, call.kwargs
    if is_attribute := name == "__getattr__":
        name, args = args[1], ()
    if is_attribute and name not in _DATE_PARTS:
        return PASS

    def convert(times: pd.Series) -> Any:
        found = getattr(times.dt, name)
        return found if is_attribute else found(*args, **kwargs)

    result = context.measure(call)
    if context.scaled_shapes.row_ratio(result) > 1 and (key := as_column(result)) is not None:
        times = (
            call.receiver.to_series() if kind == "DatetimeIndex" else compat.times_of(call.receiver)
        )
        if times is not None:
            context.keys.coarsen(times, key, convert, call.site)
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
