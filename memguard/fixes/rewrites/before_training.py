"""Fixes around any fit: let go of the tables that it no longer needs, or work in smaller blocks."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.flow import Fate, free_names, in_scope
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of
from memguard.fixes.text import STEP
from memguard.fixes.variables import value_given

_TRAINING = ("sklearn lightgbm xgboost", "fit train cv cross_val_score cross_validate")
_BLOCK_SHARE_OF_FREE = 0.1
_LARGEST_BLOCK_MIB = 128


def free_sources(script: Script) -> Iterator[Proposal]:
    """Delete what the training data was made from: first only what the cell itself made."""
    fits = [script.flow.statement_of(call) for call, _ in script.calls(*_TRAINING)]
    places = [k for k, top in enumerate(script.body) if set(fits) & set(ast.walk(top))]
    if not places:
        return
    earlier, later = script.body[: places[-1]], script.body[places[-1] :]
    sizes = {name: _size(script, earlier, name) for s in earlier for name in free_names(s)}
    deletions = [node for s in earlier for node in in_scope(s) if isinstance(node, ast.Delete)]
    unneeded = [
        name
        for name in sorted(sizes)
        if script.is_notable(sizes[name])
        and not script.flow.mentions(later, name)
        and not script.flow.mentions(deletions, name)
    ]
    own = [name for name in unneeded if script.flow.first_use(earlier, name) is not Fate.USED]
    for names in dict.fromkeys(filter(None, (tuple(own), tuple(unneeded)))):
        one = len(names) == 1
        changes = f"{listed(names)} {'is' if one else 'are'} deleted"
        if names != tuple(own):
            changes += ", so the cell can't run again until earlier ones have"
        edit = script.before(later[0], [f"del {', '.join(names)}"])
        yield Proposal(f"Free {listed(names)} before training", [edit], changes)


def _size(script: Script, earlier: list[ast.stmt], name: str) -> int:
    for statement in reversed(earlier):
        if (value := value_given(statement, name)) is not None:
            made = script.result(value)
            return made.nbytes if made else 0
    return bytes_of(script.namespace.get(name))


def smaller_blocks(script: Script) -> Iterator[Proposal]:
    """scikit-learn makes distances a gibibyte at a time, unless it is told otherwise."""
    calls = {
        node: seen
        for node in script.nodes()
        if (seen := script.seen(node)) and "blocks" in seen.facts
    }
    room = script.forecast.budget.free * _BLOCK_SHARE_OF_FREE / 2**20
    size = min(max(round(room), 1), _LARGEST_BLOCK_MIB)
    edits = []
    for statement in dict.fromkeys(map(script.flow.statement_of, calls)):
        code = script.of(statement)
        simple = isinstance(statement, ast.Assign | ast.Expr | ast.Return)
        # A cell shows its last expression only if that stands outside any block.
        shown = statement is script.body[-1] and isinstance(statement, ast.Expr)
        if not simple or not script.stands_alone(statement):
            continue
        head = f"with {script.module('sklearn')}.config_context(working_memory={size}):"
        if shown and not code.startswith("print("):
            name = script.fresh("result")
            edits.append(script.in_place_of(statement, [head, f"{STEP}{name} = {code}", name]))
        else:
            edits.append(script.in_place_of(statement, [head, STEP + code]))
    # A distance rounds according to its place in a block. Only a silhouette just adds them up.
    ranks = any(not seen.name.startswith("silhouette") for seen in calls.values())
    changes = "a tie between equally near rows may be broken differently" * ranks
    yield Proposal("Compare the rows in smaller blocks", edits, changes)
