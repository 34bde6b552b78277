"""Sizes cross-validation and searches by the largest fold of the costliest candidates."""

from __future__ import annotations

import itertools
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.libraries.sklearn import compat
from memguard.libraries.sklearn.pipelines import APPLYING, as_one_call
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import plain
from memguard.values.tables import is_table

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV")
_MOST_CANDIDATES = 2000
_MOST_KINDS = 12
_MOST_SPLITS_SEEN = 20
# A new Python with scikit-learn and pandas imported.
_WORKER = ByteRange(115e6, 0, 160e6)
_BASIS = "one fold, tried on a sample and extended"
# Every score in a rehearsal.
_SCORE = 0.5
# A limit of None ranks as a number this large.
_UNLIMITED = 1e6


class _Folds:
    """The largest fold of a cross-validation, which stands for all of them."""

    def __init__(self, call: Call, context: RunContext, model: Any, cv: Any) -> None:
        from sklearn.base import is_classifier
        from sklearn.model_selection import check_cv

        self._call, self._context = replace(call, receiver=None, args=(), kwargs={}), context
        self.X, self.y = call.argument("X"), call.argument("y")
        data = self.X, self.y, call.kwargs.get("groups")
        splitter = check_cv(plain(cv), self.y, classifier=is_classifier(model))
        self.count = splitter.get_n_splits(*data)
        splits = itertools.islice(splitter.split(*data), _MOST_SPLITS_SEEN)
        self._train, self._test = max(splits, key=lambda split: len(split[0]))

    def _rows(self, table: Any, rows: Any) -> Any:
        if table is None:
            return None
        shape = (len(rows) * self._context.scaled_shapes.row_ratio(table),)
        taking, take = replace(self._call, args=(table,)), compat.indexer()
        return self._context.measure(taking, SizeOverride(lambda: take(table, rows), shape))

    def fit_one(self, model: Any, method: str = "predict") -> tuple[Any, Any]:
        """A fitted copy of the model, and what it gives for the rest of the rows."""
        from sklearn.base import clone

        context, site, model = self._context, self._call.site, clone(model)
        X, y = self._rows(self.X, self._train), self._rows(self.y, self._train)
        rest = self._rows(self.X, self._test)
        context.call(site, model.fit, X, y)
        applied = (
            context.call(site, getattr(model, method), rest) if hasattr(model, method) else None
        )
        return model, applied

    def fit_in_workers(self, model: Any, jobs: Any, tasks: int, method: str = "predict") -> Any:
        """As ``fit_one``, counted once for each process that ``n_jobs`` starts."""
        import joblib

        context, jobs = self._context, plain(jobs) or 1
        workers = jobs if jobs > 0 else max(joblib.cpu_count() + 1 + jobs, 1)
        if workers == 1:
            return self.fit_one(model, method)
        before, earlier_peak = context.growth(), context.log.recent_peak
        with context.uncounted():
            context.log.recent_peak = ByteRange()
            outcome = self.fit_one(model, method)
            one = context.log.recent_peak - before
        context.log.recent_peak = earlier_peak
        busy = min(workers, tasks)
        # They stay for five minutes, and may be there already. The table goes to shared memory.
        context.ledger.drop_unseen(id(joblib))
        context.ledger.add_unseen(_WORKER.times(workers), joblib)
        shared = ByteRange.within(context.full_bytes(self.X) if is_table(self.X) else 0)
        # Their peaks need not coincide.
        folds = ByteRange(one.best * busy, one.low * (1 + busy) / 2, one.high * busy)
        cause = f"each of {busy} workers copies a fold and fits a model"
        # The kernel only waits, and workers can be stopped.
        with context.in_call(native=False):
            context.add_working_memory(shared + folds, cause, _BASIS, _WORKER.best * workers)
        return outcome


def _cross_validate(call: Call, context: RunContext) -> Any:
    model, options = call.argument("estimator"), call.kwargs
    folds = _Folds(call, context, model, options.get("cv"))
    method = options.get("method", "predict")
    fitted, applied = folds.fit_in_workers(model, options.get("n_jobs"), folds.count, method)
    scores = np.full(folds.count, _SCORE)
    if call.name == "cross_val_score":
        return as_one_call(call, context, scores)
    if call.name == "cross_val_predict":
        scaled_shape = context.scaled_shapes.of(folds.X)
        if scaled_shape is None:
            raise CannotRehearse("what it predicts for isn't a table in memory")
        shape = (scaled_shape.sample[0], *applied.shape[1:])
        override = SizeOverride(
            lambda: np.resize(applied, shape).copy(), (scaled_shape.full[0],), working=ByteRange()
        )
        return as_one_call(call, context, context.measure(call, override))
    result: dict[str, Any] = dict.fromkeys(("fit_time", "score_time"), scores)
    for side in ("test", "train")[: 1 + bool(options.get("return_train_score"))]:
        result |= {f"{side}_{name}": scores for name in _metrics(options.get("scoring"))}
    if options.get("return_estimator"):
        result["estimator"] = [fitted] * folds.count
        context.ledger.add_unseen(context.ledger.drop_unseen(id(fitted)).times(folds.count), fitted)
    return as_one_call(call, context, result)


def _metrics(scoring: Any) -> list[str]:
    return list(scoring) if isinstance(scoring, list | tuple | set | dict) else ["score"]


def _search(call: Call, context: RunContext) -> Any:
    search = call.receiver
    if type(search).__name__ not in _SEARCHES:
        return PASS
    if call.name != "fit":
        method = getattr(search.best_estimator_, call.name)
        return as_one_call(
            call, context, context.call(call.site, method, *call.args, **call.kwargs)
        )
    from sklearn.base import clone

    candidates = _candidates(search)
    folds = _Folds(call, context, search.estimator, search.cv)
    for chosen in _costliest(candidates):
        model = clone(search.estimator).set_params(**clone(chosen, safe=False))
        folds.fit_in_workers(model, search.n_jobs, folds.count * len(candidates))
    if search.refit:
        # The winner may be a smaller model, so this fit alone must not refuse the cell.
        certain = context.log.certain
        context.log.certain = (
            certain if len(candidates) == 1 else min(certain, context.growth().low)
        )
        context.call(call.site, model.fit, folds.X, folds.y)
        context.log.certain = certain
        search.best_estimator_ = model
    _note_results(search, candidates, chosen, folds.count)
    return as_one_call(call, context, search)


def _candidates(search: Any) -> list[dict[str, Any]]:
    from sklearn.model_selection import ParameterGrid, ParameterSampler

    if hasattr(search, "param_grid"):
        grid = ParameterGrid(search.param_grid)
        last = len(grid) - 1
        return [grid[k] for k in range(last, -1, -math.ceil(len(grid) / _MOST_CANDIDATES))]
    number = min(plain(search.n_iter), _MOST_CANDIDATES)
    seed = search.random_state if isinstance(search.random_state, int) else 0
    return list(ParameterSampler(search.param_distributions, number, random_state=seed))


def _costliest(candidates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each choice of steps, the candidate whose numbers are largest."""
    kinds: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for candidate in candidates:
        steps = (type(value).__name__ for value in candidate.values() if hasattr(value, "fit"))
        kinds.setdefault(tuple(steps), []).append(candidate)
    if len(kinds) > _MOST_KINDS:
        raise CannotRehearse(f"it compares more than {_MOST_KINDS} kinds of model")
    return [max(alike, key=_weights) for alike in kinds.values()]


def _weights(candidate: dict[str, Any]) -> tuple[float, float]:
    """Rank a candidate by its counts, and then by its rates.

    Counts decide a model's size. Rates and penalties, which span more powers of ten, don't.
    """
    counts = {name: value for name, value in candidate.items() if not isinstance(value, float)}
    return round(_weight(counts), 9), _weight(candidate)


def _weight(candidate: dict[str, Any]) -> float:
    total = 0.0
    for name, value in candidate.items():
        for number in value if isinstance(value, tuple) else [value]:
            size = _UNLIMITED if number is None else number
            if isinstance(size, numbers.Real) and float(size) > 0:
                total += math.log(size) * (-1 if name.rpartition("__")[2][:4] == "min_" else 1)
    return total


def _note_results(
    search: Any, candidates: list[dict[str, Any]], best: dict[str, Any], splits: int
) -> None:
    scores = np.full(len(candidates), _SCORE)
    results: dict[str, Any] = {"params": candidates}
    for name in {name for candidate in candidates for name in candidate}:
        results[f"param_{name}"] = [candidate.get(name) for candidate in candidates]
    measures = ["fit_time", "score_time"]
    for side in ("test", "train")[: 1 + bool(search.return_train_score)]:
        measures += [f"{side}_{metric}" for metric in _metrics(search.scoring)]
    for kind in ("mean", "std", "rank", *(f"split{k}" for k in range(splits))):
        results |= {f"{kind}_{measure}": scores for measure in measures}
    vars(search).update(
        cv_results_=results, best_params_=best, best_score_=_SCORE, best_index_=0, n_splits_=splits
    )


RULES: Rules = [
    ("sklearn", "cross_val_score cross_validate cross_val_predict", _cross_validate),
    ("sklearn", f"fit {APPLYING}", _search),
]
