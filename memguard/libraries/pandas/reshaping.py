"""Rules for calls that change a table's shape: pivots, one-hot encodings, `melt` and `explode`."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from memguard.host.portable import CHARGES_RESERVATIONS
from memguard.libraries.pandas.folding import fold, with_columns
from memguard.libraries.pandas.key_columns import index_columns, key_columns, level_number
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import EncodedWidths
from memguard.rehearsal.model.findings import Evidence
from memguard.rehearsal.sampling.key_counts import hash_rows
from memguard.rehearsal.sampling.keys import as_column
from memguard.rehearsal.sampling.scale import spread_positions
from memguard.values import lazy_pandas as pd
from memguard.values.tables import take_rows
from memguard.words import count, quoted

# The cells of a wide result in the larger run.
_MOST_CELLS = 600_000
_MOST_DUMMIES = _MOST_SPARSE_COLUMNS = 128
# The cells of an encoding of a table that is whole, which may have more columns than that.
_MOST_DUMMY_CELLS = 4_000_000
# A sample's result may be this many times as large as is affordable.
_OVERSHOOT = 1.5
# With this many cells for each row that goes in, the working memory goes by the result alone.
_MOSTLY_RESULT = 4
# For a product of several keys' counts.
_PRODUCT_ERROR = 1.1
# What a row of `from_product` and of `melt` is taken to cost, in choosing how many to make.
_PRODUCT_ROW_BYTES, _MELTED_ROW_BYTES = 64, 48
# Lists' lengths are read from the whole column if the sample's error factor is above this.
_UNEVEN_LISTS = 1.03


def _wide(
    call: Call,
    context: RunContext,
    table: Any,
    down: list[pd.Series],
    across: list[pd.Series],
    run: Any,
) -> Any:
    """Size a result with a row for each key ``down`` and a column for each key ``across``.

    ``run`` takes the positions of some rows, and gives a function that makes their result.
    """
    rows = context.scaled_shapes.rows_of(table) or len(table)
    (height, height_error), (width, width_error) = (
        _distinct(keys, rows, call, context) for keys in (down, across)
    )
    hashes = hash_rows(across)
    values, sample_height = np.unique(hashes), len(np.unique(hash_rows(down)))
    most = _MOST_CELLS * context.config.factor
    keep = np.arange(len(hashes))
    if len(values) * sample_height > most * _OVERSHOOT:
        wanted = max(2, int(most / sample_height), min(len(values), round(math.sqrt(most) / 4)))
        (keep,) = np.nonzero(hashes <= values[wanted - 1])
        heights = hash_rows(down)[keep]
        keep = keep[heights <= np.unique(heights)[: max(2, int(most / wanted))][-1]]
    elif height * width <= most and rows == len(table):
        return PASS
    sample_width = len(np.unique(hashes[keep]))

    def shape(result: Any) -> tuple[float, float]:
        return max(height, len(result)), max(
            width * result.shape[-1] / sample_width, result.shape[-1]
        )

    override = SizeOverride(
        run(keep),
        shape,
        height_error * width_error,
        by_result=height * width > _MOSTLY_RESULT * rows,
    )
    override.basis, override.evidence = "the distinct values of its keys", Evidence.RULE
    override.cause = (
        f"{count(height)} values of {quoted([key.name for key in down])} x {count(width)} of "
        f"{quoted([key.name for key in across])}, filled or not"
    )
    return override


def _distinct(
    keys: list[pd.Series], rows: float, call: Call, context: RunContext
) -> tuple[float, float]:
    if call.kwargs.get("dropna") is False and len(keys) > 1:
        return math.prod(context.keys.distinct([key], rows)[0] for key in keys), _PRODUCT_ERROR
    return context.keys.distinct(keys, rows)


def _observed(table: Any, keep: Any) -> Any:
    """The rows, without the categories that only other rows use."""
    part = table if len(keep) == len(table) else take_rows(table, keep)
    if part is not table and isinstance(part.index, pd.MultiIndex):
        part.index = part.index.remove_unused_levels()
    if part is not table and isinstance(part, pd.DataFrame):
        for label in part.select_dtypes("category"):
            part[label] = part[label].cat.remove_unused_categories()
    elif part is not table and isinstance(part.dtype, pd.CategoricalDtype):
        part = part.cat.remove_unused_categories()
    return part


def _pivot(call: Call, context: RunContext) -> Any:
    method = call.receiver is not None
    table = call.receiver if method else call.argument("data")
    index, columns = call.argument("index"), call.argument("columns")
    if columns is None or (index is None and call.name == "pivot_table"):
        return PASS
    down = index_columns(table) if index is None else key_columns(table, index)

    def run(keep: Any) -> Any:
        part = _observed(table, keep)
        smaller = call.on(part) if method else call.with_argument("data", part)
        for keyword, keys in (("index", index), ("columns", columns)):
            if part is not table and keys is not None:
                smaller = smaller.with_argument(keyword, _keys_for(keys, keep, part))
        return smaller.run

    return _wide(call, context, table, down, key_columns(table, columns), run)


def _keys_for(keys: Any, keep: Any, part: Any) -> Any:
    """Keys for ``part``, which has the rows at ``keep``. Labels stay as they are."""
    if type(keys) is list:
        return [_keys_for(key, keep, part) for key in keys]
    column = as_column(keys)
    return keys if column is None else take_rows(column, keep).set_axis(part.index)


def _unstack(call: Call, context: RunContext) -> Any:
    table, level = call.receiver, call.argument("level", -1)
    if table.index.nlevels < 2:
        return PASS
    levels = level if isinstance(level, list | tuple) else [level]
    moved = [level_number(table.index, each) for each in levels]
    staying = [number for number in range(table.index.nlevels) if number not in moved]
    if not staying or not moved:
        return PASS
    down, across = index_columns(table, staying), index_columns(table, moved)
    return _wide(
        call, context, table, down, across, lambda keep: call.on(_observed(table, keep)).run
    )


def _crosstab(call: Call, context: RunContext) -> Any:
    given = [call.argument("index"), call.argument("columns")]
    # A list may be one key, or hold several.
    given = [keys if _holds_keys(keys) else [keys] for keys in given]
    down, across = (key_columns(None, keys) for keys in given)

    def run(keep: Any) -> Any:
        smaller = call.with_argument("index", [_observed(key, keep) for key in down])
        smaller = smaller.with_argument("columns", [_observed(key, keep) for key in across])
        if (values := call.argument("values")) is not None:
            smaller = smaller.with_argument("values", take_rows(values, keep))
        return smaller.run

    return _wide(call, context, given[0][0], down, across, run)


def _holds_keys(keys: Any) -> bool:
    return type(keys) is list and bool(keys) and pd.api.types.is_list_like(keys[0])


def encoded_widths(
    columns: list[pd.Series], rows: float, context: RunContext
) -> tuple[list[float], list[pd.Series], float]:
    """Each column's real number of values, the columns folded to few of them, and the error."""
    counted = [context.keys.distinct([column], rows) for column in columns]
    widths = [
        max(
            found - column.hasnans,
            len(column.dtype.categories) if isinstance(column.dtype, pd.CategoricalDtype) else 0,
        )
        for column, (found, _) in zip(columns, counted, strict=True)
    ]
    error_factor = sum(found * error_factor for found, error_factor in counted) / max(
        sum(found for found, _ in counted), 1
    )
    most = (
        max(
            _MOST_DUMMIES,
            _MOST_DUMMY_CELLS * context.config.factor // max(len(columns[0]), 1) // len(columns),
        )
        if rows == len(columns[0])
        else _MOST_DUMMIES
    )
    return widths, [fold(column, int(most)) for column in columns], max(error_factor, 1)


def values_in(column: pd.Series) -> int:
    return (
        len(column.dtype.categories)
        if isinstance(column.dtype, pd.CategoricalDtype)
        else int(column.nunique())
    )


def encoding_cause(columns: list[pd.Series], widths: list[float], rows: float) -> str:
    width, column = max(zip(widths, columns, strict=True), key=lambda pair: pair[0])
    name = "the column" if column.name is None else quoted(column.name)
    return (
        f"{name} has {count(width)} distinct values, and each becomes a column of {count(rows)} "
        "rows"
    )


def _dummies(call: Call, context: RunContext) -> Any:
    table = call.first_argument()
    rows = context.scaled_shapes.rows_of(table)
    if isinstance(table, pd.DataFrame):
        labels = call.argument("columns")
        if labels is None:
            labels = table.select_dtypes(include=["object", "string", "category"]).columns
        columns = key_columns(table, list(labels)) if len(labels) else []
    else:
        columns = [column for column in [as_column(table)] if column is not None]
    if not columns:
        return PASS
    widths, folded, error_factor = encoded_widths(columns, rows, context)
    changed = {new.name: new for new, old in zip(folded, columns, strict=True) if new is not old}
    smaller = with_columns(table, changed) if isinstance(table, pd.DataFrame) else folded[0]
    missing = max(0, sum(widths) - sum(map(values_in, folded)))
    override = SizeOverride(
        call.with_argument("data", smaller).run,
        lambda result: (rows, result.shape[1] + missing),
        error_factor,
    )
    override.cause = encoding_cause(columns, widths, rows)
    override.basis, override.evidence = "the distinct values of its columns", Evidence.RULE
    named = zip(columns, widths, strict=True)
    override.details.append(EncodedWidths({str(each.name): round(width) for each, width in named}))
    if call.kwargs.get("sparse"):
        override.ratio = rows / max(len(table), 1)
    else:
        override.by_result = missing > 0
        if missing and isinstance(table, pd.DataFrame):
            override.written = _written_share(max(widths), call.argument("dtype"))
    return override


def _written_share(width: float, dtype: Any) -> float:
    """The share of an encoding's pages that are written to. From NumPy 2.2 they are huge."""
    if np.lib.NumpyVersion(np.__version__) >= "2.2.0" or CHARGES_RESERVATIONS:
        return 1
    itemsize = getattr(pd.api.types.pandas_dtype(dtype or bool), "itemsize", 1)
    return -math.expm1(-mmap.PAGESIZE / itemsize / width)


def _from_sparse(call: Call, context: RunContext) -> Any:
    """Size a frame of sparse columns, whose matrix has been made smaller than its labels.

    A few columns of the real height and density stand for it, since each has objects of its own.
    """
    matrix, labels = call.argument("data"), [call.argument("index"), call.argument("columns")]
    shape = context.scaled_shapes.of(matrix)
    if shape is None or not shape.scaled or any(given is None for given in labels):
        return PASS
    if tuple(map(len, labels)) == matrix.shape:
        return PASS
    height, width = map(round, shape.full)
    kept = min(max(round(width / shape.ratio), 2), width, _MOST_SPARSE_COLUMNS)
    entries = max(round(matrix.nnz * shape.ratio * kept / width), 1)
    places = np.random.default_rng(0).integers(0, (height, kept), (entries, 2)).T
    few = type(matrix)((np.resize(matrix.data, entries), tuple(places)), shape=(height, kept))
    for name, given, length in zip(("index", "columns"), labels, few.shape, strict=True):
        call = call.with_argument(name, pd.Index(given)[np.arange(length) % len(given)])
    return SizeOverride(call.with_argument("data", few).run, (height, width), ratio=width / kept)


def _product(call: Call, context: RunContext) -> Any:
    """Size `MultiIndex.from_product` by its factors' real lengths, and shorten those."""
    factors = [
        factor if hasattr(factor, "__getitem__") and type(factor) is not dict else list(factor)
        for factor in call.argument("iterables")
    ]
    lengths = [context.scaled_shapes.rows_of(factor) for factor in factors]
    rows = math.prod(lengths)
    most = context.scale.known_rows(round(rows)) or context.scale.derived_rows(
        rows, _PRODUCT_ROW_BYTES
    )
    while math.prod(map(len, factors)) > most * _OVERSHOOT:
        longest = max(range(len(factors)), key=lambda place: len(factors[place]))
        factors[longest] = factors[longest][: math.ceil(len(factors[longest]) / 2)]
    cause = f"every combination gets a row: {' x '.join(map(count, lengths))} give {count(rows)}"
    return SizeOverride(
        call.with_argument("iterables", factors).run, (rows,), cause=cause, by_result=True
    )


def _melt(call: Call, context: RunContext) -> Any:
    """Melt fewer rows than the sample has, where its columns would make too many."""
    table = call.receiver if call.receiver is not None else call.argument("frame")
    rows = context.scaled_shapes.rows_of(table)
    if not table.size:
        return PASS
    most = max(
        8,
        context.scale.derived_rows(rows * table.shape[1], _MELTED_ROW_BYTES) * 2 // table.shape[1],
    )
    if len(table) <= most:
        return PASS
    fewer = take_rows(table, spread_positions(len(table), most))
    smaller = call.on(fewer) if call.receiver is not None else call.with_argument("frame", fewer)
    return SizeOverride(smaller.run, lambda long: (len(long) / most * rows,), by_result=True)


def _explode(call: Call, context: RunContext) -> Any:
    table = call.receiver
    label = call.argument("column") if table.ndim == 2 else None
    column = table if label is None else table[label[0] if isinstance(label, list) else label]
    rows = context.scaled_shapes.rows_of(table)
    if rows == len(table):
        return PASS

    def items(part: pd.Series) -> int:
        listed = (list, tuple, set, range, np.ndarray, pd.Index, pd.Series)
        return sum(max(len(cell), 1) if isinstance(cell, listed) else 1 for cell in part)

    lengths = column.map(lambda cell: len(cell) if hasattr(cell, "__len__") else 1).to_numpy(float)
    total, error_factor = (
        items(column) * rows / len(column),
        1 + 2 * lengths.std() / max(lengths.mean(), 1) / math.sqrt(len(column)),
    )
    if error_factor > _UNEVEN_LISTS:
        # A few long lists decide the total, and a sample may have missed them.
        sums, share = context.keys.reduce(column, "items", items)
        total, error_factor = sum(sums) / share, 1 + (error_factor - 1) * (1 - share)
    return SizeOverride(
        shape=(total,),
        error_factor=max(error_factor, 1),
        cause=f"{count(rows)} lists become {count(total)} rows",
    )


RULES: Rules = [
    ("pandas", "pivot pivot_table", _pivot),
    ("pandas", "unstack", _unstack),
    ("pandas", "crosstab", _crosstab),
    ("pandas", "get_dummies", _dummies),
    ("pandas", "from_spmatrix", _from_sparse),
    ("pandas", "from_product", _product),
    ("pandas", "melt", _melt),
    ("pandas", "explode", _explode),
]
