"""Let go of a variable's old value before its replacement is made."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.flow import Fate, straight
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of
from memguard.fixes.variables import assigned_name


def propose(script: Script) -> Iterator[Proposal]:
    edits, freed = [], []
    statements = list(straight(script.body))
    for position, statement in enumerate(statements):
        targets = statement.targets[0] if isinstance(statement, ast.Assign) else None
        several = (
            [getattr(t, "id", "") for t in targets.elts] if isinstance(targets, ast.Tuple) else []
        )
        names = [
            name
            for name in several or [assigned_name(statement) or ""]
            if (size := bytes_of(script.namespace.get(name)))
            and script.is_notable(size)
            and not script.flow.mentions(statements[:position], name)
            and script.flow.first_use(script.body, name) is not Fate.USED
        ]
        if names and script.lines[statement.lineno - 1].lstrip().startswith(
            ("%", script.of(statement)[:20].partition("\n")[0])
        ):
            # Not `del`, which would fail in a fresh kernel.
            line = f"{' = '.join(names)} = None  # free the old value first"
            edits.append(script.before(statement, [line]))
            freed += names
    changes = f"the old {listed(freed)} {'is' if len(freed) == 1 else 'are'} gone if the cell fails"
    yield Proposal("Free the old value first", edits, changes)
