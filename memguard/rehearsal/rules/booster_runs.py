"""Tiny runs of LightGBM and XGBoost, so that later lines have a model to work with.

They use one thread, since OpenMP's others don't survive a fork, and their memory isn't counted.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.numbers import plain
from memguard.rehearsal.stage import Stage

ROUNDS = 2
_TINY = {
    "lightgbm": {"num_leaves": 4, "num_threads": 1, "verbosity": -1, "device_type": "cpu"},
    "xgboost": {"max_depth": 2, "nthread": 1, "verbosity": 0, "device": "cpu"},
}
_ROUNDS_IN_PARAMETERS = (
    "num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees", "num_round",
    "num_rounds", "nrounds", "num_boost_round", "n_estimators", "max_iter",
)  # fmt: skip


def arguments_of(call: Call) -> dict[str, Any]:
    """The arguments that were given, all by name."""
    names = list(inspect.signature(call.function).parameters)
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    return {name: plain(value) for name, value in given.items()}


def rounds_of(parameters: dict[str, Any], default: int) -> int:
    return int(next(filter(None, map(parameters.get, _ROUNDS_IN_PARAMETERS)), default))


def tiny_parameters(library: str, parameters: dict[str, Any]) -> dict[str, Any]:
    dropped = (*_ROUNDS_IN_PARAMETERS, "n_jobs", "verbose", "device")
    return {k: v for k, v in parameters.items() if k not in dropped} | _TINY[library]


def uncounted(call: Call, stage: Stage, run: Callable[[], Any], **ruled: Any) -> Any:
    def untraced() -> Any:
        with _one_thread(call.library, forked=stage.direction.forked):
            return stage.tracing.run(False, run)

    return stage.measure(call, Ruling(untraced, **{"working": Amount(), "ratio": 1, **ruled}))


@contextlib.contextmanager
def _one_thread(library: str, *, forked: bool) -> Iterator[None]:
    module = sys.modules[library]
    if library == "xgboost":
        threads = {"nthread": 1} if forked and "nthread" in module.get_config() else {}
        with module.config_context(verbosity=0, **threads):
            yield
        return
    if forked and hasattr(module.basic._LIB, "LGBM_SetMaxThreads"):
        module.basic._LIB.LGBM_SetMaxThreads(1)
    yield


def tiny_fit(call: Call, given: dict[str, Any], *, forked: bool) -> Any:
    """Fit one of the scikit-learn classes, and leave its parameters as they were."""
    model, given = call.receiver, dict(given)
    X, y, rows = given["X"], given["y"], given["X"].shape[0]
    tiny: dict[str, Any] = {"n_estimators": ROUNDS, "n_jobs": 1}
    if call.library == "xgboost":
        tiny |= {"max_depth": 2, "verbosity": 0, "device": "cpu"}
        tiny |= {} if forked else {"callbacks": None}
        given["verbose"] = False
        if hasattr(model, "predict_proba") and np.ndim(y) == 1:
            # A sample may lack a class, and XGBoost allows no gaps.
            given["y"] = y = pd.factorize(np.asarray(y), sort=True)[0]
    else:
        tiny |= {"num_leaves": 4}
    sets = len(evaluation_tables(given))
    given = {
        name: value
        for name, value in given.items()
        if name == "eval_metric" or not ("eval_" in name or name in ("init_model", "xgb_model"))
    }
    given |= {"eval_set": [(X, y)] * sets} if sets else {}
    if given.get("group") is not None or given.pop("qid", None) is not None:
        given |= {"group": [rows]} | ({"eval_group": [[rows]] * sets} if sets else {})
    if not forked:
        given.pop("callbacks", None)
    saved = dict(vars(model))
    changed = [*tiny, "_other_params"] if "_other_params" in saved else list(tiny)
    if call.library == "lightgbm":
        model._other_params = tiny_parameters("lightgbm", model._other_params)
    vars(model).update(tiny)
    try:
        return call.function(**given)
    finally:
        vars(model).update({name: saved.get(name) for name in changed})


def evaluation_tables(given: dict[str, Any]) -> list[Any]:
    if (tables := given.get("eval_X")) is not None:
        return list(tables) if isinstance(tables, tuple) else [tables]
    pairs = given.get("eval_set") or []
    return [pair[0] for pair in ([pairs] if isinstance(pairs, tuple) else pairs)]


def made_up(rows: int, columns: float, labels: Any) -> tuple[Any, Any]:
    """Data as wide as a data set from an earlier cell, whose own rows are out of reach."""
    features = np.arange(rows * round(columns), dtype=np.float32).reshape(rows, -1) % 7
    known = labels is not None and len(labels)
    return features, np.resize(
        np.asarray(labels[:: -(-len(labels) // rows)]), rows
    ) if known else None
