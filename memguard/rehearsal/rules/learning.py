"""scikit-learn: splits, encoders, and fits that are cut short because only their memory matters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_sparse, is_table, shape_of
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Evidence, Halt
from memguard.rehearsal.numbers import at_full_size
from memguard.rehearsal.repeats.rounds import Rounds
from memguard.rehearsal.rules.distinct import real_hash_table
from memguard.rehearsal.rules.folding import with_columns
from memguard.rehearsal.rules.pairwise_models import SIZED
from memguard.rehearsal.rules.reshaping import encoded_widths, encoding_cause, values_in
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import names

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


def _split(call: Call, stage: Stage) -> Any:
    ratio = stage.extents.row_ratio(call.args[0])
    if ratio == 1:
        return PASS
    rows = stage.extents.rows_of(call.args[0])
    options = dict(call.kwargs)
    for name in ("test_size", "train_size"):
        if isinstance(options.get(name), int):
            options[name] = min(at_full_size(options[name]) / rows, 0.999)
    labels = as_column(options.get("stratify"))
    if labels is not None and (
        labels.value_counts().min() < 2 or labels.nunique() * 20 > len(labels)
    ):
        del options["stratify"]
    return Ruling(
        replace(call, kwargs=options).run, lambda part: ((shape_of(part) or (0,))[0] * ratio,)
    )


def _folds(call: Call, stage: Stage) -> Any:
    if not hasattr(call.receiver, "get_n_splits"):
        return PASS
    folds = stage.measure(call)
    total = call.receiver.get_n_splits(*call.args, **call.kwargs)
    advance = Call(call.site, next, "builtins", "next", None, (folds,), {})
    ratio = stage.extents.row_ratio(call.args[0])
    ruling = Ruling(shape=lambda rows: (len(rows) * ratio,))
    return Rounds((stage.measure(advance, ruling) for _ in range(total)), total, total)


def parts_of(estimator: Any) -> list[Any]:
    """An estimator, and those in it if it is a pipeline or an ensemble."""
    inner = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(part for part in inner if hasattr(part, "get_params"))]


@contextlib.contextmanager
def cut_short(estimator: Any) -> Iterator[None]:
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
            raise Halt(f"the memory of `{name}` can't be told from a sample")


def _fit(call: Call, stage: Stage) -> Any:
    estimator, table = call.receiver, call.argument(0, "X")
    ratio = stage.extents.row_ratio(table)
    _check_sizable(estimator, ratio > 1)

    def run() -> Any:
        with cut_short(estimator):
            return call.run()

    ruling = Ruling(run, extra_working=_native_working(estimator, table, stage))
    if type(estimator).__name__.startswith("HistGradientBoosting") and is_table(table):
        ruling.working, ruling.ratio = _histogram_boosting(call, table, stage), 1
    if type(estimator).__name__ == "TruncatedSVD" and is_sparse(table) and ratio > 1:
        ruling.working, ruling.ratio = _random_projections(estimator, table, stage), 1
    if hasattr(estimator, "partial_fit"):
        classifies = any(kind.__name__ == "ClassifierMixin" for kind in type(estimator).__mro__)
        ruling.facts["incremental"] = classifies, hasattr(estimator, "max_iter")
    result = stage.measure(call, ruling)
    trees = sum((_tree_bytes(part, ratio) for part in parts_of(estimator)), Amount())
    stage.ledger.drop_unseen(id(estimator))
    if trees.best:
        held = Amount.within(stage.full_bytes(table) / 2 if is_table(table) else 0, 1.5)
        # Trees are built one by one, and may grow far more slowly than the rows.
        with stage.in_call(native=False):
            stage.ledger.add_unseen(trees, estimator)
            stage.use_briefly(held, "the trees grow with the rows", "two of its trees", trees.best)
    return result


def _histogram_boosting(call: Call, table: Any, stage: Stage) -> Amount:
    """It copies rows only when there are many: to set some aside, and to choose the bins."""
    model, extent = call.receiver, stage.extents.of(table)
    assert extent is not None
    rows, columns = extent.full
    stopping = rows > 10_000 if model.early_stopping == "auto" else model.early_stopping
    doubles = isinstance(table, np.ndarray) and table.dtype == float
    doubles |= isinstance(table, pd.DataFrame) and [b.dtype for b in table._mgr.blocks] == [float]
    held = rows * columns * (8 * (not doubles) + 8 * bool(stopping) + 1)
    classes = (
        len(pd.unique(np.ravel(call.argument(1, "y")))) if hasattr(model, "predict_proba") else 1
    )
    binning = 8 * columns * _BINNED_ROWS * (rows > _BINNED_ROWS)
    histograms = (model.max_leaf_nodes or 256) * columns * 256 * 20
    training = rows * (30 + 24 * (classes if classes > 2 else 1)) + histograms
    return Amount.within(held + 16 * rows + max(binning, training), 1.2)


def _random_projections(model: Any, table: Any, stage: Stage) -> Amount:
    """Tall matrices for the rows and for the columns. A sample of text has far more columns."""
    extent = stage.extents.of(table)
    assert extent is not None
    rows, columns = extent.full
    width = model.n_components + model.n_oversamples
    return Amount.within(table.dtype.itemsize * width * (2.3 * rows + 2 * columns), 1.3)


def _native_working(estimator: Any, table: Any, stage: Stage) -> Amount:
    """liblinear copies the table as pairs of index and value; trees keep a few numbers a row."""
    extent = stage.extents.of(table)
    if extent is None or not extent.scaled:
        return Amount()
    working = 0.0
    for part in parts_of(estimator):
        if type(part).__name__.startswith("LinearSV") or getattr(part, "solver", "") == "liblinear":
            working += 16 * extent.full_cells + 60 * extent.full[0]
        elif "tree" in type(part).__module__ or "_forest" in type(part).__module__:
            working += 16 * extent.full[0]
    return Amount.within(working, 1.3)


def _tree_bytes(estimator: Any, ratio: float) -> Amount:
    members = getattr(estimator, "estimators_", None)
    fitted = [estimator] if members is None else np.ravel(np.array(members, dtype=object)).tolist()
    trees = [member.tree_ for member in fitted if hasattr(member, "tree_")]
    if not trees:
        return Amount()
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
    return Amount.within(nodes * (_NODE_BYTES + trees[0].value[0].nbytes) * copies, 1.4)


def _columns_of(table: Any) -> list[pd.Series]:
    if isinstance(table, pd.DataFrame):
        return [table.iloc[:, place] for place in range(table.shape[1])]
    return [pd.Series(column, copy=False) for column in np.asarray(table).reshape(len(table), -1).T]


def _one_hot(call: Call, stage: Stage) -> Any:
    encoder, table = call.receiver, call.argument(0, "X")
    kind = type(encoder).__name__
    if kind in ("LabelEncoder", "OrdinalEncoder") and call.name == "transform":
        return _encode_labels(call, stage)
    if kind == "LabelEncoder" and (column := as_column(table)) is not None:
        rows = stage.extents.rows_of(table)
        return (
            Ruling(hashing=(len(column), real_hash_table(rows, column.nunique())))
            if rows > len(column)
            else PASS
        )
    if (
        kind != "OneHotEncoder"
        or encoder.max_categories
        or encoder.min_frequency
        or encoder.categories != "auto"
    ):
        return PASS
    rows, columns = stage.extents.rows_of(table), _columns_of(table)
    ruling = Ruling(basis="the distinct values of its columns", evidence=Evidence.RULE)
    if call.name != "transform":
        widths, folded, doubt = encoded_widths(columns, rows, stage)
        encoder._memguard_missing = max(0, sum(widths) - sum(map(values_in, folded))), doubt
        encoder._memguard_cause = encoding_cause(columns, widths, rows)
        if isinstance(table, pd.DataFrame):
            smaller = with_columns(
                table,
                {new.name: new for new, old in zip(folded, columns, strict=True) if new is not old},
            )
        else:
            smaller = np.column_stack([column.to_numpy(table.dtype) for column in folded])
        call = call.with_argument(0, "X", smaller)
    encoder.handle_unknown = "ignore"
    missing, ruling.doubt = getattr(encoder, "_memguard_missing", (0, 1))
    ruling.run = call.run
    if call.name != "fit":
        ruling.shape = lambda result: (rows, result.shape[1] + missing)
        if not encoder.sparse_output:
            ruling.cause, ruling.by_result = getattr(encoder, "_memguard_cause", ""), missing > 0
    return ruling


def _encode_labels(call: Call, stage: Stage) -> Any:
    """An encoder that was fitted on one sample hasn't met every value of another."""
    encoder, values = call.receiver, call.args[0]
    if type(encoder).__name__ == "OrdinalEncoder":
        encoder.handle_unknown, encoder.unknown_value = "use_encoded_value", -1
    elif stage.extents.knows(encoder) and (column := as_column(values)) is not None:
        encoder.classes_ = np.union1d(encoder.classes_, np.asarray(column.unique())).astype(
            encoder.classes_.dtype
        )
    return PASS


def _confusion(call: Call, stage: Stage) -> Any:
    """Its fixed costs would swamp those of a short sample, and its classes don't grow with rows."""
    labels = as_column(call.argument(0, "y_true"))
    rows = stage.extents.rows_of(call.argument(0, "y_true"))
    if labels is None or rows <= len(labels):
        return PASS
    each = 16 if labels.dtype.kind in "iub" else 32 if labels.dtype.kind == "f" else 100
    return Ruling(
        shape=lambda matrix: matrix.shape, working=Amount.within(rows * each, 1.6), ratio=1
    )


RULES: Rules = [
    ("sklearn", "train_test_split", _split),
    ("sklearn", "split", _folds),
    ("sklearn", "fit transform fit_transform", _one_hot),
    ("sklearn", "fit fit_transform fit_predict", _fit),
    ("sklearn", "confusion_matrix", _confusion),
]
