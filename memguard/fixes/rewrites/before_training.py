"""Before any fit, let go of the tables that it no longer needs."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard import adapters
from memguard.cells.bindings import in_scope
from memguard.cells.flow import Fate, free_names
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of
from memguard.fixes.variables import value_given

_TRAINING = "fit train cv cross_val_score cross_validate"


def free_sources(script: Script) -> Iterator[Proposal]:
    """Delete what the training data was made from: first only what the cell itself made."""
    calls = script.calls(" ".join(adapters.listed("rewrites", "LEARNERS")), _TRAINING)
    fits = [script.flow.statement_of(call) for call, _ in calls]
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
