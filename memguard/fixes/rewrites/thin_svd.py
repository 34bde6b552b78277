"""Leave out the singular vectors that have no singular value, which make one factor square."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import keyword
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.uses import UseTrace


def propose(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for call, observation in script.calls("numpy scipy", "svd"):
        matrix = observation.operands[0] if observation.operands else None
        options = (keyword(call, name) for name in ("full_matrices", "compute_uv"))
        if not matrix or len(matrix.shape) != 2 or len(call.args) != 1:
            continue
        if any(given and script.constant(given) is not True for given in options):
            continue
        rows, columns = matrix.shape
        is_tall = rows > columns
        if rows == columns or not _uses_only_the_first(script, call, is_tall, min(matrix.shape)):
            continue
        edits.append(script.with_keyword(call, "full_matrices", "False"))
        part = (
            f"U has only its first {columns:,} columns"
            if is_tall
            else f"Vh has only its first {rows:,} rows"
        )
        changes.append(f"{part}, one for each singular value")
    yield Proposal("Make the thin SVD", edits, joined(*changes))


def _uses_only_the_first(script: Script, call: ast.Call, is_tall: bool, rank: int) -> bool:
    """Whether the cell does without the rest of the square factor, which spans the null space."""
    place, trace = 0 if is_tall else 2, _Factor(script, rank)
    match script.parents[call]:
        case ast.Assign([ast.Tuple([ast.Name(left), _, ast.Name(right)])]):
            trace.follow_name(left if is_tall else right, int(is_tall))
        case ast.Subscript(_, ast.Constant(int(index))) as factor:
            if index == place:
                trace.follow(factor, int(is_tall))
        case _:
            return False
    return not trace.needs_all


class _Factor(UseTrace[int]):
    """Follows the square factor. The value is the axis that gets shorter."""

    needs_all = False

    def __init__(self, script: Script, rank: int) -> None:
        super().__init__(script)
        self._rank = rank

    def report(self, use: ast.AST, value: int) -> None:
        self.needs_all = True

    def step(self, node: ast.expr, parent: ast.AST, value: int) -> bool:
        match parent:
            case ast.Attribute(_, "T"):
                self.follow(parent, 1 - value)
                return True
            case ast.Attribute(_, "shape"):
                # Only where it is shown.
                self.follow(parent, -1)
                return True
            case ast.Subscript(whole, key, ast.Load()) if whole is node and value >= 0:
                keys = key.elts if isinstance(key, ast.Tuple) else [key]
                return value < len(keys) and self._is_among_the_first(keys[value])
        return value < 0 and isinstance(parent, ast.Tuple | ast.FormattedValue)

    def _is_among_the_first(self, key: ast.expr) -> bool:
        """A variable's value may not be known. It is taken for a number of components."""
        if isinstance(key, ast.Slice):
            bounds = [key.lower or ast.Constant(0), key.upper]
            return not key.step and all(b and self._is_among_the_first(b) for b in bounds)
        number = self.script.constant(key)
        if isinstance(number, int):
            return 0 <= number <= self._rank
        return isinstance(key, ast.Name | ast.Call) and not isinstance(number, list | tuple)
