"""A groupby on Dask, with what it takes to get pandas' groups, order and columns."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from typing import Any

from memguard.cells.editing import Edit, argument, literal
from memguard.fixes.deferral import Deferral
from memguard.fixes.loads import size_of
from memguard.fixes.script import Script
from memguard.words import names

_FROM_SUMS = names("mean std var")
_TOTALS = names("sum min max count") | _FROM_SUMS
_OPTIONS = names("by as_index sort dropna observed")
_AGGREGATING = ("agg", "aggregate")


def is_total(steps: Deferral, function: str, dtypes: Iterable[str]) -> bool:
    """Whether Dask has this total of such columns. Notes where it may come out differently."""
    dtypes = [dtype.lower() for dtype in dtypes]
    if function in _FROM_SUMS and (function != "mean" or any("int" in d for d in dtypes)):
        steps.notes.append(
            "means and variances can overflow, or lose digits if values are large for their spread"
        )
    timed = any("time" in dtype for dtype in dtypes)
    return function in _TOTALS and not (timed and function in _FROM_SUMS)


def grouped(steps: Deferral, call: ast.Call, partition: float) -> list[Edit] | None:
    """The edits that compute the reduction of the groups that ``call`` makes."""
    script, observation = steps.script, steps.script.seen(call)
    options = {option.arg: script.constant(option.value) for option in call.keywords}
    by, frame = argument(call, 0, "by"), observation.operands[0] if observation else None
    if by is None or frame is None or len(call.args) > 1 or set(options) - _OPTIONS:
        return None
    dtypes = dict(zip(frame.columns, frame.dtypes, strict=False))
    chosen, picked = _selection(script, call, dtypes)
    keys, (reduction, name) = _listed(script.constant(by)), steps.method_on(chosen) or (None, "")
    columns = (
        [label for label in dtypes if label not in keys] if picked is None else _listed(picked)
    )
    known = all(isinstance(label, str) and label in dtypes for label in [*keys, *columns])
    if not reduction or not known or not (result := script.result(reduction)):
        return None
    # Without it, some of Dask's reductions keep a group for the null key.
    passed = {"dropna": options.get("dropna", True)}
    if any(dtypes[key] == "category" for key in keys):
        passed["observed"] = options.get("observed", _pandas_version() >= 3)
    plan = _plan(script, reduction, name, columns)
    if not plan or not passed.get("observed", True):
        return None
    is_column = isinstance(picked, str)
    for column, function in plan:
        distinct = name == "nunique" and is_column and passed["dropna"]
        whole = function in ("size", "median") or distinct
        if not whole and not is_total(steps, function, [dtypes.get(column, "")]):
            return None
    arguments = ", ".join([script.argument(by), *(f"{k}={v}" for k, v in passed.items())])
    edits = [
        Edit(script.text.index("(", script.end(call.func)), script.end(call), f"({arguments})")
    ]
    if (pieces := math.ceil(size_of(result) / partition)) > 1 and name != "median":
        edits.append(script.with_keyword(reduction, "split_out", str(pieces)))
    is_sorted = bool(options.get("sort", True))
    steps.notes += ["groups with `sort=False` come in another order"] * (not is_sorted)
    ending = steps.COMPUTE + ".sort_index()" * is_sorted
    given = script.constant(reduction.args[0]) if reduction.args else None
    if is_column and name in _AGGREGATING and any(function == "median" for _, function in plan):
        if isinstance(given, str):
            return None
        # Dask puts the column's name above the functions'.
        ending += f".set_axis({literal(given)}, axis=1)" if isinstance(given, list) else ""
    by_name = isinstance(given, dict) or reduction.keywords
    if isinstance(picked, list) and len(picked) > 1 and name != "size" and not by_name:
        ending += f"[{literal(picked)}]"  # Dask may put the columns in another order.
    if options.get("as_index") is False:
        ending += '.reset_index(name="size")' if name == "size" else ".reset_index()"
    return [*edits, steps.followed_by(reduction, ending)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _selection(script: Script, call: ast.Call, dtypes: dict[Any, str]) -> tuple[ast.AST, Any]:
    """The groups with any choice of columns, and that choice."""
    match script.parents[call]:
        case ast.Subscript(_, key) as chosen:
            return chosen, script.constant(key)
        case ast.Attribute(_, label) as chosen if label in dtypes:
            return chosen, label
    return call, None


def _plan(script: Script, call: ast.Call, name: str, columns: list[Any]) -> list[tuple[Any, str]]:
    """Each column with a function that is applied to it. Empty if one isn't given by name."""
    if name not in _AGGREGATING:
        return [] if call.args or call.keywords else [(column, name) for column in columns]
    plan: list[tuple[Any, Any]] = []
    for given in map(script.constant, [*call.args, *(option.value for option in call.keywords)]):
        if isinstance(given, tuple) and len(given) == 2:
            given = dict([given])
        asked = given if isinstance(given, dict) else dict.fromkeys(columns, given)
        plan += [(column, function) for column in asked for function in _listed(asked[column])]
    return plan if all(isinstance(function, str) for _, function in plan) else []


def _pandas_version() -> int:
    import pandas as pd

    return int(pd.__version__.partition(".")[0])
