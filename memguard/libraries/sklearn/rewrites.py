"""Rewrites that make scikit-learn keep an encoding sparse, or work in smaller blocks."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import STEP, keyword
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import WorksInBlocks

LEARNERS = ("sklearn",)
_BLOCK_SHARE_OF_FREE = 0.1
_LARGEST_BLOCK_MIB = 128


def sparse_encoding(script: Script) -> Iterator[Proposal]:
    edits = []
    for node in script.nodes():
        if isinstance(node, ast.Call) and script.function(node.func) == "sklearn.OneHotEncoder":
            given = keyword(node, "sparse_output") or keyword(node, "sparse")
            edits += (
                [script.replace(given, "True")] if given and script.constant(given) is False else []
            )
    changes = "the encoder gives a SciPy sparse matrix, for which `*` is the matrix product"
    yield Proposal("Keep the encoding sparse", edits, changes)


def smaller_blocks(script: Script) -> Iterator[Proposal]:
    """Make distances in smaller blocks than the gibibyte that scikit-learn takes by default."""
    calls = {
        node: seen
        for node in script.nodes()
        if (seen := script.seen(node)) and seen.detail(WorksInBlocks)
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


SAME_RESULT = (Ranked(150, smaller_blocks),)
OTHER_RESULT = (Ranked(75, sparse_encoding),)
