"""Rules for merges, joins and lookups, whose number of rows comes from their keys' counts."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from memguard.libraries.pandas.distinct import real_hash_table
from memguard.libraries.pandas.join_sides import (
    Side,
    at_most,
    fill_groups,
    share_rows,
    with_matching_keys,
)
from memguard.libraries.pandas.null_keys import counts_of, null_pairs
from memguard.libraries.pandas.self_joins import counted_self_join, self_join
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rules, SizeOverride
from memguard.rehearsal.model.details import JoinKeys
from memguard.rehearsal.model.findings import Evidence
from memguard.rehearsal.sampling.key_counts import Join, KeyCounts, hash_rows, join_of
from memguard.rehearsal.sampling.keys import as_column
from memguard.rehearsal.sampling.provenance import Provenance
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values import lazy_pandas as pd
from memguard.values.tables import shallow_bytes
from memguard.words import count, quoted, rough_count

_MERGE_PARAMETERS = (
    "left", "right", "how", "on", "left_on", "right_on", "left_index", "right_index", "sort",
    "suffixes", "copy", "indicator", "validate",
)  # fmt: skip
# A sample is left as it is if it matches this share of the rows that it should.
_ENOUGH_MATCHES = 0.97
# Above this share, every row is taken to have a partner.
_ALL_MATCHED = 0.99
# The samples' join may have this many times the rows that are affordable.
_OVERSHOOT = 1.2
# A join multiplies rows if it has this many times more than its longer side.
_MULTIPLYING = 1.5
# With this many times the rows of both sides, the working memory goes by the result alone.
_MOSTLY_RESULT = 3
# Below this error factor the rows count as known.
_COUNTED_ERROR = 1.1
# Error factors for a join to a whole lookup table, and to an aggregate.
_LOOKUP_ERROR, _AGGREGATE_ERROR = 1.01, 1.02


def _merge(call: Call, context: RunContext) -> Any:
    given = (call.receiver, *call.args) if call.receiver is not None else call.args
    options = dict(zip(_MERGE_PARAMETERS, given, strict=False)) | call.kwargs
    left, right = options.pop("left", None), options.pop("right", None)
    if not all(isinstance(table, pd.DataFrame | pd.Series) for table in (left, right)):
        raise CannotTell
    options.pop("validate", None)
    on = options.get("on")
    if on is None:
        on = [label for label in _labels_of(left) if label in _labels_of(right)]
    labels = []
    for side in ("left", "right"):
        keys = on if options.get(f"{side}_on") is None else options[f"{side}_on"]
        keys = list(keys) if type(keys) is tuple else keys
        labels.append(None if options.get(f"{side}_index") else keys)
    return join(
        context,
        (left, right),
        labels,
        options.get("how", "inner"),
        lambda a, b: pd.merge(a, b, **options),
    )


def _labels_of(table: Any) -> Any:
    return table.columns if table.ndim == 2 else [table.name]


def _frame_join(call: Call, context: RunContext) -> Any:
    right = call.first_argument()
    if not isinstance(call.receiver, pd.DataFrame) or not isinstance(
        right, pd.DataFrame | pd.Series
    ):
        return PASS
    on = call.argument("on")
    if on is None and call.receiver.index.equals(right.index) and right.index.is_unique:
        return PASS

    def run(a: Any, b: Any) -> Any:
        return call.on(a).with_argument("other", b).run()

    return join(context, (call.receiver, right), [on, None], call.argument("how", "left"), run)


def join(context: RunContext, tables: Any, labels: list[Any], how: str, run: Any) -> SizeOverride:
    """Size the join of two tables by their keys' ``labels``. ``run`` joins two samples."""
    left, right = (
        Side(t, on, context.scaled_shapes.rows_of(t)) for t, on in zip(tables, labels, strict=True)
    )
    row_bytes = sum(shallow_bytes(table) / max(len(table), 1) for table in tables)
    if how == "cross":
        rows = left.rows * right.rows
        most = context.scale.derived_rows(rows, row_bytes)
        right.table = at_most(right.table, max(2, round(math.sqrt(most))))
        left.table = at_most(left.table, max(2, most // max(len(right.table), 1)))
        cause = (
            f"every row meets every row: {count(left.rows)} x {count(right.rows)} give "
            f"{rough_count(rows)}"
        )
        return _override_for(left, right, tables, rows, 1, run, cause)
    if len(left.keys()) != len(right.keys()):
        # Indexes of different depths are joined on the levels that they share.
        raise CannotTell
    samples = left.key_counts(), right.key_counts()
    in_sample, with_itself = join_of(*samples), share_rows(left, right)
    drawn = _drawn_join(left, right, in_sample, context)
    if drawn:
        whole = drawn
    elif with_itself:
        whole = _whole_self_join(left, right, context)
    else:
        whole = _whole_join(left, right, samples[1].unique, in_sample, context)
    for side, other in ((left, right), (right, left)):
        if whole.pairs > other.rows and context.keys.is_unique(side.keys(), side.rows):
            whole = replace(whole, pairs=other.rows)
    rows = whole.rows(how, left.rows, right.rows)
    multiplies = whole.pairs > _MULTIPLYING * max(left.rows, right.rows)
    by_nulls = multiplies and null_pairs(left, right, context) > whole.pairs / 2
    many, one = (right, left) if samples[0].unique and not samples[1].unique else (left, right)
    wanted, found = (
        (whole.left_matched, in_sample.left_matched)
        if many is left
        else (whole.right_matched, in_sample.right_matched)
    )
    too_few_match = (left.sampled or right.sampled) and found < _ENOUGH_MATCHES * wanted
    may_change = not drawn and len(left.table) and len(right.table)
    if may_change and too_few_match and not with_itself and one.holds_its_keys:
        one.table = with_matching_keys(one, many, wanted)
    mostly_pairs = whole.pairs > _MOSTLY_RESULT * (left.rows + right.rows)
    may_change = may_change and left.holds_its_keys and right.holds_its_keys
    if may_change and (with_itself or mostly_pairs):
        fill_groups(left, right, whole.pairs / min(left.rows, right.rows))
    if left.table is not tables[0] or right.table is not tables[1]:
        in_sample = join_of(left.key_counts(), right.key_counts())
    made = in_sample.rows(how, len(left.table), len(right.table))
    most = max(context.scale.derived_rows(rows, row_bytes), len(left.table), len(right.table))
    if made > most * _OVERSHOOT and left.holds_its_keys:
        left.table = at_most(left.table, max(2, round(len(left.table) * most / made)))
    cause = f"joins {count(left.rows)} and {count(right.rows)} rows into {rough_count(rows)}"
    if multiplies:
        key = quoted(left.on) if left.on is not None else "the index"
        repeat = "repeat" if type(left.on) is list and len(left.on) > 1 else "repeats"
        if by_nulls:
            repeat = f"{'are' if repeat == 'repeat' else 'is'} missing in rows"
        cause = (
            f"{key} {repeat} on both sides: {count(left.rows)} x {count(right.rows)} rows give "
            f"{rough_count(rows)}"
        )
    override = _override_for(left, right, tables, rows, whole.error_factor, run, cause)
    if left.sampled != right.sampled:
        context.keys.add_lookup(pd.DataFrame(right.table if left.sampled else left.table))
        unsampled = right.rows if left.sampled else left.rows
        override.fixed_share = unsampled / max(
            len(left.table) + len(right.table) + made, unsampled, 1
        )
    named = isinstance(left.on, str | list) and all(isinstance(key, str) for key in left.on)
    override.details.append(JoinKeys(multiplies, left.on if named else None, by_nulls))
    if not multiplies and left.sampled:
        override.hashing = (
            max(len(left.table), len(right.table)),
            real_hash_table(max(left.rows, right.rows), min(left.rows, right.rows)),
        )
    return override


def _override_for(
    left: Side, right: Side, tables: Any, rows: float, error_factor: float, run: Any, cause: str
) -> SizeOverride:
    override = SizeOverride(
        lambda: run(left.table, right.table), (rows,), error_factor, cause=cause
    )
    override.basis = "an estimate of its keys' counts"
    if error_factor < _COUNTED_ERROR:
        override.basis, override.evidence = "the counts of its keys", Evidence.RULE
    # The inputs were cut down for the result's sake, so it alone says how much larger things get.
    override.by_result = len(left.table) < len(tables[0]) or rows > _MOSTLY_RESULT * (
        left.rows + right.rows
    )
    return override


def _drawn_join(left: Side, right: Side, in_sample: Join, context: RunContext) -> Join | None:
    """The join of samples that have the same keys' rows, extended; None for other samples."""
    sides = left, right
    if not (cohort := context.cohorts.of_both(left.keys(), right.keys())):
        return None
    longer = max(sides, key=lambda side: len(side.table))
    error_factor = _AGGREGATE_ERROR + (1 - in_sample.left_matched) * cohort.noise
    pairs = in_sample.pairs * longer.rows / len(longer.table)
    if not any(context.keys.is_unique(side.keys(), side.rows) for side in sides):
        # One key that wasn't drawn may make most of the pairs.
        error_factor += cohort.noise
        if all(found := [context.keys.find(side.keys()) for side in sides]):
            counted = join_of(*(context.keys.count_keys(side.keys(), side.rows) for side in sides))
            if counted.pairs > _MULTIPLYING * pairs:
                return None
            if all(whole and whole.exact for whole in found) and counted.error_factor == 1:
                return counted
    return replace(in_sample, pairs=pairs, error_factor=error_factor)


def _whole_join(
    left: Side, right: Side, right_unique: bool, in_sample: Join, context: RunContext
) -> Join:
    if not left.sampled and not right.sampled:
        return in_sample
    if right_unique and not right.sampled:
        return replace(
            in_sample, pairs=left.rows * in_sample.left_matched, error_factor=_LOOKUP_ERROR
        )
    if in_sample.left_matched > _ALL_MATCHED and context.keys.is_unique(right.keys(), right.rows):
        return Join(left.rows, 1, in_sample.right_matched, _AGGREGATE_ERROR)
    counts = counts_of(left, right, context)
    if _are_samples(left, right, counts) and not right_unique:
        return _estimated_join(left, right, context)
    return join_of(*counts)


def _whole_self_join(left: Side, right: Side, context: RunContext) -> Join:
    counts = [context.keys.count_keys(side.keys(), side.rows) for side in (left, right)]
    if not _are_samples(left, right, counts):
        return counted_self_join(*counts)
    if all(counted.unique for counted in counts):
        return replace(
            join_of(left.key_counts(), right.key_counts()), pairs=min(left.rows, right.rows)
        )
    return _estimated_join(left, right, context)


def _are_samples(left: Side, right: Side, counts: list[KeyCounts]) -> bool:
    """Whether neither key could be counted in a whole column."""
    return all(
        side.sampled and counted.seen == len(side.table) > 3
        for side, counted in zip((left, right), counts, strict=True)
    )


def _estimated_join(left: Side, right: Side, context: RunContext) -> Join:
    hashes = hash_rows(left.keys()), hash_rows(right.keys())
    marks = (context.scaled_shapes.provenance_of(side.table) for side in (left, right))
    counts_rows = all(Provenance.ROW_NUMBERS in provenance for provenance in marks)
    return self_join(*hashes, (left.rows, right.rows), counts_rows=counts_rows)


def _nearest(call: Call, context: RunContext) -> Any:
    """Give `merge_asof` its left side's rows, and no tolerance: a sample's are too far apart."""
    if context.scaled_shapes.row_ratio(call.argument("right")) > 1:
        call = call.with_argument("tolerance", None)
    return SizeOverride(call.run, (context.scaled_shapes.rows_of(call.argument("left")),))


def _lookup(call: Call, context: RunContext) -> Any:
    """Make `keys.map(table)` find the real share of its keys, where the table is a sample too."""
    table, column = call.optional_argument(("func", "arg")), call.receiver
    if (
        not isinstance(table, pd.Series)
        or not isinstance(column, pd.Series)
        or context.scaled_shapes.row_ratio(table) == 1
    ):
        return PASS
    many = Side(column.to_frame("key"), "key", context.scaled_shapes.rows_of(column))
    one = Side(table, None, context.scaled_shapes.rows_of(table))
    if table.index.nlevels > 1:
        raise CannotTell
    if column.isin(table.index).mean() > _ENOUGH_MATCHES or not len(table):
        return PASS
    if context.cohorts.of_both([column], one.keys()):
        return PASS
    matched = join_of(
        context.keys.count_keys([column], many.rows), context.keys.count_keys(one.keys(), one.rows)
    ).left_matched
    matching = with_matching_keys(one, many, matched)
    return SizeOverride(
        lambda: column.map(matching, **{k: v for k, v in call.kwargs.items() if k == "na_action"})
    )


def _membership(call: Call, context: RunContext) -> Any:
    """Make `column.isin(values)` true for the real share: two samples have few in common."""
    if call.receiver is None:
        column, keyword = as_column(call.argument("element")), "test_elements"
    else:
        column, keyword = as_column(call.receiver), "values"
    values = call.argument(keyword)
    wanted = as_column(list(values) if isinstance(values, set) else values)
    scaled_shape = context.scaled_shapes.of(values)
    if column is None or wanted is None or scaled_shape is None or not scaled_shape.scaled:
        return PASS
    if context.keys.find([wanted]) is None or context.counted_groups:
        return PASS
    if context.cohorts.of_both([column], [wanted]):
        return PASS
    left, right = (
        context.keys.count_keys([column], context.scaled_shapes.rows_of(column)),
        context.keys.count_keys([wanted], scaled_shape.full[0]),
    )
    distinct = column.drop_duplicates()
    chosen = distinct.iloc[: round(len(distinct) * join_of(left, right).left_matched)]
    context.scaled_shapes.remember(chosen, ScaledShape((len(chosen),), scaled_shape.full))
    return SizeOverride(call.with_argument(keyword, chosen).run)


RULES: Rules = [
    ("pandas", "merge", _merge),
    ("pandas", "join", _frame_join),
    ("pandas", "merge_asof", _nearest),
    ("pandas", "map", _lookup),
    ("pandas numpy", "isin", _membership),
]
