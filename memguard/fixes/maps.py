"""What the rewrites of maps and pools share."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard import watch
from memguard.cells.editing import argument, keyword
from memguard.fixes.proposal import listed
from memguard.fixes.row_functions import goes_row_by_row
from memguard.fixes.script import Script
from memguard.fixes.side_effects import changes_nothing
from memguard.rehearsal.model.details import BatchedMap

_MARGIN = 0.75


def batched_maps(script: Script) -> Iterator[tuple[ast.Call, BatchedMap]]:
    for node in script.nodes():
        seen = script.seen(node) if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Call) and seen and (mapped := seen.detail(BatchedMap)):
            yield node, mapped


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


def batching_changes(script: Script, call: ast.Call, mapped: BatchedMap) -> str:
    """The caveat for a map whose batches begin at other rows."""
    if not mapped.behaviour.ignores_batches:
        return "a row's result depends on the rest of its batch, and the batches change"
    spread = any(option.arg is None for option in call.keywords)
    batched = script.constant(keyword(call, "batched") or ast.Constant(spread)) is not False
    if batched and not goes_row_by_row(script, argument(call, 0, "function")):
        return "the batches change, and so does any result that depends on the rest of its batch"
    return ""


def may_change_variables(script: Script, call: ast.Call) -> bool:
    """Whether a map's function may change something for rows other than those that were tried."""
    given = [*call.args, *call.keywords]
    return not all(changes_nothing(script, node) for node in given)


def changed_by(mapped: BatchedMap) -> str:
    """The user's own variables that a mapped function changes. A vocabulary or cache isn't one."""
    own = [mapped.state.holder] if mapped.state.kind in ("keys", "items") else []
    return listed(dict.fromkeys([*own, *mapped.behaviour.changed]))


def random_changes(mapped: BatchedMap) -> str:
    return (
        "the function's random numbers change, and may repeat"
        if mapped.behaviour.draws_random
        else ""
    )


def round_down(rows: float) -> int:
    """The largest of 1, 2, 5, 10, 20 and so on that isn't above ``rows``."""
    steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    return max((step for step in steps if step <= rows), default=1)
