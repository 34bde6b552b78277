"""What LightGBM and XGBoost allocate, as plain functions of a table's shape and the parameters.

The terms follow the libraries' data structures, and their constants are fitted to real runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Parameters = Mapping[str, Any]

_ALIASES = {
    "max_bin": ("max_bin", "max_bins"),
    "bin_sample": ("bin_construct_sample_cnt", "subsample_for_bin"),
    "leaves": ("num_leaves", "num_leaf", "max_leaves", "max_leaf", "max_leaf_nodes"),
    "pool": ("histogram_pool_size", "hist_pool_size"),
    "classes": ("num_class", "num_classes"),
    "bagging": ("bagging_fraction", "sub_row", "subsample", "bagging"),
    "bagging_every": ("bagging_freq", "subsample_freq"),
}
_FLOATS = {"float32", "float64"}
_FIT_IN_FLOAT32 = {"bool", "int8", "uint8", "int16", "uint16", "float16", "float32"}
# A gradient and a hessian, as doubles.
_HISTOGRAM_BIN = 16
# A double and a row number, in vectors that double as they grow.
_SAMPLED_VALUE = 14
_SPARSE_COLUMN_BELOW = 0.3
_SPARSE_ROWS_BELOW = 0.75

# LightGBM's bytes for an entry of a sparse column: stored, while binning, and in the row-wise copy
# beside its index. That copy's vectors have room to spare.
_SPARSE_STORED, _SPARSE_BINNING, _SPARSE_BY_ROW, _VECTOR_ROOM = 2, 9, 10, 1.5
# The bytes for each row while training: in each library, for each class, and for bagging.
_LIGHTGBM_ROW, _XGBOOST_ROW, _CLASS_ROW, _BAGGING_ROW = 20, 28, 16, 12
# What a LightGBM histogram takes for each column, beside its bins.
_HISTOGRAM_COLUMN = 64
# XGBoost stores columns densely above this share of values.
_DENSE_COLUMNS_ABOVE = 0.2
# The fewest rows for each node of XGBoost's that has a histogram.
_ROWS_PER_NODE = 22
# An entry of a quantile sketch, and the summaries that one of several levels starts with.
_SKETCH_ENTRY, _SKETCH_SUMMARIES = 16, 2.7
_TREE_BYTES, _LEAF_BYTES = 1_500, 300


@dataclass(frozen=True)
class TrainingTable:
    """The training data. Only the first three fields are needed for a rough figure."""

    rows: float
    columns: float
    # The dtypes that occur, or one for each column.
    dtypes: Sequence[str] = ("float64",)
    # "frame", "array" or "sparse". A frame that is one block of floats counts as an array.
    layout: str = "frame"
    # The distinct values of some or all of the columns. By default they have very many.
    distinct: Sequence[float] = ()
    # The shares of the cells that aren't zero, and that aren't missing.
    nonzero: float = 1
    present: float = 1

    @property
    def cells(self) -> float:
        return self.rows * self.columns

    def bins(self, most: int) -> list[float]:
        return [min(values, most, self.rows) for values in self.distinct or [most]]

    def total_bins(self, most: int) -> float:
        return self.columns * fmean(self.bins(most))


@dataclass(frozen=True)
class TrainingMemory:
    """The bytes that training takes, beyond the table itself."""

    # While the data set is built: the table as floats, and what choosing the bins takes.
    copy: float
    binning: float
    # The data set, for as long as it lives.
    data_set: float
    # While training: what grows with the rows, and the histograms.
    training: float
    histograms: float

    @property
    def building(self) -> float:
        return self.copy + self.binning + self.data_set

    @property
    def peak(self) -> float:
        return max(self.building, self.data_set + self.training + self.histograms)


@dataclass(frozen=True)
class BoosterCall:
    """A call that bins or trains, for the rewrites, which try the formulas on other parameters."""

    table: TrainingTable
    parameters: dict[str, Any]
    # False where the bins were chosen in an earlier cell.
    may_rebin: bool = False
    # The ``TableSummary`` of the frame that it was given, if any.
    frame: object = None


def setting(parameters: Parameters, name: str, default: Any) -> Any:
    """A parameter under any of its names."""
    given = (parameters.get(alias) for alias in _ALIASES.get(name, (name,)))
    value = next((value for value in given if value is not None), default)
    return float(value) if isinstance(value, str) and type(default) in (int, float) else value


def needs_doubles(dtype: str) -> bool:
    return str(dtype).lower() not in _FIT_IN_FLOAT32


def lightgbm_float_bytes(table: TrainingTable) -> int:
    """The width of the floats that LightGBM copies a table to; 0 if it needs no copy."""
    dtypes = set(map(str, table.dtypes))
    if table.layout == "frame":
        return 8 if any(map(needs_doubles, dtypes)) else 4
    return 0 if dtypes <= _FLOATS else 4


def lightgbm_need(table: TrainingTable, parameters: Parameters | None = None) -> TrainingMemory:
    """What LightGBM takes to bin a table and to train on it."""
    parameters = parameters or {}
    most = int(setting(parameters, "max_bin", 255))
    bins, stored = table.bins(most), table.cells * table.nonzero
    sampled = min(table.rows, setting(parameters, "bin_sample", 200_000))
    binning = sampled * table.columns * table.nonzero * _SAMPLED_VALUE
    index_bytes = (
        1 if table.total_bins(most) <= 256 else 2 if table.total_bins(most) <= 65536 else 4
    )
    if table.nonzero < _SPARSE_COLUMN_BELOW:
        data_set = _SPARSE_STORED * stored
        by_row = (index_bytes * _VECTOR_ROOM + _SPARSE_BY_ROW) * stored
        # Pairs of row and bin, until the columns are complete.
        binning += _SPARSE_BINNING * stored
    else:
        width = fmean([0.5 if n <= 16 else 1 if n <= 256 else 2 for n in bins])
        data_set = table.cells * width
        binning += table.cells * 0.5 * fmean([n <= 16 for n in bins])
        dense = table.nonzero >= _SPARSE_ROWS_BELOW
        by_row = table.cells * math.ceil(width) if dense else index_bytes * stored * _VECTOR_ROOM
    # A second copy of the bins, row by row, is made to time it against the first.
    training = 0 if setting(parameters, "force_col_wise", False) else by_row
    training += table.rows * (_LIGHTGBM_ROW + _CLASS_ROW * setting(parameters, "classes", 1))
    if setting(parameters, "bagging_every", 0) > 0:
        share = setting(parameters, "bagging", 1.0)
        training += table.rows * _BAGGING_ROW + data_set * share * (share <= 0.5)
    if setting(parameters, "linear_tree", False):
        data_set += 4 * table.cells
    leaves, depth = setting(parameters, "leaves", 31), setting(parameters, "max_depth", -1)
    leaves = min(leaves, 2 ** min(depth, 30)) if depth > 0 and leaves == 31 else leaves
    one = table.total_bins(most) * _HISTOGRAM_BIN + _HISTOGRAM_COLUMN * table.columns
    if (pool := setting(parameters, "pool", -1.0)) > 0:
        leaves = min(leaves, max(2, pool * 2**20 // one))
    copy = (stored if table.layout == "sparse" else table.cells) * lightgbm_float_bytes(table)
    return TrainingMemory(copy, binning, data_set + 4 * table.rows, training, one * (leaves + 2))


def xgboost_copy_bytes(table: TrainingTable) -> float:
    """The bytes of XGBoost's copy of a table.

    XGBoost reads arrays and float columns where they are, and copies other columns.
    """
    if table.layout != "frame":
        return 0
    others = [str(dtype) not in _FLOATS for dtype in table.dtypes]
    return 4 * table.cells * fmean(others)


def xgboost_need(
    table: TrainingTable, parameters: Parameters | None = None, *, quantile: bool = True
) -> TrainingMemory:
    """What XGBoost takes to bin a table and to train on it.

    ``quantile`` is for a QuantileDMatrix, which the scikit-learn classes make too.
    """
    parameters = parameters or {}
    most = int(setting(parameters, "max_bin", 256))
    stored = table.cells * (table.nonzero if table.layout == "sparse" else table.present)
    width = 1 if max(table.bins(most)) <= 256 else 2
    by_row = stored * (width if stored >= table.cells else 4) + 8 * table.rows
    dense = stored > _DENSE_COLUMNS_ABOVE * table.cells
    by_column = table.cells * width if dense else stored * (width + 8)
    sketch = _sketch_bytes(table, most, stored)
    classes = setting(parameters, "classes", 1)
    training = table.rows * (_XGBOOST_ROW + _CLASS_ROW * classes)
    method = setting(parameters, "tree_method", "hist")
    if quantile:
        data_set, binning = by_row + by_column, max(0, sketch - by_row - by_column)
    else:
        data_set, binning = 8 * stored + 8 * table.rows, 0
        training += 8 * stored if method in ("exact", "approx") else 0
        training += max(by_row + by_column, sketch) if method != "exact" else 0
    depth = min(setting(parameters, "max_depth", 6) or 30, 30)
    # Only nodes that may be split have one, and a deep tree runs out of rows to split.
    nodes = 1 / (1 / 2**depth + _ROWS_PER_NODE / table.rows)
    nodes = min(nodes, 2 * (setting(parameters, "leaves", 0) or math.inf))
    nodes = min(nodes, setting(parameters, "max_cached_hist_node", 65536))
    histograms = 0 if method == "exact" else nodes * table.total_bins(most) * _HISTOGRAM_BIN
    return TrainingMemory(
        xgboost_copy_bytes(table), binning, data_set + 4 * table.rows, training, histograms
    )


def _sketch_bytes(table: TrainingTable, most: int, stored: float) -> float:
    """The bytes of XGBoost's quantile sketch.

    Each column has a queue, and summaries of its values at several levels.
    """
    values = max(stored / table.columns, 1)
    levels = next(n for n in range(1, 64) if 2**n * min(values, 8 * most * n) >= values)
    entries = min(values, 8 * most * levels)
    filled = fmean(min(n, entries) for n in table.distinct or [entries])
    summaries = 2 if values <= entries else _SKETCH_SUMMARIES + math.log2(values / entries)
    return table.columns * _SKETCH_ENTRY * (entries + filled * summaries)


def model_bytes(rounds: float, leaves: float, classes: float = 1) -> float:
    """The trees, and the text that they pass through when training ends."""
    return rounds * classes * (_TREE_BYTES + _LEAF_BYTES * leaves)
