"""Sizes, by formulas, the estimators that compare rows with rows."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from memguard.libraries.boosters.training_tables import some_rows
from memguard.libraries.sklearn import compat
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rules, SizeOverride
from memguard.rehearsal.model.details import WorksInBlocks
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import plain
from memguard.values.tables import is_sparse, is_table
from memguard.words import count, names, rough_count

_FITTED_ROWS = 200
_COMPARED_ROWS = 1200
# A sample is made of runs of neighbouring rows, which are more alike than others.
_RUN = 32
_BASIS = "the estimator's data structures, for this many rows"
_SUPPORT_VECTORS = names("SVC SVR NuSVC NuSVR OneClassSVM")
# Matrices of all pairs: how many are held at the peak, and how many stay in the model.
_SQUARES = {
    "AffinityPropagation": (5, 1), "GaussianProcessClassifier": (6.3, 1), "Isomap": (3, 2),
    "GaussianProcessRegressor": (2.7, 1), "KernelPCA": (1, 0), "KernelRidge": (3, 0), "MDS": (6, 1),
    "SpectralClustering": (4, 1), "LabelPropagation": (1, 0), "LabelSpreading": (3, 0),
}  # fmt: skip
# Settings that only cost time, and their values for the small fit.
_QUICK = {"max_iter": 250, "n_init": 1, "n_restarts_optimizer": 0, "n_jobs": 1, "perplexity": 5}
# Settings that can't be larger than the rows.
_BOUNDED = ("n_clusters", "n_components", "n_neighbors", "min_samples", "min_cluster_size")

# The figures below follow the estimators' data structures, and were tuned against real runs.
# The bytes for each row, beside the data, of libsvm, DBSCAN, single linkage, t-SNE and HDBSCAN.
_SVM_ROW, _DBSCAN_ROW, _SPANNING_ROW, _TSNE_ROW, _HDBSCAN_ROW = 200, 220, 300, 300, 400
# The same for a silhouette, and for cutting a dendrogram.
_SILHOUETTE_ROW, _FLAT_CLUSTER_ROW = 100, 100
# The bytes for each neighbour of a row.
_TSNE_NEIGHBOUR, _HDBSCAN_NEIGHBOUR = 75, 30
# DBSCAN's bytes for each pair of neighbours, found by a tree or by brute force, and what its stack
# adds if they are all in one cluster.
_TREE_PAIR, _TREE_STACK = ByteRange(8.8, 8, 10), ByteRange(4.2, 0, 4)
_BRUTE_PAIR, _BRUTE_STACK = ByteRange(19, 14, 26), ByteRange(4, 0, 0)
# With more columns than this, scikit-learn finds neighbours by brute force.
_MOST_TREE_COLUMNS = 15
# A classifier's share of support vectors against that in a small fit, and the least for any model.
_LATER_SUPPORT, _LEAST_SUPPORT = 0.75, 1 / 5
# The matrices of all pairs that exact t-SNE holds, and that HDBSCAN holds by brute force.
_TSNE_SQUARES, _HDBSCAN_SQUARES = 4, 2.1
# A KNNImputer's copies: of a block of distances, of a column's own rows of it, and of the data.
_IMPUTER_BLOCKS, _IMPUTER_ROW_COPIES, _IMPUTER_DATA_COPIES = 2.15, 3, 4


@dataclass(frozen=True)
class _Data:
    """A table's sample, with its real rows and bytes."""

    sample: Any
    rows: float
    # As float64, or as a sparse matrix.
    size: float

    @property
    def square(self) -> float:
        return 8 * self.rows**2

    @property
    def pairs(self) -> str:
        return (
            f"every row is compared with every row: {count(self.rows)} x {count(self.rows)} pairs"
        )


@dataclass(frozen=True)
class _Size:
    """What a fit needs while it runs, and what its model keeps."""

    working: ByteRange
    cause: str
    kept: float = 0


@dataclass(frozen=True)
class _Fitted:
    """The real number of rows that a model was fitted on."""

    rows: float


def _data(table: Any, context: RunContext) -> _Data | None:
    scaled_shape = context.scaled_shapes.of(table) if is_table(table) else None
    if scaled_shape is None or len(scaled_shape.full) != 2:
        return None
    return _Data(
        table, scaled_shape.full[0], scaled_shape.full_cells * (12 if is_sparse(table) else 8)
    )


def _copy(data: _Data) -> float:
    sample = data.sample
    ready = isinstance(sample, np.ndarray) and sample.dtype == float and sample.flags.c_contiguous
    return 0 if ready else data.size


def _support_vectors(model: Any, data: _Data) -> _Size:
    """Size a support vector machine.

    libsvm caches a row of the kernel for each row that it touches, up to `cache_size`.
    """
    share = len(model.support_) / model.shape_fit_[0]
    classes = max(len(getattr(model, "classes_", ())), 2)
    # Classes are compared two at a time, and more rows leave a smaller share on the margin.
    rows, later = (
        data.rows * 2 / classes,
        share * (_LATER_SUPPORT if hasattr(model, "classes_") else 1),
    )
    shares = later, share * _LEAST_SUPPORT, share
    caches = (min(model.cache_size * 2**20, 4 * rows**2 * each) for each in shares)
    fixed = ByteRange.within(_copy(data) + _SVM_ROW * data.rows, 1.2)
    cause = f"caches up to {count(model.cache_size)} MiB of the kernel of {count(data.rows)} rows"
    return _Size(fixed + ByteRange(*caches), cause, data.size * later)


def _neighbourhoods(model: Any, data: _Data) -> _Size:
    """Size DBSCAN by the share of the sample's pairs that are neighbours."""
    from scipy.sparse.csgraph import connected_components
    from sklearn.neighbors import radius_neighbors_graph

    sample = some_rows(data.sample, _COMPARED_ROWS)
    metric = {"metric": model.metric, "metric_params": model.metric_params, "p": model.p or 2}
    near = radius_neighbors_graph(sample, model.eps, n_jobs=1, **metric).tocoo()
    rows = sample.shape[0]
    gap = min(_RUN, rows // 8) * (rows < data.rows)
    found = int(np.count_nonzero(abs(near.row - near.col) > gap))
    compared = (rows - gap) * (rows - gap - 1)
    # Each pair is found twice. With none found, there may still be a few.
    spread = 2 * math.sqrt(2 * found + 2) + 0.1 * found
    pairs = ByteRange(found, max(found - spread, 0), found + spread).times(data.rows**2 / compared)
    # By brute force, the lists are built in C++ first.
    brute = is_sparse(sample) or sample.shape[1] > _MOST_TREE_COLUMNS or model.metric == "cosine"
    # A cluster's stack of rows to visit has up to half of its pairs.
    _, groups = connected_components(near, directed=False)
    largest = np.bincount(groups[near.row], minlength=1).max() / max(near.nnz, 1)
    pair, stack = (_BRUTE_PAIR, _BRUTE_STACK) if brute else (_TREE_PAIR, _TREE_STACK)
    each = astuple(pair + stack.times(largest))
    lists = ByteRange(*(size * number for size, number in zip(each, astuple(pairs), strict=True)))
    cause = (
        f"lists the neighbours of every row: {rough_count(pairs.best)} pairs are within "
        f"eps={model.eps:g}"
    )
    return _Size(lists + ByteRange.within(data.size + _DBSCAN_ROW * data.rows, 1.2), cause)


def _linkage(model: Any, data: _Data) -> _Size:
    """Size `AgglomerativeClustering`."""
    if model.connectivity is not None:
        raise CannotRehearse("its memory depends on how the real rows are connected")
    if model.linkage == "single" and model.metric != "cosine":
        size = _copy(data) + _SPANNING_ROW * data.rows
        return _Size(ByteRange.within(size, 1.5), "builds a spanning tree")
    # Half of the matrix, and scipy's working copy of that half.
    return _Size(
        ByteRange.within(data.square / (1 + (model.linkage == "single")), 1.05), data.pairs
    )


def _embedding(model: Any, data: _Data) -> _Size:
    """Size t-SNE."""
    if model.method == "exact":
        return _Size(ByteRange.within(_TSNE_SQUARES * data.square, 1.25), data.pairs)
    neighbours = min(data.rows, 3 * model.perplexity + 1)
    cause = f"holds {count(neighbours)} neighbours of each of {count(data.rows)} rows"
    size = data.rows * (neighbours * _TSNE_NEIGHBOUR + _TSNE_ROW) + data.size
    return _Size(ByteRange.within(size, 1.3), cause)


def _spanning(model: Any, data: _Data) -> _Size:
    """Size HDBSCAN."""
    if model.algorithm == "brute" or model.metric == "cosine" or is_sparse(data.sample):
        # The distances, and the copy that is partitioned for each row's nearest.
        return _Size(ByteRange.within(_HDBSCAN_SQUARES * data.square, 1.25), data.pairs)
    neighbours = model.min_samples or model.min_cluster_size
    size = 2 * data.size + data.rows * (_HDBSCAN_NEIGHBOUR * neighbours + _HDBSCAN_ROW)
    return _Size(ByteRange.within(size, 1.6), f"builds a tree over {count(data.rows)} rows")


def _squares(model: Any, data: _Data) -> _Size:
    """Size an estimator that holds matrices of all pairs."""
    peak, kept = _SQUARES[type(model).__name__]
    if getattr(model, "optimizer", None):
        # The gradient has a matrix for each of the kernel's parameters, and is joined from parts.
        peak += 1 + 2 * (model.kernel.n_dims if model.kernel is not None else 2)
    if type(model).__name__ == "KernelPCA" and (model.n_components or math.inf) >= 10:
        # From ten components on, the dense solver is chosen.
        peak += 1 + (model.n_components is None)
    if "nearest_neighbors" in str(getattr(model, "affinity", "")) or (
        getattr(model, "kernel", "") == "knn"
    ):
        raise CannotRehearse("its memory depends on how the real rows are connected")
    return _Size(ByteRange.within((peak - kept) * data.square, 1.3), data.pairs, kept * data.square)


_FORMULAS: dict[str, Callable[[Any, _Data], _Size]] = {
    **dict.fromkeys(_SUPPORT_VECTORS, _support_vectors),
    **dict.fromkeys(_SQUARES, _squares),
    "DBSCAN": _neighbourhoods,
    "AgglomerativeClustering": _linkage,
    "TSNE": _embedding,
    "HDBSCAN": _spanning,
}
SIZED = frozenset(_FORMULAS)


def _stretched(value: Any, short: int, rows: int) -> Any:
    if isinstance(value, np.ndarray) and value.shape[:1] == (short,) != value.shape[1:2]:
        return value[np.arange(rows) % short]
    return value


def _small_fit(call: Call, rows: int) -> Any:
    """Fit on a few rows, and repeat the answers so that there is one for each of the sample's."""
    model, short = call.receiver, min(rows, _FITTED_ROWS)
    saved = {name: getattr(model, name) for name in (*_QUICK, *_BOUNDED) if hasattr(model, name)}
    quick = {name: value for name, value in _QUICK.items() if saved.get(name) not in (None, -1)}
    bounded = {
        name: min(saved[name], short // 2) for name in _BOUNDED if type(saved.get(name)) is int
    }
    vars(model).update(quick | bounded | {"n_jobs": 1} if "n_jobs" in saved else quick | bounded)
    few = [some_rows(arg, short) for arg in call.args]
    options = {name: some_rows(plain(value), short) for name, value in call.kwargs.items()}
    try:
        result = call.function(*few, **options)
    finally:
        vars(model).update(saved)
    for name in ("labels_", "embedding_", "probabilities_", "transduction_"):
        if name in vars(model):
            setattr(model, name, _stretched(getattr(model, name), short, rows))
    return _stretched(result, short, rows)


def _fit(call: Call, context: RunContext) -> Any:
    model = call.receiver
    formula = _FORMULAS.get(type(model).__name__)
    data = _data(call.first_argument(), context) if formula else None
    if formula is None or data is None:
        return PASS
    settings = (getattr(model, name, "") for name in ("metric", "kernel", "affinity"))
    if any(isinstance(value, str) and value.startswith("precomputed") for value in settings):
        raise CannotRehearse(
            f"`{type(model).__name__}` on precomputed distances can't be told from a sample"
        )
    rows = data.sample.shape[0]
    context.ledger.drop_unseen(id(model))
    override = SizeOverride(
        lambda: _small_fit(call, rows), (data.rows,), working=ByteRange(), ratio=1
    )
    result = context.measure(call, override)
    size = context.meter.unhooked(lambda: formula(model, data))
    context.ledger.add_unseen(ByteRange.within(size.kept, 1.1), model)
    context.add_working_memory(size.working, size.cause, _BASIS, size.kept)
    context.attach(model, _Fitted(data.rows))
    return result


def _against_fitted(call: Call, context: RunContext) -> Any:
    """Size a prediction.

    A kernel method compares each new row with every row that it was fitted on.
    """
    model, data = call.receiver, _data(call.first_argument(), context)
    if type(model).__name__ not in _SQUARES or data is None:
        return PASS
    fitted = context.attached(model, _Fitted)
    if fitted is None or type(model).__name__ == "AffinityPropagation":
        return PASS
    copies = 2 if "Gaussian" in type(model).__name__ or type(model).__name__ == "Isomap" else 1
    others = fitted.rows
    cause = f"compares {count(data.rows)} rows with each of the {count(others)} it was fitted on"
    working = ByteRange.within(8 * copies * data.rows * others, 1.5)
    return SizeOverride(shape=(data.rows,), working=working, cause=cause, basis=_BASIS)


def _in_blocks(rows: float, others: float, width: float) -> float:
    """The bytes of one block of distances.

    scikit-learn makes distances a block at a time, of `working_memory` MiB as float64.
    """
    most = sys.modules["sklearn"].get_config()["working_memory"] * 2**20
    return float(min(rows * others * 8, max(most, others * 8)) * width / 8)


def _width(table: Any) -> int:
    dtypes = table.dtypes if hasattr(table, "iloc") else [table.dtype]
    return 4 if all(dtype == np.float32 for dtype in dtypes) else 8


def _silhouette(call: Call, context: RunContext) -> Any:
    data = _data(call.first_argument(), context)
    if data is None or call.kwargs.get("metric") == "precomputed":
        return PASS
    chosen = context.scaled_shapes.of(given := call.kwargs.get("sample_size"))
    rows = min(data.rows, chosen.full[0] if chosen else given or data.rows)
    data = replace(data, rows=rows, size=data.size * rows / data.rows)
    length = data.sample.shape[0]
    working = _in_blocks(rows, rows, _width(data.sample)) + data.size + _SILHOUETTE_ROW * rows
    by_row = call.name == "silhouette_samples"
    return SizeOverride(
        lambda: np.full(length, 0.5) if by_row else 0.5,
        (rows,),
        working=ByteRange.within(working, 1.1),
        cause=f"{data.pairs}, in blocks of scikit-learn's `working_memory`",
        basis=_BASIS,
        details=[WorksInBlocks()],
    )


def _impute(call: Call, context: RunContext) -> Any:
    data = _data(call.first_argument(), context)
    if type(call.receiver).__name__ != "KNNImputer" or data is None:
        return PASS
    model, sample = call.receiver, np.asarray(data.sample, float)
    if call.name != "transform":
        context.attach(model, _Fitted(data.rows))
        if call.name == "fit":
            return PASS
        context.call(call.site, model.fit, data.sample)
        context.log.forget_observation(call)
    fitted = context.attached(model, _Fitted)
    donors = fitted.rows if fitted else compat.fitted_rows(model)
    if donors is None:
        raise CannotTell
    missing = np.isnan(sample)
    block = _in_blocks(data.rows * missing.any(axis=1).mean(), donors, 8)
    # The distances, the counts of shared columns, and a column's own rows of the block.
    own_rows = missing.mean(axis=0).max() / max(missing.any(axis=1).mean(), 1e-9)
    blocks = max(_IMPUTER_BLOCKS, 1 + _IMPUTER_ROW_COPIES * own_rows)
    working = block * blocks + _IMPUTER_DATA_COPIES * data.size
    cause = f"compares each row that has a gap with {count(donors)} others, in blocks"
    return SizeOverride(
        lambda: _filled(model, data.sample, sample),
        (data.rows,),
        working=ByteRange.within(working, 1.25),
        cause=cause,
        basis=_BASIS,
        details=[WorksInBlocks()],
    )


def _filled(model: Any, table: Any, values: Any) -> Any:
    head = model.transform(some_rows(table, 2))
    filled = np.nan_to_num(np.resize(values, (len(values), head.shape[1])))
    return type(head)(filled, table.index, head.columns) if hasattr(head, "iloc") else filled


def _hierarchy(call: Call, context: RunContext) -> Any:
    """Size SciPy's `linkage`, from observations or from the distances that `pdist` gave."""
    given = call.argument("y")
    scaled_shape = context.scaled_shapes.of(given) if "hierarchy" in call.module else None
    if scaled_shape is None or not scaled_shape.scaled:
        return PASS
    condensed = len(scaled_shape.full) == 1
    rows = math.sqrt(2 * scaled_shape.full[0]) + 0.5 if condensed else scaled_shape.full[0]
    method = call.argument("method", "single") if call.name == "linkage" else call.name
    halves = (not condensed) + (method != "single")
    data = _Data(given, rows, 0)
    # With no copy to make, the check that they are finite still takes a byte for each.
    working = ByteRange.within(data.square / 2 * max(halves, 1 / 8), 1.05)
    return SizeOverride(shape=(rows - 1,), working=working, cause=data.pairs, basis=_BASIS, ratio=1)


def _flat_clusters(call: Call, context: RunContext) -> Any:
    """Size `fcluster`. A linkage has one row less than there are observations."""
    rows = context.scaled_shapes.rows_of(call.argument("Z"))
    return (
        SizeOverride(shape=(rows + 1,), working=ByteRange.within(_FLAT_CLUSTER_ROW * rows, 2))
        if rows
        else PASS
    )


RULES: Rules = [
    ("scipy", "linkage ward complete average weighted", _hierarchy),
    ("scipy", "fcluster", _flat_clusters),
    ("sklearn", "fit fit_transform fit_predict", _fit),
    ("sklearn", "predict predict_proba transform score", _against_fitted),
    ("sklearn", "silhouette_score silhouette_samples", _silhouette),
    ("sklearn", "fit transform fit_transform", _impute),
]
