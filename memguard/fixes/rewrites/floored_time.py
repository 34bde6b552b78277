"""Group by the floored time, where resampling would make mostly empty bins."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from memguard.cells.editing import Edit, argument, keyword
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import UNKNOWN, Script
from memguard.rehearsal.model.details import TimeBins
from memguard.rehearsal.model.findings import CallObservation
from memguard.words import names

# For an empty bin these give a null, which `dropna` removes; the others give 0.
_AS_FLOATS = names("mean median std var")
_AS_STORED = names("min max first last")
_COUNTING = names("sum count size nunique")
# These are there to fill the empty bins, or count on even steps.
_ON_EVERY_BIN = names("interpolate ffill bfill fillna rolling ewm shift diff pct_change")
# In a zone with summer time, pandas' bins aren't the floors of the clock times.
_STEADY_CLOCK = re.compile(r"datetime64\[\w+(, UTC)?\]")


class _Binning(NamedTuple):
    """How a resample or a `Grouper` bins its times."""

    rule: ast.expr
    # The column of times; None for the index.
    on: ast.expr | None
    # The value of ``rule``.
    step: object


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    changes = []
    # The rehearsal sees a groupby with a `pd.Grouper` as the resample that it is.
    for call, observation in script.calls("pandas", "resample"):
        reduction, functions = _reduction(script, call)
        bins = _bins(script, call, observation)
        if reduction is None or bins is None or not _floors(bins.step, script.seen(reduction)):
            continue
        following = getattr(script.parents[reduction], "attr", "")
        if following in _ON_EVERY_BIN or not set(functions) <= _AS_FLOATS | _AS_STORED | _COUNTING:
            continue
        ordered = bool({"first", "last"} & set(functions))
        edits.append(script.replace(call, _grouping(script, call, bins, ordered=ordered)))
        result = script.result(reduction)
        if not _drops_empty_bins(script, reduction, functions) or result is None:
            changes.append("bins with no rows are left out")
            if set(functions) & _AS_STORED and _as_resampled(script, reduction, observation) != "":
                changes.append("whole numbers don't turn into floats")
        elif (
            set(functions) & _AS_STORED
            and (cast := _as_resampled(script, reduction, observation)) is not None
        ):
            edits.append(Edit(script.end(reduction), script.end(reduction), cast))
        elif set(functions) & _AS_STORED:
            changes.append("whole numbers don't turn into floats")
    yield Proposal("Group by the floored time", edits, joined(*changes))


def _bins(script: Script, call: ast.Call, observation: CallObservation) -> _Binning | None:
    """None if any other option moves or labels the bins."""
    if getattr(call.func, "attr", "") == "resample":
        rule = argument(call, 0, "rule")
        if rule is None or {o.arg for o in call.keywords} - {"rule", "on"} or len(call.args) > 1:
            return None
        step = observation.arguments.get(0, observation.arguments.get("rule"))
        return _Binning(rule, keyword(call, "on"), step)
    by = argument(call, 0, "by")
    by = by.elts[0] if isinstance(by, ast.List) else by
    if not isinstance(by, ast.Call) or script.function(by.func) != "pandas.Grouper":
        return None
    rule, others = keyword(by, "freq"), {o.arg for o in by.keywords} - {"freq", "key"}
    if rule is None or others or by.args or len(call.args) + len(call.keywords) > 1:
        return None
    return _Binning(rule, keyword(by, "key"), script.constant(rule))


def _floors(rule: object, reduced: CallObservation | None) -> bool:
    """Whether most bins are empty, and each starts at the floor of the times in it."""
    import pandas as pd

    made = reduced.detail(TimeBins) if reduced else None
    if not isinstance(rule, str) or not made or made.bins <= made.rows:
        return False
    try:
        step = pd.Timedelta(pd.tseries.frequencies.to_offset(rule).nanos)
    except ValueError:  # Weeks and months have no fixed length.
        return False
    steady = _STEADY_CLOCK.fullmatch(made.dtype)
    return bool(steady) and not pd.Timedelta(days=1) % step


def _reduction(script: Script, call: ast.Call) -> tuple[ast.Call | None, list[str]]:
    node = script.parents[call]
    if isinstance(node, ast.Subscript) or isinstance(script.parents.get(node), ast.Attribute):
        node = script.parents[node]
    outer = script.parents.get(node)
    if not isinstance(node, ast.Attribute) or not isinstance(outer, ast.Call):
        return None, []
    if node.attr not in ("agg", "aggregate"):
        plain = not outer.args and {o.arg for o in outer.keywords} <= {"numeric_only"}
        return (outer if plain else None), [node.attr]
    plan = script.constant(outer.args[0]) if len(outer.args) == 1 else UNKNOWN
    groups = plan.values() if isinstance(plan, dict) else [plan]
    functions = [f for group in groups for f in (group if isinstance(group, list) else [group])]
    return (outer if all(isinstance(f, str) for f in functions) else None), functions


def _grouping(script: Script, call: ast.Call, bins: _Binning, *, ordered: bool) -> str:
    assert isinstance(call.func, ast.Attribute)
    owner, on, rule = call.func.value, bins.on, script.argument(bins.rule)
    # What precedes the method's name, with any line break before it.
    table = script.text[script.start(call) : script.end(call.func) - len(call.func.attr)]
    table += f"set_index({script.argument(on)})." if on else ""
    table += 'sort_index(kind="stable").' * ordered
    if isinstance(owner, ast.Name) and not on and not ordered:
        return f"{table}groupby({owner.id}.index.floor({rule}))"
    rows = script.fresh("rows")
    return f"{table}pipe(lambda {rows}: {rows}.groupby({rows}.index.floor({rule})))"


def _drops_empty_bins(script: Script, reduction: ast.Call, functions: list[str]) -> bool:
    match script.parents.get(script.parents[reduction]):
        case ast.Call(ast.Attribute(_, "dropna"), [], []):
            return bool(set(functions) - _COUNTING)
        case ast.Call(ast.Attribute(_, "dropna"), [], [ast.keyword("how", ast.Constant("all"))]):
            return not set(functions) & _COUNTING
    return False


def _as_resampled(script: Script, reduction: ast.Call, resampling: CallObservation) -> str | None:
    """The cast that the nulls of empty bins would have forced, if it is a simple one."""
    result, table = script.result(reduction), resampling.operands[0]
    if result is None or table is None:
        return None
    if all(dtype.startswith(("float", "datetime")) for dtype in table.dtypes):
        return ""
    return '.astype("float64")' if set(result.dtypes) == {"float64"} else None
