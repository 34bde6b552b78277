"""Sizes scikit-learn's splits, encoders and ordinary fits.

A fit is cut short, because only its memory matters.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.libraries.boosters.training_tables import only_block
from memguard.libraries.pandas.distinct import real_hash_table
from memguard.libraries.pandas.folding import with_columns
from memguard.libraries.pandas.reshaping import encoded_widths, encoding_cause, values_in
from memguard.libraries.sklearn import compat
from memguard.libraries.sklearn.pairwise_models import SIZED
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rules, SizeOverride
from memguard.rehearsal.model.details import Incremental
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.sampling.keys import as_column
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_sparse, is_table, shape_of
from memguard.words import names

# More rounds of these take time and no more memory.
_FEWER = {"max_iter": 3, "n_init": 1, "n_estimators": 2, "n_iter": 2}
_BINNED_ROWS = 200_000
# The size of a node of scikit-learn's trees, without its values.
_NODE_BYTES = 64
# Their memory depends on how the real rows lie. `SIZED` ones are hidden inside an ensemble.
_UNSIZED = SIZED | names(
    "OPTICS MeanShift Birch GridSearchCV RandomizedSearchCV HalvingGridSearchCV "
    "HalvingRandomSearchCV"
)

# A stratified split needs this many of the sample's rows for each class.
_ROWS_PER_CLASS = 20
# Histogram boosting, tuned against real runs: a histogram's bins and the bytes of each, and the
# bytes for each row that are always held, that training adds, and that it adds for each class.
_BINS, _BIN_BYTES = 256, 20
_ROW_BYTES, _TRAINING_ROW_BYTES, _CLASS_ROW_BYTES = 16, 30, 24
# Above this many rows it sets some aside for early stopping, by default.
_STOPPING_ROWS = 10_000
# The tall matrices that a randomized SVD holds at once, for the rows and for the columns.
_SVD_ROW_MATRICES, _SVD_COLUMN_MATRICES = 2.3, 2
_LIBLINEAR_CELL_BYTES, _LIBLINEAR_ROW_BYTES = 16, 60
_TREE_ROW_BYTES = 16
# What a confusion matrix takes for each row, by the kind of the labels' dtype.
_LABEL_BYTES, _OBJECT_LABEL_BYTES = {"i": 16, "u": 16, "b": 16, "f": 32}, 100


@dataclass(frozen=True)
class _Encoding:
    """What a one-hot encoder that was fitted on a sample would have made of the real columns."""

    missing_columns: float = 0
    error_factor: float = 1
    cause: str = ""


def _split(call: Call, context: RunContext) -> Any:
    if not call.args:
        return PASS
    ratio = context.scaled_shapes.row_ratio(call.args[0])
    if ratio == 1:
        return PASS
    rows = context.scaled_shapes.rows_of(call.args[0])
    options = dict(call.kwargs)
    for name in ("test_size", "train_size"):
        if isinstance(options.get(name), int):
            options[name] = min(at_full_size(options[name]) / rows, 0.999)
    labels = as_column(options.get("stratify"))
    if labels is not None and (
        labels.value_counts().min() < 2 or labels.nunique() * _ROWS_PER_CLASS > len(labels)
    ):
        del options["stratify"]
    return SizeOverride(
        replace(call, kwargs=options).run, lambda part: ((shape_of(part) or (0,))[0] * ratio,)
    )


def _folds(call: Call, context: RunContext) -> Any:
    if not hasattr(call.receiver, "get_n_splits"):
        return PASS
    folds = context.measure(call)
    total = call.receiver.get_n_splits(*call.args, **call.kwargs)
    advance = Call(call.site, next, "builtins", "next", None, (folds,), {})
    ratio = context.scaled_shapes.row_ratio(call.first_argument())
    override = SizeOverride(shape=lambda rows: (len(rows) * ratio,))
    return Rounds((context.measure(advance, override) for _ in range(total)), total, total)


def parts_of(estimator: Any) -> list[Any]:
    """An estimator, and those in it if it is a pipeline or an ensemble."""
    inner = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(part for part in inner if hasattr(part, "get_params"))]


@contextlib.contextmanager
def cut_short(estimator: Any) -> Iterator[None]:
    """Run an estimator, and those in it, for only a few rounds and on one thread."""
    saved = []
    for part in parts_of(estimator):
        for name, most in (*_FEWER.items(), ("n_jobs", 1)):
            value = None if type(part).__name__ == "TSNE" else getattr(part, name, None)
            if isinstance(value, int) and (value > most or name == "n_jobs"):
                saved.append((part, name, value))
                setattr(part, name, most)
    try:
        yield
    finally:
        for part, name, value in saved:
            setattr(part, name, value)


def _check_sizable(estimator: Any, scaled: bool) -> None:
    for part in parts_of(estimator):
        library, name = type(part).__module__.partition(".")[0], type(part).__name__
        if library in ("lightgbm", "xgboost", "catboost") or (name in _UNSIZED and scaled):
            raise CannotRehearse(f"the memory of `{name}` can't be told from a sample")


def _fit(call: Call, context: RunContext) -> Any:
    estimator, table = call.receiver, call.first_argument()
    ratio = context.scaled_shapes.row_ratio(table)
    _check_sizable(estimator, ratio > 1)

    def run() -> Any:
        with cut_short(estimator):
            return call.run()

    override = SizeOverride(run, extra_working=_native_working(estimator, table, context))
    if type(estimator).__name__.startswith("HistGradientBoosting") and is_table(table):
        override.working, override.ratio = _histogram_boosting(call, table, context), 1
    if type(estimator).__name__ == "TruncatedSVD" and is_sparse(table) and ratio > 1:
        override.working, override.ratio = _random_projections(estimator, table, context), 1
    if hasattr(estimator, "partial_fit"):
        classifies = any(kind.__name__ == "ClassifierMixin" for kind in type(estimator).__mro__)
        override.details.append(Incremental(classifies, hasattr(estimator, "max_iter")))
    result = context.measure(call, override)
    trees = sum((_tree_bytes(part, ratio) for part in parts_of(estimator)), ByteRange())
    context.ledger.drop_unseen(id(estimator))
    if trees.best:
        held = ByteRange.within(context.full_bytes(table) / 2 if is_table(table) else 0, 1.5)
        # Trees are built one by one, and may grow far more slowly than the rows.
        with context.in_call(native=False):
            context.ledger.add_unseen(trees, estimator)
            context.add_working_memory(
                held, "the trees grow with the rows", "two of its trees", trees.best
            )
    return result


def _histogram_boosting(call: Call, table: Any, context: RunContext) -> ByteRange:
    """The working memory of a `HistGradientBoosting` fit.

    It copies rows only when there are many: to set some aside, and to choose the bins.
    """
    model, scaled_shape = call.receiver, context.scaled_shapes.of(table)
    if scaled_shape is None or len(scaled_shape.full) != 2:
        raise CannotTell
    rows, columns = scaled_shape.full
    stopping = rows > _STOPPING_ROWS if model.early_stopping == "auto" else model.early_stopping
    array = only_block(table) if isinstance(table, pd.DataFrame) else table
    doubles = isinstance(array, np.ndarray) and array.dtype == float
    held = rows * columns * (8 * (not doubles) + 8 * bool(stopping) + 1)
    classes = len(pd.unique(np.ravel(call.argument("y")))) if hasattr(model, "predict_proba") else 1
    binning = 8 * columns * _BINNED_ROWS * (rows > _BINNED_ROWS)
    histograms = (model.max_leaf_nodes or 256) * columns * _BINS * _BIN_BYTES
    training = (
        rows * (_TRAINING_ROW_BYTES + _CLASS_ROW_BYTES * (classes if classes > 2 else 1))
        + histograms
    )
    return ByteRange.within(held + _ROW_BYTES * rows + max(binning, training), 1.2)


def _random_projections(model: Any, table: Any, context: RunContext) -> ByteRange:
    """The working memory of a `TruncatedSVD` of a sparse table.

    Tall matrices for the rows and for the columns. A sample of text has far more columns.
    """
    scaled_shape = context.scaled_shapes.of(table)
    assert scaled_shape is not None
    rows, columns = scaled_shape.full
    width = model.n_components + model.n_oversamples
    height = _SVD_ROW_MATRICES * rows + _SVD_COLUMN_MATRICES * columns
    return ByteRange.within(table.dtype.itemsize * width * height, 1.3)


def _native_working(estimator: Any, table: Any, context: RunContext) -> ByteRange:
    """What a fit allocates in native code, where it can't be traced.

    liblinear copies the table as pairs of index and value; trees keep a few numbers a row.
    """
    scaled_shape = context.scaled_shapes.of(table)
    if scaled_shape is None or not scaled_shape.scaled:
        return ByteRange()
    working = 0.0
    for part in parts_of(estimator):
        if type(part).__name__.startswith("LinearSV") or getattr(part, "solver", "") == "liblinear":
            working += _LIBLINEAR_CELL_BYTES * scaled_shape.full_cells
            working += _LIBLINEAR_ROW_BYTES * scaled_shape.full[0]
        elif compat.builds_trees(part):
            working += _TREE_ROW_BYTES * scaled_shape.full[0]
    return ByteRange.within(working, 1.3)


def _tree_bytes(estimator: Any, ratio: float) -> ByteRange:
    """What a fitted tree or ensemble would keep, with ``ratio`` times as many rows."""
    members = getattr(estimator, "estimators_", None)
    fitted = [estimator] if members is None else np.ravel(np.array(members, dtype=object)).tolist()
    trees = [member.tree_ for member in fitted if hasattr(member, "tree_")]
    if not trees:
        return ByteRange()
    depth, leaves = (
        getattr(estimator, "max_depth", None),
        getattr(estimator, "max_leaf_nodes", None),
    )
    most = min(2 ** (min(depth or 60, 60) + 1), 2 * (leaves or 2**60))
    nodes = float(np.mean([tree.node_count for tree in trees]))
    if type(estimator).__name__ != "IsolationForest":
        # A tree that stops at a depth fills only part of the room that the depth allows.
        nodes = max(nodes, 1 / (1 / (nodes * ratio) + 1 / most))
    copies = len(trees) * (getattr(estimator, "n_estimators", 2) / 2 if members is not None else 1)
    return ByteRange.within(nodes * (_NODE_BYTES + trees[0].value[0].nbytes) * copies, 1.4)


def _columns_of(table: Any) -> list[pd.Series]:
    if isinstance(table, pd.DataFrame):
        return [table.iloc[:, place] for place in range(table.shape[1])]
    if is_sparse(table):
        raise CannotTell
    # A list of rows may mix numbers and text.
    array = np.asarray(table, object if isinstance(table, list | tuple) else None)
    columns = [pd.Series(column, copy=False) for column in array.reshape(len(table), -1).T]
    return [column.infer_objects() for column in columns] if array is not table else columns


def _one_hot(call: Call, context: RunContext) -> Any:
    """Size an encoder by the distinct values of the real columns."""
    encoder, kind = call.receiver, type(call.receiver).__name__
    table = call.first_argument()
    if kind in ("LabelEncoder", "OrdinalEncoder") and call.name == "transform":
        return _encode_labels(encoder, table, context)
    if kind == "LabelEncoder" and (column := as_column(table)) is not None:
        rows = context.scaled_shapes.rows_of(table)
        return (
            SizeOverride(hashing=(len(column), real_hash_table(rows, column.nunique())))
            if rows > len(column)
            else PASS
        )
    if (
        kind != "OneHotEncoder"
        or encoder.max_categories
        or encoder.min_frequency
        or not isinstance(encoder.categories, str)
    ):
        return PASS
    rows = context.scaled_shapes.rows_of(table)
    override = SizeOverride(basis="the distinct values of its columns", evidence=Evidence.RULE)
    if call.name != "transform":
        columns = _columns_of(table)
        widths, folded, error_factor = encoded_widths(columns, rows, context)
        missing = max(0, sum(widths) - sum(map(values_in, folded)))
        cause = encoding_cause(columns, widths, rows)
        context.attach(encoder, _Encoding(missing, error_factor, cause))
        if isinstance(table, pd.DataFrame):
            smaller = with_columns(
                table,
                {new.name: new for new, old in zip(folded, columns, strict=True) if new is not old},
            )
        else:
            dtype = getattr(table, "dtype", object)
            smaller = np.column_stack([column.to_numpy(dtype) for column in folded])
        call = call.with_argument(("X", "y"), smaller)
    encoder.handle_unknown = "ignore"
    encoding = context.attached(encoder, _Encoding) or _Encoding()
    override.run, override.error_factor = call.run, encoding.error_factor
    if call.name != "fit":
        override.shape = lambda result: (rows, result.shape[1] + encoding.missing_columns)
        if not encoder.sparse_output:
            override.cause, override.by_result = encoding.cause, encoding.missing_columns > 0
    return override


def _encode_labels(encoder: Any, values: Any, context: RunContext) -> Any:
    """Let an encoder accept values that it hasn't met.

    An encoder that was fitted on one sample hasn't met every value of another.
    """
    if type(encoder).__name__ == "OrdinalEncoder":
        encoder.handle_unknown, encoder.unknown_value = "use_encoded_value", -1
    elif context.scaled_shapes.knows(encoder) and (column := as_column(values)) is not None:
        encoder.classes_ = np.union1d(encoder.classes_, np.asarray(column.unique())).astype(
            encoder.classes_.dtype
        )
    return PASS


def _confusion(call: Call, context: RunContext) -> Any:
    """Size `confusion_matrix` by its rows.

    Its fixed costs would swamp those of a short sample, and its classes don't grow with rows.
    """
    labels = as_column(call.argument("y_true"))
    rows = context.scaled_shapes.rows_of(call.argument("y_true"))
    if labels is None or rows <= len(labels):
        return PASS
    each = _LABEL_BYTES.get(labels.dtype.kind, _OBJECT_LABEL_BYTES)
    return SizeOverride(
        shape=lambda matrix: matrix.shape, working=ByteRange.within(rows * each, 1.6), ratio=1
    )


RULES: Rules = [
    ("sklearn", "train_test_split", _split),
    ("sklearn", "split", _folds),
    ("sklearn", "fit transform fit_transform", _one_hot),
    ("sklearn", "fit fit_transform fit_predict", _fit),
    ("sklearn", "confusion_matrix", _confusion),
]
