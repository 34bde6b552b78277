"""Count the pairs of two columns in a sparse frame, which holds only those that occur."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterator

from memguard.cells.editing import Edit, argument, literal
from memguard.fixes.expressions import is_column
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.uses import UseTrace
from memguard.words import names

_PARAMETERS = ("index", "columns")
_LABELS = names("shape index columns size ndim")
_CHANGES = (
    "the table has a sparse dtype, which some libraries make dense again, and some of pandas' "
    "methods refuse"
)
_WRONG_TOTALS = "this pandas gets the mean of sparse columns wrong, and the sum of sparse booleans"


def propose(script: Script) -> Iterator[Proposal]:
    if importlib.util.find_spec("scipy") is None:
        return
    for call, seen in script.calls("pandas", "crosstab"):
        statement = script.flow.statement_of(call)
        down, across = (_column(script, argument(call, *at)) for at in enumerate(_PARAMETERS))
        if not down or not across or down[0] != across[0] or down[1] == across[1]:
            continue
        if len(call.args) + len(call.keywords) != 2:
            continue
        if not script.flow.runs_once(call) or not script.stands_alone(statement):
            continue
        uses = _SparseUses(script)
        uses.follow(call, "counts")
        if uses.is_needed_dense:
            continue
        categorical = any(given and "category" in given.dtypes for given in seen.operands)
        lines, table = _counting(script, down[0], [down[1], across[1]], categorical=categorical)
        yield Proposal(
            "Count the pairs sparsely",
            [script.before(statement, lines), script.replace(call, table), *uses.edits],
            joined(
                _CHANGES,
                "its labels are the categories that occur, as plain values" * categorical,
                _WRONG_TOTALS * _is_old_pandas(),
            ),
        )
        return


def _counting(
    script: Script, frame: str, labels: list[object], *, categorical: bool
) -> tuple[list[str], str]:
    """The lines that count the pairs, and the expression that makes the table of them."""
    pandas, numpy, sparse = map(script.module, ("pandas", "numpy", "scipy.sparse"))
    pairs, rows, columns, counts = map(script.fresh, ("pairs", "rows", "columns", "counts"))
    keys = dict(zip((rows, columns), map(literal, labels), strict=True))
    used = ".remove_unused_categories()" * categorical
    ones = f'{numpy}.ones(len({pairs}), dtype="int64")'
    lines = [
        f"{pairs} = {frame}[{literal(labels)}].dropna()",
        *(f"{name} = {pandas}.Categorical({pairs}[{key}]){used}" for name, key in keys.items()),
        f"{counts} = {sparse}.coo_array(({ones}, ({rows}.codes, {columns}.codes)))",
    ]
    axes = ", ".join(f"{name}.categories.rename({key})" for name, key in keys.items())
    return lines, f"{pandas}.DataFrame.sparse.from_spmatrix({counts}, {axes})"


def _column(script: Script, node: ast.expr | None) -> tuple[str, object] | None:
    """The name of a frame, and the label of one of its columns."""
    match node:
        case ast.Attribute(ast.Name(frame), label) if is_column(script, node, label):
            return frame, label
        case ast.Subscript(ast.Name(frame), key) if type(script.constant(key)) in (str, int):
            seen = script.seen(node)
            is_frame = seen and seen.operands[0] and seen.operands[0].kind == "pandas.DataFrame"
            return (frame, script.constant(key)) if is_frame else None
    return None


def _is_old_pandas() -> bool:
    import pandas as pd

    return int(pd.__version__.partition(".")[0]) < 3


class _SparseUses(UseTrace[str]):
    """Follows the table, as ``"counts"`` or ``"flags"``, through the steps that keep it sparse."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.is_needed_dense = False
        self.edits: list[Edit] = []

    def report(self, use: ast.AST, value: str) -> None:
        self.is_needed_dense = True

    def step(self, node: ast.expr, parent: ast.AST, value: str) -> bool:
        outer = self.script.parents.get(parent)
        match parent, outer:
            case ast.Compare(_, [ast.Gt() | ast.NotEq()], [limit]), _:
                self.follow(parent, "flags")
                return bool(self.script.constant(limit) == 0)
            case ast.Attribute(_, "head" | "tail"), ast.Call():
                self.follow(outer, value)
                return True
            case ast.Attribute(_, "sum" | "max" | "mean" as method), ast.Call(_, [], []):
                total, end = self.script.result(outer), self.script.end(outer)
                if total is None or (_is_old_pandas() and (value, method) != ("counts", "sum")):
                    return False
                self.edits.append(Edit(end, end, f".astype({literal(total.dtypes[0])})"))
                return True
            case ast.Attribute(_, name), _:
                return name in _LABELS
        return False
