"""Make only the groups that occur, instead of every combination of the categories."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.proposal import Proposal
from memguard.fixes.script import Script
from memguard.fixes.variables import value_given
from memguard.rehearsal.model.details import UnobservedGroups


def propose(script: Script) -> Iterator[Proposal]:
    groupings = []
    for node in script.nodes():
        observation = script.seen(node)
        if observation and (observation.detail(UnobservedGroups) or _is_full_pivot(node, script)):
            groupings.append(_grouping_behind(script, node))
    edits = [
        script.with_keyword(call, "observed", "True") for call in dict.fromkeys(groupings) if call
    ]
    yield Proposal(
        "Keep only the groups that occur", edits, "combinations with no rows are left out"
    )


def _is_full_pivot(node: ast.AST, script: Script) -> bool:
    observation = script.seen(node)
    if not observation or (observation.library, observation.name) != ("pandas", "pivot_table"):
        return False
    categorical = any(table and "category" in table.dtypes for table in observation.operands)
    return categorical and not observation.arguments.get("observed")


def _grouping_behind(script: Script, node: ast.AST | None) -> ast.Call | None:
    match node:
        case ast.Call(ast.Attribute(_, "groupby" | "pivot_table")):
            return node
        case ast.Call(inner) | ast.Attribute(inner) | ast.Subscript(inner):
            return _grouping_behind(script, inner)
        case ast.Name(name):
            earlier = script.flow.neighbours(script.flow.statement_of(node))[0]
            values = (value_given(statement, name) for statement in reversed(earlier))
            return _grouping_behind(script, next(filter(None, values), None))
    return None
