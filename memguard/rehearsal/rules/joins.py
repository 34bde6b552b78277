"""Merges, joins and lookups. The number of rows comes from the keys, not from the sample."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import shallow_bytes
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Evidence
from memguard.rehearsal.rules.distinct import real_hash_table
from memguard.rehearsal.rules.join_sides import Side, fill_groups, share_rows, stand_in, thin
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.samples.self_joins import counted_self_join, self_join
from memguard.rehearsal.samples.tally import Join, Tally, hash_rows, join_of
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, quoted, rough_count

_MERGE_PARAMETERS = ("how", "on", "left_on", "right_on", "left_index", "right_index")


def _merge(call: Call, stage: Stage) -> Any:
    given = (call.receiver, *call.args) if call.receiver is not None else call.args
    options = {
        **dict(zip(("left", "right", *_MERGE_PARAMETERS), given, strict=False)),
        **call.kwargs,
    }
    left, right = options.pop("left"), options.pop("right")
    options.pop("validate", None)
    on = options.get("on")
    by_index = options.get("left_index"), options.get("right_index")
    if on is None and not any(by_index) and options.get("left_on") is None:
        on = [
            label
            for label in left.columns
            if label in (right.columns if right.ndim == 2 else [right.name])
        ]
    labels = [
        None if index else options.get(side, on) if options.get(side) is not None else on
        for index, side in zip(by_index, ("left_on", "right_on"), strict=True)
    ]
    return join(
        stage,
        (left, right),
        labels,
        options.get("how", "inner"),
        lambda a, b: pd.merge(a, b, **options),
    )


def _frame_join(call: Call, stage: Stage) -> Any:
    right = call.argument(0, "other")
    if not isinstance(call.receiver, pd.DataFrame) or not isinstance(
        right, pd.DataFrame | pd.Series
    ):
        return PASS
    on = call.argument(1, "on")
    if on is None and call.receiver.index.equals(right.index) and right.index.is_unique:
        return PASS

    def run(a: Any, b: Any) -> Any:
        return call.on(a).with_argument(0, "other", b).run()

    return join(stage, (call.receiver, right), [on, None], call.argument(2, "how", "left"), run)


def join(stage: Stage, tables: Any, labels: list[Any], how: str, run: Any) -> Ruling:
    left, right = (
        Side(t, on, stage.extents.rows_of(t)) for t, on in zip(tables, labels, strict=True)
    )
    row_bytes = sum(shallow_bytes(table) / max(len(table), 1) for table in tables)
    if how == "cross":
        rows = left.rows * right.rows
        most = stage.scale.derived_rows(rows, row_bytes)
        right.table = thin(right.table, max(2, round(most**0.5)))
        left.table = thin(left.table, max(2, most // max(len(right.table), 1)))
        cause = (
            f"every row meets every row: {count(left.rows)} x {count(right.rows)} give "
            f"{rough_count(rows)}"
        )
        return _ruling(left, right, tables, rows, 1, run, cause)
    samples = left.tally(), right.tally()
    in_sample, with_itself = join_of(*samples), share_rows(left, right)
    if with_itself:
        whole = _whole_self_join(left, right, stage)
    else:
        whole = _whole_join(left, right, samples[1].unique, in_sample, stage)
    rows = whole.rows(how, left.rows, right.rows)
    many, one = (right, left) if samples[0].unique and not samples[1].unique else (left, right)
    wanted, found = (
        (whole.left_matched, in_sample.left_matched)
        if many is left
        else (whole.right_matched, in_sample.right_matched)
    )
    if with_itself:
        fill_groups(left, right, whole.pairs / min(left.rows, right.rows))
    elif (left.sampled or right.sampled) and found < 0.97 * wanted and len(one.table):
        one.table = stand_in(one, many, wanted)
    if left.table is not tables[0] or right.table is not tables[1]:
        in_sample = join_of(left.tally(), right.tally())
    made = in_sample.rows(how, len(left.table), len(right.table))
    most = max(stage.scale.derived_rows(rows, row_bytes), len(left.table), len(right.table))
    if made > most * 1.2:
        left.table = thin(left.table, max(2, round(len(left.table) * most / made)))
    cause = f"joins {count(left.rows)} and {count(right.rows)} rows into {rough_count(rows)}"
    multiplies = whole.pairs > 1.5 * max(left.rows, right.rows)
    if multiplies:
        key = quoted(left.on) if left.on is not None else "the index"
        repeat = "repeat" if type(left.on) is list and len(left.on) > 1 else "repeats"
        cause = (
            f"{key} {repeat} on both sides: {count(left.rows)} x {count(right.rows)} rows give "
            f"{rough_count(rows)}"
        )
    ruling = _ruling(left, right, tables, rows, whole.doubt, run, cause)
    if left.sampled != right.sampled:
        unsampled = right.rows if left.sampled else left.rows
        ruling.fixed_share = unsampled / max(
            len(left.table) + len(right.table) + made, unsampled, 1
        )
    ruling.facts = {
        "multiplies": multiplies,
        "on": left.on
        if isinstance(left.on, str | list) and all(isinstance(k, str) for k in left.on)
        else None,
    }
    if not multiplies and left.sampled:
        ruling.hashing = (
            max(len(left.table), len(right.table)),
            real_hash_table(max(left.rows, right.rows), min(left.rows, right.rows)),
        )
    return ruling


def _ruling(
    left: Side, right: Side, tables: Any, rows: float, doubt: float, run: Any, cause: str
) -> Ruling:
    ruling = Ruling(lambda: run(left.table, right.table), (rows,), doubt, cause=cause)
    ruling.basis = "an estimate of its keys' counts"
    if doubt < 1.1:
        ruling.basis, ruling.evidence = "the counts of its keys", Evidence.RULE
    # The inputs were cut down for the result's sake, so it alone says how much larger things get.
    ruling.by_result = len(left.table) < len(tables[0]) or rows > 3 * (left.rows + right.rows)
    return ruling


def _whole_join(left: Side, right: Side, right_unique: bool, in_sample: Join, stage: Stage) -> Join:
    if not left.sampled and not right.sampled:
        return in_sample
    if right_unique and not right.sampled:
        return replace(in_sample, pairs=left.rows * in_sample.left_matched, doubt=1.01)
    if right_unique and in_sample.left_matched > 0.99:
        # The right side was made from the left's own rows, as an aggregate is.
        return Join(left.rows, 1, in_sample.right_matched, 1.02)
    tallies = [stage.keys.tally(side.keys(), side.rows) for side in (left, right)]
    if _are_samples(left, right, tallies) and not right_unique:
        return _estimated_join(left, right, stage)
    return join_of(*tallies)


def _whole_self_join(left: Side, right: Side, stage: Stage) -> Join:
    tallies = [stage.keys.tally(side.keys(), side.rows) for side in (left, right)]
    if not _are_samples(left, right, tallies):
        return counted_self_join(*tallies)
    if all(tally.unique for tally in tallies):
        return replace(join_of(left.tally(), right.tally()), pairs=min(left.rows, right.rows))
    return _estimated_join(left, right, stage)


def _are_samples(left: Side, right: Side, tallies: list[Tally]) -> bool:
    """Neither key could be counted in a whole column."""
    return all(
        side.sampled and tally.seen == len(side.table) > 3
        for side, tally in zip((left, right), tallies, strict=True)
    )


def _estimated_join(left: Side, right: Side, stage: Stage) -> Join:
    hashes = hash_rows(left.keys()), hash_rows(right.keys())
    counts_rows = bool(stage.words & {"cumsum", "arange", "range"})
    return self_join(*hashes, (left.rows, right.rows), counts_rows=counts_rows)


def _nearest(call: Call, stage: Stage) -> Any:
    """`merge_asof`: a sample's rows are too far apart in time to meet a tolerance."""
    if stage.extents.row_ratio(call.argument(1, "right")) > 1:
        call = call.with_argument(None, "tolerance", None)
    return Ruling(call.run, (stage.extents.rows_of(call.argument(0, "left")),))


def _lookup(call: Call, stage: Stage) -> Any:
    """`keys.map(table)` where the table is a sample too."""
    table, column = call.argument(0, "arg", call.kwargs.get("func")), call.receiver
    if (
        not isinstance(table, pd.Series)
        or not isinstance(column, pd.Series)
        or stage.extents.row_ratio(table) == 1
    ):
        return PASS
    many = Side(column.to_frame("key"), "key", stage.extents.rows_of(column))
    one = Side(table, None, stage.extents.rows_of(table))
    if column.isin(table.index).mean() > 0.97 or not len(table):
        return PASS
    matched = join_of(
        stage.keys.tally([column], many.rows), stage.keys.tally(one.keys(), one.rows)
    ).left_matched
    matching = stand_in(one, many, matched)
    return Ruling(
        lambda: column.map(matching, **{k: v for k, v in call.kwargs.items() if k == "na_action"})
    )


def _membership(call: Call, stage: Stage) -> Any:
    """`column.isin(values)`: two independent samples share too few values."""
    column = as_column(call.receiver if call.receiver is not None else call.args[0])
    values = call.args[-1] if call.args else None
    wanted = as_column(list(values) if isinstance(values, set) else values)
    extent = stage.extents.of(values)
    if column is None or wanted is None or extent is None or not extent.scaled:
        return PASS
    if stage.keys.find([wanted]) is None or stage.counted_groups:
        return PASS
    left, right = (
        stage.keys.tally([column], stage.extents.rows_of(column)),
        stage.keys.tally([wanted], extent.full[0]),
    )
    distinct = column.drop_duplicates()
    chosen = distinct.iloc[: round(len(distinct) * join_of(left, right).left_matched)]
    stage.extents.remember(chosen, Extent((len(chosen),), extent.full))
    return Ruling(replace(call, args=(*call.args[:-1], chosen)).run)


RULES: Rules = [
    ("pandas", "merge", _merge),
    ("pandas", "join", _frame_join),
    ("pandas", "merge_asof", _nearest),
    ("pandas", "map", _lookup),
    ("pandas numpy", "isin", _membership),
]
