"""Tiny runs of LightGBM and XGBoost, so that later lines have a model to work with.

They use one thread, since OpenMP's others don't survive a fork, and their memory isn't counted.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memguard.libraries.boosters import compat
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import plain
from memguard.values import lazy_pandas as pd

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
    """The arguments that were given, all by name and in the order of the signature."""
    signature = inspect.signature(call.function)
    names = list(signature.parameters)
    # XGBoost still takes by position what its signatures have as keywords only.
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise CannotRehearse(f"it raised TypeError: {error}", final=True) from None
    ordered = sorted(given, key=lambda name: names.index(name) if name in names else len(names))
    return {name: plain(given[name]) for name in ordered}


def rounds_of(parameters: dict[str, Any], default: int) -> int:
    return int(next(filter(None, map(parameters.get, _ROUNDS_IN_PARAMETERS)), default))


def tiny_parameters(library: str, parameters: dict[str, Any]) -> dict[str, Any]:
    dropped = (*_ROUNDS_IN_PARAMETERS, "n_jobs", "verbose", "device")
    return {k: v for k, v in parameters.items() if k not in dropped} | _TINY[library]


def uncounted(call: Call, context: RunContext, run: Callable[[], Any], **overrides: Any) -> Any:
    """Do ``run`` in place of a call, on one thread and without counting its working memory."""

    def untraced() -> Any:
        with _one_thread(call.library):
            return context.tracing.run(False, run)

    return context.measure(
        call, SizeOverride(untraced, **{"working": ByteRange(), "ratio": 1, **overrides})
    )


@contextlib.contextmanager
def _one_thread(library: str) -> Iterator[None]:
    module = sys.modules[library]
    if library == "xgboost":
        threads = {"nthread": 1} if "nthread" in module.get_config() else {}
        with module.config_context(verbosity=0, **threads):
            yield
        return
    compat.use_one_thread()
    yield


def tiny_fit(call: Call, given: dict[str, Any]) -> Any:
    """Fit one of the scikit-learn classes, and leave its parameters as they were."""
    model, given = call.receiver, dict(given)
    X, y, rows = given["X"], given["y"], given["X"].shape[0]
    tiny: dict[str, Any] = {"n_estimators": ROUNDS, "n_jobs": 1}
    if call.library == "xgboost":
        tiny |= {"max_depth": 2, "verbosity": 0, "device": "cpu"}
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
    saved = {name: vars(model).get(name) for name in tiny}
    with contextlib.ExitStack() as stack:
        if call.library == "lightgbm":
            shrink = functools.partial(tiny_parameters, "lightgbm")
            stack.enter_context(compat.extra_parameters(model, shrink))
        stack.callback(vars(model).update, saved)
        vars(model).update(tiny)
        return call.function(**given)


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
