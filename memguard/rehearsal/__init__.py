"""The forecaster: runs a cell on scale models of its data, and extends what it measures.

``cell`` parses the text, and ``look``, ``reach`` and ``inert`` judge it without running it. Then
``runs`` performs it, inside ``containment``, on ``samples``. ``hooks`` hand each call to the
``rules``, which measure it on the ``stage``, into the ``accounts``. ``repeats`` extends loops and
``parallel`` adds workers. What comes back is ``findings``.
"""

from __future__ import annotations

import ast
import importlib
import math
import sys
from typing import Any

from memguard import host
from memguard.rehearsal.cell import Cell, why_not_python
from memguard.rehearsal.findings import Findings, Sizing
from memguard.rehearsal.look import take_a_look
from memguard.settings import DEFAULT_REHEARSE_SECONDS

_SAMPLE_MEMORY = 120_000_000
_LEAST_MEMORY = 40_000_000
_UNCONTAINED = (
    "The rehearsal can't be contained here. As you asked with `--rehearse`, it ran in a separate "
    "process that could still write files and use the network."
)


def rehearse(
    cell: Cell,
    namespace: dict[str, Any],
    seconds: float | None,
    patience: float = 1,
    *,
    strict: bool = False,
) -> Findings:
    """``seconds`` is the time that the user allowed, if they gave one. ``patience`` scales it.

    With ``strict`` passes over whole columns count too, and only imports are apart.
    """
    look = take_a_look(cell, namespace)
    if look.small:
        return Findings({i: _small(statement) for i, statement in enumerate(cell.statements)})
    allowed = patience * (DEFAULT_REHEARSE_SECONDS if seconds is None else seconds)
    # The user's own limit is for the cell. The rehearsal must only stay clear of the real one.
    room = min(ceiling.free for ceiling in host.enforced_ceilings()) // 2
    if not allowed:
        return Findings({0: Sizing(unknown="the rehearsal is switched off")})
    if room < _LEAST_MEMORY:
        return Findings({0: Sizing(unknown="too little memory is free for a rehearsal")})
    memory = min(_SAMPLE_MEMORY, room)

    from memguard.rehearsal import containment

    sealed = containment.available()
    # polars' threads don't survive a fork, and it would wait for them.
    can_fork = (
        sealed or (seconds is not None and sys.platform != "win32")
    ) and not look.uses_polars
    if not can_fork:
        from memguard.rehearsal.runs.in_process import rehearse_in_process

        return rehearse_in_process(cell, namespace, look, seconds=allowed, memory=memory // 2)

    from memguard.rehearsal.containment import cutoff
    from memguard.rehearsal.runs.forked import rehearse_in_child

    if "pandas" in sys.modules and "pyarrow" in sys.modules:
        # Once here, and not again in every child.
        importlib.import_module("memguard.rehearsal.runs.director")
    with cutoff.after(allowed if strict else math.inf):
        findings = rehearse_in_child(
            cell, namespace, look, seconds=allowed, memory=memory, room=room, sealed=sealed
        )
    if not sealed:
        findings.notes.append(_UNCONTAINED)
    return findings


def _small(statement: ast.stmt) -> Sizing:
    own = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr))
    reasons = (why_not_python(node) for part in own for node in ast.walk(part))
    return Sizing(basis="nothing large in it", unknown=next(filter(None, reasons), ""))
