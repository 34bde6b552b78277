"""Makes the user's functions ready for the loop that calls them."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from memguard.cells.editing import Edit
from memguard.fixes.chunking import layout
from memguard.fixes.chunking.own_functions import calls_made
from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.proposal import listed


@dataclass
class LoopFunctions:
    """The lines that go above the loop, the edits elsewhere, and what those change."""

    lines: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    changes: str = ""


def functions_for_loop(rows: ChunkRows, moved: list[ast.FunctionDef]) -> LoopFunctions | None:
    """``moved`` go above the loop. None if one needs a pin but has other calls too."""
    script, ready = rows.script, LoopFunctions()
    pins = {
        call.definition: [pin for n in ast.walk(call.definition) for pin in rows.pins.get(n, ())]
        for call in rows.followed.values()
    }
    pinned = [function for function, edits in pins.items() if edits]
    if any(calls_made(script, function) > 1 for function in pinned):
        return None
    for function in moved:
        above = layout.comments_above(script, function)
        code = layout.with_comment(script, function, script.of(function, pins.get(function, ())))
        ready.lines += [*above, code, ""]
        ready.edits.append(layout.removal(script, function, len(above)))
    ready.edits += [pin for function in pinned if function not in moved for pin in pins[function]]
    # One from an earlier cell is edited in a copy.
    if own := [function.name for function in pinned if function in script.body]:
        ready.changes = f"the parsing in {listed(own)} is set for this file, in later calls too"
    return ready
