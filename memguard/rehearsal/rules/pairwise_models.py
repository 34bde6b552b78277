"""scikit-learn's estimators that compare rows with rows. Formulas size them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import is_sparse, is_table
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.numbers import plain
from memguard.rehearsal.rules.booster_tables import some_rows
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, names, rough_count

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


@dataclass(frozen=True)
class _Data:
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
    working: Amount
    cause: str
    kept: float = 0


def _data(table: Any, stage: Stage) -> _Data | None:
    extent = stage.extents.of(table) if is_table(table) else None
    if extent is None or len(extent.full) != 2:
        return None
    return _Data(table, extent.full[0], extent.full_cells * (12 if is_sparse(table) else 8))


def _copy(data: _Data) -> float:
    sample = data.sample
    ready = isinstance(sample, np.ndarray) and sample.dtype == float and sample.flags.c_contiguous
    return 0 if ready else data.size


def _support_vectors(model: Any, data: _Data) -> _Size:
    """libsvm caches a row of the kernel for each row that it touches, up to `cache_size`."""
    share = len(model.support_) / model.shape_fit_[0]
    classes = max(len(getattr(model, "classes_", ())), 2)
    # Classes are compared two at a time, and more rows leave a smaller share on the margin.
    rows, later = data.rows * 2 / classes, share * (0.75 if hasattr(model, "classes_") else 1)
    caches = (min(model.cache_size * 2**20, 4 * rows**2 * s) for s in (later, share / 5, share))
    fixed = Amount.within(_copy(data) + 200 * data.rows, 1.2)
    cause = f"caches up to {count(model.cache_size)} MiB of the kernel of {count(data.rows)} rows"
    return _Size(fixed + Amount(*caches), cause, data.size * later)


def _neighbourhoods(model: Any, data: _Data) -> _Size:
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
    pairs = Amount(found, max(found - spread, 0), found + spread).times(data.rows**2 / compared)
    # By brute force, the lists are built in C++ first.
    brute = is_sparse(sample) or sample.shape[1] > 15 or model.metric == "cosine"
    # A cluster's stack of rows to visit has up to half of its pairs.
    _, groups = connected_components(near, directed=False)
    largest = np.bincount(groups[near.row], minlength=1).max() / max(near.nnz, 1)
    each = (19 + 4 * largest, 14, 26) if brute else (8.8 + 4.2 * largest, 8, 10 + 4 * largest)
    lists = Amount(*(size * number for size, number in zip(each, astuple(pairs), strict=True)))
    cause = (
        f"lists the neighbours of every row: {rough_count(pairs.best)} pairs are within "
        f"eps={model.eps:g}"
    )
    return _Size(lists + Amount.within(data.size + 220 * data.rows, 1.2), cause)


def _linkage(model: Any, data: _Data) -> _Size:
    if model.connectivity is not None:
        raise Halt("its memory depends on how the real rows are connected")
    if model.linkage == "single" and model.metric != "cosine":
        return _Size(Amount.within(_copy(data) + 300 * data.rows, 1.5), "builds a spanning tree")
    # Half of the matrix, and scipy's working copy of that half.
    return _Size(Amount.within(data.square / (1 + (model.linkage == "single")), 1.05), data.pairs)


def _embedding(model: Any, data: _Data) -> _Size:
    if model.method == "exact":
        return _Size(Amount.within(4 * data.square, 1.25), data.pairs)
    neighbours = min(data.rows, 3 * model.perplexity + 1)
    cause = f"holds {count(neighbours)} neighbours of each of {count(data.rows)} rows"
    return _Size(Amount.within(data.rows * (neighbours * 75 + 300) + data.size, 1.3), cause)


def _spanning(model: Any, data: _Data) -> _Size:
    if model.algorithm == "brute" or model.metric == "cosine" or is_sparse(data.sample):
        # The distances, and the copy that is partitioned for each row's nearest.
        return _Size(Amount.within(2.1 * data.square, 1.25), data.pairs)
    neighbours = model.min_samples or model.min_cluster_size
    size = 2 * data.size + data.rows * (30 * neighbours + 400)
    return _Size(Amount.within(size, 1.6), f"builds a tree over {count(data.rows)} rows")


def _squares(model: Any, data: _Data) -> _Size:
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
        raise Halt("its memory depends on how the real rows are connected")
    return _Size(Amount.within((peak - kept) * data.square, 1.3), data.pairs, kept * data.square)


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


def _fit(call: Call, stage: Stage) -> Any:
    model = call.receiver
    formula = _FORMULAS.get(type(model).__name__)
    data = _data(call.argument(0, "X"), stage) if formula else None
    if formula is None or data is None:
        return PASS
    settings = (getattr(model, name, "") for name in ("metric", "kernel", "affinity"))
    if any(isinstance(value, str) and value.startswith("precomputed") for value in settings):
        raise Halt(f"`{type(model).__name__}` on precomputed distances can't be told from a sample")
    rows = data.sample.shape[0]
    stage.ledger.drop_unseen(id(model))
    ruling = Ruling(lambda: _small_fit(call, rows), (data.rows,), working=Amount(), ratio=1)
    result = stage.measure(call, ruling)
    size = stage.meter.unhooked(lambda: formula(model, data))
    stage.ledger.add_unseen(Amount.within(size.kept, 1.1), model)
    stage.use_briefly(size.working, size.cause, _BASIS, size.kept)
    model._memguard_rows = data.rows
    return result


def _against_fitted(call: Call, stage: Stage) -> Any:
    """A kernel method compares each new row with every row that it was fitted on."""
    model, data = call.receiver, _data(call.argument(0, "X"), stage)
    if type(model).__name__ not in _SQUARES or data is None:
        return PASS
    fitted = getattr(model, "_memguard_rows", None)
    if fitted is None or type(model).__name__ == "AffinityPropagation":
        return PASS
    copies = 2 if "Gaussian" in type(model).__name__ or type(model).__name__ == "Isomap" else 1
    cause = f"compares {count(data.rows)} rows with each of the {count(fitted)} it was fitted on"
    working = Amount.within(8 * copies * data.rows * fitted, 1.5)
    return Ruling(shape=(data.rows,), working=working, cause=cause, basis=_BASIS)


def _in_blocks(rows: float, others: float, width: float) -> float:
    """scikit-learn makes distances a block at a time, of `working_memory` MiB as float64."""
    most = sys.modules["sklearn"].get_config()["working_memory"] * 2**20
    return float(min(rows * others * 8, max(most, others * 8)) * width / 8)


def _width(table: Any) -> int:
    dtypes = table.dtypes if hasattr(table, "iloc") else [table.dtype]
    return 4 if all(dtype == np.float32 for dtype in dtypes) else 8


def _silhouette(call: Call, stage: Stage) -> Any:
    data = _data(call.argument(0, "X"), stage)
    if data is None or call.kwargs.get("metric") == "precomputed":
        return PASS
    chosen = stage.extents.of(given := call.kwargs.get("sample_size"))
    rows = min(data.rows, chosen.full[0] if chosen else given or data.rows)
    data = replace(data, rows=rows, size=data.size * rows / data.rows)
    length = data.sample.shape[0]
    working = _in_blocks(rows, rows, _width(data.sample)) + data.size + 100 * rows
    by_row = call.name == "silhouette_samples"
    return Ruling(
        lambda: np.full(length, 0.5) if by_row else 0.5,
        (rows,),
        working=Amount.within(working, 1.1),
        cause=f"{data.pairs}, in blocks of scikit-learn's `working_memory`",
        basis=_BASIS,
        facts={"blocks": True},
    )


def _impute(call: Call, stage: Stage) -> Any:
    data = _data(call.argument(0, "X"), stage)
    if type(call.receiver).__name__ != "KNNImputer" or data is None:
        return PASS
    model, sample = call.receiver, np.asarray(data.sample, float)
    if call.name != "transform":
        model._memguard_rows = data.rows
        if call.name == "fit":
            return PASS
        stage.call(call.site, model.fit, data.sample)
        stage.log.forget_sighting(call)
    donors = getattr(model, "_memguard_rows", len(model._fit_X))
    missing = np.isnan(sample)
    block = _in_blocks(data.rows * missing.any(axis=1).mean(), donors, 8)
    # The distances, the counts of shared columns, and a column's own rows of the block.
    own_rows = missing.mean(axis=0).max() / max(missing.any(axis=1).mean(), 1e-9)
    working = block * max(2.15, 1 + 3 * own_rows) + 4 * data.size
    cause = f"compares each row that has a gap with {count(donors)} others, in blocks"
    return Ruling(
        lambda: _filled(model, data.sample, sample),
        (data.rows,),
        working=Amount.within(working, 1.25),
        cause=cause,
        basis=_BASIS,
        facts={"blocks": True},
    )


def _filled(model: Any, table: Any, values: Any) -> Any:
    head = model.transform(some_rows(table, 2))
    filled = np.nan_to_num(np.resize(values, (len(values), head.shape[1])))
    return type(head)(filled, table.index, head.columns) if hasattr(head, "iloc") else filled


def _hierarchy(call: Call, stage: Stage) -> Any:
    """scipy's `linkage`, from observations or from the distances that `pdist` gave."""
    given = call.argument(0, "y")
    extent = stage.extents.of(given) if "hierarchy" in call.module else None
    if extent is None or not extent.scaled:
        return PASS
    condensed = len(extent.full) == 1
    rows = math.sqrt(2 * extent.full[0]) + 0.5 if condensed else extent.full[0]
    method = call.argument(1, "method", "single") if call.name == "linkage" else call.name
    halves = (not condensed) + (method != "single")
    data = _Data(given, rows, 0)
    # With no copy to make, the check that they are finite still takes a byte for each.
    working = Amount.within(data.square / 2 * max(halves, 1 / 8), 1.05)
    return Ruling(shape=(rows - 1,), working=working, cause=data.pairs, basis=_BASIS, ratio=1)


def _flat_clusters(call: Call, stage: Stage) -> Any:
    """A linkage has one row less than there are observations."""
    rows = stage.extents.rows_of(call.argument(0, "Z"))
    return Ruling(shape=(rows + 1,), working=Amount.within(100 * rows, 2)) if rows else PASS


RULES: Rules = [
    ("scipy", "linkage ward complete average weighted", _hierarchy),
    ("scipy", "fcluster", _flat_clusters),
    ("sklearn", "fit fit_transform fit_predict", _fit),
    ("sklearn", "predict predict_proba transform score", _against_fitted),
    ("sklearn", "silhouette_score silhouette_samples", _silhouette),
    ("sklearn", "fit transform fit_transform", _impute),
]
