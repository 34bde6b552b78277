"""How much of a forecast rests on shapes, keys, file metadata and single native calls."""

from __future__ import annotations

import ast

from memguard.cells.parsing import Cell
from memguard.rehearsal.model.findings import CallObservation, Evidence, Findings, StatementSize

# A step counts where its tables of known shape are this share of what it adds.
_EXPLAINED = 0.3
# A native call counts where it is this many times what is free.
_WELL_ABOVE = 1.15
# A table whose size may be further off than this has a guessed shape.
_GUESSED = 1.15
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def firm_peak(cell: Cell, findings: Findings) -> float:
    """The low end of the peak, less all that rests on samples of objects or on a loop's start.

    A native call counts wherever it is, with a margin: the guard may be unable to stop it.
    """
    loops = [statement for statement in cell.statements if isinstance(statement, _LOOPS)]
    nested = {id(inner) for loop in loops for inner in ast.walk(loop) if inner is not loop}
    looped = nested | set(map(id, loops))
    loops_read = any(
        sizing.evidence is Evidence.FILE and id(cell.statements[index]) in looped
        for index, sizing in findings.sizings.items()
    )
    firm = soft = level = 0.0
    # The firm and the soft growth before the statement, or before the outermost loop around it.
    firm_before = soft_before = 0.0
    for index, sizing in sorted(findings.sizings.items()):
        if sizing.unknown and not sizing.floor:
            continue
        statement = cell.statements[index]
        if id(statement) not in nested:
            firm_before, soft_before = level - soft, soft
        called = min(max(firm_before, 0) + sizing.in_one_call, sizing.peak.low - soft_before)
        firm = max(firm, called / _WELL_ABOVE)
        # A loop may end early, or its later rounds be unlike its first. One over files is known.
        in_loop = id(statement) in looped
        if loops_read if in_loop else _is_firm(statement, sizing, findings, level):
            firm = max(firm, sizing.peak.low - soft)
        else:
            soft += max(sizing.kept - level - (0 if in_loop else sizing.in_one_call), 0)
        level = sizing.kept
    return firm


def _is_firm(statement: ast.stmt, sizing: StatementSize, findings: Findings, level: float) -> bool:
    if sizing.floor or sizing.evidence is Evidence.FILE:
        return True
    seen = [
        observation
        for (home, span), observation in findings.observations.items()
        # What a function of the user's makes can't be placed on a line of the cell.
        if home or statement.lineno <= span[0] <= (statement.end_lineno or 0)
    ]
    if any(observation.times > 1 for observation in seen) and not any(map(_made_once, seen)):
        return False
    shaped = sum(map(_made_once, seen))
    return sizing.evidence is Evidence.RULE or shaped >= _EXPLAINED * (sizing.peak.best - level)


def _made_once(observation: CallObservation) -> int:
    result = observation.result
    if result is None or result.kind.startswith("builtins") or result.error_factor > _GUESSED:
        return 0
    return result.nbytes if observation.times == 1 else 0
