"""Runs a cell on samples of its data in a child process, and extends what it measures.

docs/contributing.md describes the parts, and follows one call through them.
"""

from __future__ import annotations

import ast
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from memguard import failures, host
from memguard.cells.parsing import Cell, why_not_python
from memguard.cells.summary import summarise_cell
from memguard.rehearsal.model.findings import CheckLimits, Findings, StatementSize
from memguard.settings import DEFAULT_REHEARSE_SECONDS

if TYPE_CHECKING:
    from memguard.sandbox import SpawnedChild

_SAMPLE_MEMORY = 120_000_000
# A check on a larger sample may take more: this share of what is free, up to this much.
_CHECK_SHARE, _CHECK_MEMORY = 1 / 10, 600_000_000
_LEAST_MEMORY = 40_000_000
_NATIVE_CODE_RAN = (
    "The rehearsal can't be sealed here. As you asked with `--rehearse`, it ran native code that "
    "could write files and use the network."
)


class Rehearser:
    """Rehearses a cell and its rewrites on one namespace, which must not change meanwhile.

    Use it in a ``with`` block. ``seconds`` is the time that the user allowed for each, if any.
    ``any_native_code`` is their consent to run native code where a rehearsal can't be sealed.
    """

    def __init__(
        self, namespace: dict[str, Any], seconds: float | None, *, any_native_code: bool = False
    ) -> None:
        self._namespace = namespace
        self._seconds = DEFAULT_REHEARSE_SECONDS if seconds is None else seconds
        self._any_native_code = any_native_code
        self._spawned: SpawnedChild | None = None

    def __enter__(self) -> Rehearser:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the spawned child, which would otherwise serve the next rehearsal too."""
        if self._spawned:
            self._spawned.close()

    def rehearse(
        self, cell: Cell, patience: float = 1, *, strict: bool = False, free: int | None = None
    ) -> Findings:
        """Size each statement of the cell. ``patience`` scales the time that is allowed.

        With ``strict`` passes over whole columns count against it too. Imports never do.
        Given what is ``free`` for the cell, a figure that matters is checked on a larger sample.
        """
        findings = self._findings(cell, patience, strict, free)
        for failure in findings.failures:
            failures.report(failure)
        return findings

    def _findings(self, cell: Cell, patience: float, strict: bool, free: int | None) -> Findings:
        summary = summarise_cell(cell, self._namespace)
        if summary.small:
            return Findings({i: _small(statement) for i, statement in enumerate(cell.statements)})
        seconds = patience * self._seconds
        # The user's own limit is for the cell. The rehearsal must only stay clear of the real one.
        room = min(ceiling.free for ceiling in host.enforced_ceilings()) // 2
        if not seconds:
            return Findings({0: StatementSize(unknown="the rehearsal is switched off")})
        if room < _LEAST_MEMORY:
            return Findings({0: StatementSize(unknown="too little memory is free for a rehearsal")})

        from memguard import sandbox
        from memguard.rehearsal.runs.imports import IMPORT_MEMORY, import_rehearsal
        from memguard.sandbox import cutoff

        memory, sealed = min(_SAMPLE_MEMORY, room), sandbox.available()
        most = max(memory, int(min(min(free or 0, 2 * room) * _CHECK_SHARE, _CHECK_MEMORY)))
        limits = None if free is None else CheckLimits(free, most)
        room = min(room, most + IMPORT_MEMORY)
        if "pandas" in sys.modules and "pyarrow" in sys.modules:
            # Once here, and not again in every child.
            import_rehearsal()
        with cutoff.after(seconds if strict else math.inf):
            if sealed and hasattr(os, "fork") and summary.can_fork:
                from memguard.rehearsal.runs.forked import rehearse_in_fork

                forked = rehearse_in_fork(
                    cell,
                    self._namespace,
                    summary,
                    seconds=seconds,
                    memory=memory,
                    room=room,
                    limits=limits,
                )
                if forked:
                    return forked
            self._spawned = self._spawned or sandbox.SpawnedChild(
                memory=room, sealed=sealed, any_native_code=self._any_native_code
            )
            from memguard.rehearsal.runs.spawned import rehearse_in_spawned

            findings = rehearse_in_spawned(
                self._spawned,
                cell,
                self._namespace,
                summary,
                seconds=seconds,
                memory=memory,
                limits=limits,
            )
        if self._any_native_code and not sealed:
            findings.notes.append(_NATIVE_CODE_RAN)
        return findings


def _small(statement: ast.stmt) -> StatementSize:
    own = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr))
    reasons = (why_not_python(node) for part in own for node in ast.walk(part))
    return StatementSize(basis="nothing large in it", unknown=next(filter(None, reasons), ""))
