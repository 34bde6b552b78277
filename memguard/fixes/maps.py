"""What the rewrites of maps and pools share."""

from __future__ import annotations

import ast
from typing import Any

from memguard import watch
from memguard.fixes.proposal import listed
from memguard.fixes.script import Script

DATASET_MAPS = ("datasets", "map filter")
_MARGIN = 0.75


def room_for(script: Script, part: float) -> float:
    """What a part of the peak may come to if the cell is to fit. At most half of what it is."""
    forecast = script.forecast
    free = forecast.budget.free - watch.reserve(forecast.budget.free)
    return min(max(free * _MARGIN - (forecast.peak - part), 0), part / 2)


def top_statement(script: Script, node: ast.AST) -> ast.stmt | None:
    """The statement of the cell that holds a node, if a definition can be put before it."""
    *inner, statement, _ = (node, *script.flow.ancestors(node))
    local = any(isinstance(part, ast.Lambda | ast.FunctionDef) for part in (*inner[1:], statement))
    if local or not isinstance(statement, ast.stmt) or statement not in script.body:
        return None
    return statement if script.stands_alone(statement) else None


def batching_changes(facts: dict[str, Any], with_rank: object = None) -> str:
    """The caveat for a map whose batches begin at other rows."""
    if with_rank:
        return "the function is given other ranks"
    if facts["ignores_batches"]:
        return ""
    return "a row's result depends on the rest of its batch, and the batches change"


def changed_by(facts: dict[str, Any]) -> str:
    """The user's own variables that a mapped function changes. A vocabulary or cache isn't one."""
    own = [facts["holder"]] if facts["holder_kind"] in ("keys", "items") else []
    return listed(dict.fromkeys([*own, *facts["changed"]]))


def random_changes(facts: dict[str, Any]) -> str:
    return "the function's random numbers change, and may repeat" if facts["draws_random"] else ""
