"""Keep a merge from matching every row that lacks a key with every other such row."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.cells.editing import Edit, literal
from memguard.fixes.merges import merges
from memguard.fixes.proposal import Proposal, joined, listed
from memguard.fixes.script import Script


def propose(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for merge in merges(script):
        # The rows that an outer join must keep are on both sides.
        if not merge.keys.by_nulls or merge.how not in ("inner", "left", "right"):
            continue
        side = merge.left if merge.how == "right" else merge.right
        subset = side.keys[0] if len(side.keys) == 1 else side.keys
        end = script.end(side.node)
        is_atom = script.atom(side.node) == script.of(side.node)
        dropped = f".dropna(subset={literal(subset)})"
        edits.append(Edit(end, end, dropped) if is_atom else script.append(side.node, dropped))
        changes.append(
            f"pandas matches rows that lack {listed(side.keys)} with each other, which is "
            "probably a bug; now they match nothing"
        )
    yield Proposal("Don't match missing keys", edits, joined(*changes))
