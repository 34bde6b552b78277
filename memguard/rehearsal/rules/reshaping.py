"""Results with a column for each distinct value: pivots, crosstabs and one-hot encodings."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import take_rows
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Evidence
from memguard.rehearsal.rules.folding import fold, index_columns, key_columns, with_columns
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.samples.scale import spread_positions
from memguard.rehearsal.samples.tally import hash_rows
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, quoted

# The cells of a wide result in the larger run.
_MOST_CELLS = 600_000
_MOST_DUMMIES = 128


def _wide(
    call: Call, stage: Stage, table: Any, down: list[pd.Series], across: list[pd.Series], run: Any
) -> Any:
    """``run`` makes the result from the rows at the positions given."""
    rows = stage.extents.rows_of(table) or len(table)
    (height, height_doubt), (width, width_doubt) = (
        _distinct(keys, rows, call, stage) for keys in (down, across)
    )
    hashes = hash_rows(across)
    values, sample_height = np.unique(hashes), len(np.unique(hash_rows(down)))
    most = _MOST_CELLS * stage.direction.factor
    keep = np.arange(len(hashes))
    if len(values) * sample_height > most * 1.5:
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

    ruling = Ruling(
        run(keep), shape, height_doubt * width_doubt, by_result=height * width > 4 * rows
    )
    ruling.basis, ruling.evidence = "the distinct values of its keys", Evidence.RULE
    ruling.cause = (
        f"{count(height)} values of {quoted([key.name for key in down])} x {count(width)} of "
        f"{quoted([key.name for key in across])}, filled or not"
    )
    return ruling


def _distinct(keys: list[pd.Series], rows: float, call: Call, stage: Stage) -> tuple[float, float]:
    if call.kwargs.get("dropna") is False and len(keys) > 1:
        return math.prod(stage.keys.distinct([key], rows)[0] for key in keys), 1.1
    return stage.keys.distinct(keys, rows)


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


def _pivot(call: Call, stage: Stage) -> Any:
    method = call.receiver is not None
    table = call.receiver if method else call.argument(0, "data")
    first = (1 if call.name == "pivot_table" else 0) + (not method)
    index, columns = call.argument(first, "index"), call.argument(first + 1, "columns")
    if columns is None or (index is None and call.name == "pivot_table"):
        return PASS
    down = index_columns(table) if index is None else key_columns(table, index)

    def run(keep: Any) -> Any:
        part = _observed(table, keep)
        return (call.on(part) if method else call.with_argument(0, "data", part)).run

    return _wide(call, stage, table, down, key_columns(table, columns), run)


def _unstack(call: Call, stage: Stage) -> Any:
    table, level = call.receiver, call.argument(0, "level", -1)
    if table.index.nlevels < 2:
        return PASS
    moved = [
        table.index._get_level_number(part)
        for part in (level if isinstance(level, list | tuple) else [level])
    ]
    staying = [number for number in range(table.index.nlevels) if number not in moved]
    down, across = index_columns(table, staying), index_columns(table, moved)
    return _wide(call, stage, table, down, across, lambda keep: call.on(_observed(table, keep)).run)


def _crosstab(call: Call, stage: Stage) -> Any:
    given = [call.argument(0, "index"), call.argument(1, "columns")]
    down, across = (key_columns(None, keys) for keys in given)

    def run(keep: Any) -> Any:
        smaller = call.with_argument(0, "index", [_observed(key, keep) for key in down])
        smaller = smaller.with_argument(1, "columns", [_observed(key, keep) for key in across])
        if (values := call.argument(2, "values")) is not None:
            smaller = smaller.with_argument(2, "values", take_rows(values, keep))
        return smaller.run

    first = given[0][0] if type(given[0]) is list else given[0]
    return _wide(call, stage, first, down, across, run)


def encoded_widths(
    columns: list[pd.Series], rows: float, stage: Stage
) -> tuple[list[float], list[pd.Series], float]:
    """Each column's real number of values, the columns folded to few of them, and the doubt."""
    counted = [stage.keys.distinct([column], rows) for column in columns]
    widths = [
        max(
            found - column.hasnans,
            len(column.dtype.categories) if isinstance(column.dtype, pd.CategoricalDtype) else 0,
        )
        for column, (found, _) in zip(columns, counted, strict=True)
    ]
    doubt = sum(found * doubt for found, doubt in counted) / max(
        sum(found for found, _ in counted), 1
    )
    most = (
        max(
            _MOST_DUMMIES,
            4_000_000 * stage.direction.factor // max(len(columns[0]), 1) // len(columns),
        )
        if rows == len(columns[0])
        else _MOST_DUMMIES
    )
    return widths, [fold(column, int(most)) for column in columns], max(doubt, 1)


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


def _dummies(call: Call, stage: Stage) -> Any:
    table = call.argument(0, "data")
    rows = stage.extents.rows_of(table)
    if isinstance(table, pd.DataFrame):
        labels = call.argument(4, "columns")
        if labels is None:
            labels = table.select_dtypes(include=["object", "string", "category"]).columns
        columns = [table[label] for label in labels]
    else:
        columns = [column for column in [as_column(table)] if column is not None]
    if not columns:
        return PASS
    widths, folded, doubt = encoded_widths(columns, rows, stage)
    changed = {new.name: new for new, old in zip(folded, columns, strict=True) if new is not old}
    smaller = with_columns(table, changed) if isinstance(table, pd.DataFrame) else folded[0]
    missing = max(0, sum(widths) - sum(map(values_in, folded)))
    ruling = Ruling(
        call.with_argument(0, "data", smaller).run,
        lambda result: (rows, result.shape[1] + missing),
        doubt,
    )
    ruling.cause = encoding_cause(columns, widths, rows)
    ruling.basis, ruling.evidence = "the distinct values of its columns", Evidence.RULE
    ruling.facts = {
        "widths": {
            str(column.name): round(width) for column, width in zip(columns, widths, strict=True)
        }
    }
    if call.kwargs.get("sparse"):
        ruling.ratio = rows / max(len(table), 1)
    else:
        ruling.by_result = missing > 0
        if missing and isinstance(table, pd.DataFrame):
            ruling.written = _written_share(max(widths), call.argument(7, "dtype"))
    return ruling


def _written_share(width: float, dtype: Any) -> float:
    """Each row sets one cell of a matrix of zeros, which NumPy gives huge pages from 2.2 on."""
    if np.lib.NumpyVersion(np.__version__) >= "2.2.0":
        return 1
    itemsize = getattr(pd.api.types.pandas_dtype(dtype or bool), "itemsize", 1)
    return -math.expm1(-mmap.PAGESIZE / itemsize / width)


def _product(call: Call, stage: Stage) -> Any:
    """`MultiIndex.from_product`."""
    factors = [
        factor if hasattr(factor, "__getitem__") else list(factor)
        for factor in call.argument(0, "iterables")
    ]
    lengths = [stage.extents.rows_of(factor) for factor in factors]
    rows = math.prod(lengths)
    most = stage.scale.known_rows(round(rows)) or stage.scale.derived_rows(rows, 64)
    while math.prod(map(len, factors)) > most * 1.5:
        longest = max(range(len(factors)), key=lambda place: len(factors[place]))
        factors[longest] = factors[longest][: math.ceil(len(factors[longest]) / 2)]
    cause = f"every combination gets a row: {' x '.join(map(count, lengths))} give {count(rows)}"
    return Ruling(
        call.with_argument(0, "iterables", factors).run, (rows,), cause=cause, by_result=True
    )


def _melt(call: Call, stage: Stage) -> Any:
    """Each column becomes as many rows as the table has, so the sample may need fewer."""
    table = call.receiver if call.receiver is not None else call.argument(0, "frame")
    rows = stage.extents.rows_of(table)
    most = max(8, stage.scale.derived_rows(rows * table.shape[1], 48) * 2 // table.shape[1])
    if len(table) <= most:
        return PASS
    fewer = take_rows(table, spread_positions(len(table), most))
    smaller = call.on(fewer) if call.receiver is not None else call.with_argument(0, "frame", fewer)
    return Ruling(smaller.run, lambda long: (len(long) / most * rows,), by_result=True)


def _explode(call: Call, stage: Stage) -> Any:
    table = call.receiver
    label = call.argument(0, "column") if table.ndim == 2 else None
    column = table if label is None else table[label[0] if isinstance(label, list) else label]
    rows = stage.extents.rows_of(table)
    if rows == len(table):
        return PASS

    def items(part: pd.Series) -> int:
        listed = (list, tuple, set, range, np.ndarray, pd.Index, pd.Series)
        return sum(max(len(cell), 1) if isinstance(cell, listed) else 1 for cell in part)

    lengths = column.map(lambda cell: len(cell) if hasattr(cell, "__len__") else 1).to_numpy(float)
    total, doubt = (
        items(column) * rows / len(column),
        1 + 2 * lengths.std() / max(lengths.mean(), 1) / math.sqrt(len(column)),
    )
    if doubt > 1.03:
        # A few long lists decide the total, and a sample may have missed them.
        sums, share = stage.keys.reduce(column, "items", items)
        total, doubt = sum(sums) / share, 1 + (doubt - 1) * (1 - share)
    return Ruling(
        shape=(total,), doubt=max(doubt, 1), cause=f"{count(rows)} lists become {count(total)} rows"
    )


RULES: Rules = [
    ("pandas", "pivot pivot_table", _pivot),
    ("pandas", "unstack", _unstack),
    ("pandas", "crosstab", _crosstab),
    ("pandas", "get_dummies", _dummies),
    ("pandas", "from_product", _product),
    ("pandas", "melt", _melt),
    ("pandas", "explode", _explode),
]
