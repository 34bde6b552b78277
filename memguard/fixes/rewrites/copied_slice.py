"""Copy a small slice, which as a view would keep the whole of its parent in memory."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import binds
from memguard.cells.flow import COMPREHENSIONS, LOOPS, Fate
from memguard.fixes.aliasing import is_new, results_of
from memguard.fixes.proposal import Proposal
from memguard.fixes.script import Script
from memguard.fixes.variables import last_mention, value_given
from memguard.rehearsal.model.findings import TableSummary

_LARGEST_SHARE = 0.5
_VIEWABLE = ("numpy.ndarray", "pandas.DataFrame", "pandas.Series")
# Calls whose result is surely new, so that no other variable can see a write to it.
_MAKERS = (
    "pandas.read_",
    "memguard.read_",
    "numpy.load",
    "numpy.fromfile",
    "numpy.genfromtxt",
    "pandas.concat",
    "numpy.concatenate",
    "numpy.sort",
    "numpy.argsort",
)
_MAKING_METHODS = (
    "sort_values",
    "argsort",
    "merge",
    "copy",
    "normal",
    "random",
    "standard_normal",
    "rand",
    "randn",
    "toarray",
    "cumsum",
)


def propose(script: Script) -> Iterator[Proposal]:
    edits = []
    for node in script.nodes():
        parent, part = _sliced(script, node), script.result(node)
        if parent is None or not _is_kept(script, node):
            continue
        assert isinstance(node, ast.expr)
        if part is None:
            small = _is_cut_from_each_array(script, node)
        else:
            whole = _whole(script, node, parent) if part.kind in _VIEWABLE else None
            small = whole is not None and part.nbytes <= whole.nbytes * _LARGEST_SHARE
        if small and _is_dropped(script, parent):
            edits.append(script.append(node, ".copy()"))
    yield Proposal("Copy the slice, so that the rest is freed", edits)


def _sliced(script: Script, node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(parent, "head" | "tail")):
            return parent
        case ast.Subscript(ast.Attribute(parent, "iloc" | "loc") | parent, key, ast.Load()):
            keys = key.elts if isinstance(key, ast.Tuple) else [key]
            if all(isinstance(part, ast.Slice) or _is_literal(part) for part in keys):
                return parent
    return None


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _is_cut_from_each_array(script: Script, node: ast.expr) -> bool:
    """One array of many may be too small for the rehearsal to note, but has a telling subscript."""
    repeated = any(isinstance(n, (*COMPREHENSIONS, *LOOPS)) for n in script.flow.ancestors(node))
    match node:
        case ast.Subscript(ast.Call() as source, ast.Tuple(keys)) if repeated:
            return any(isinstance(key, ast.Slice) for key in keys) and is_new(script, source)
    return False


def _whole(script: Script, node: ast.expr, parent: ast.expr) -> TableSummary | None:
    observation = script.seen(script.parents[parent]) or script.seen(node)
    return script.result(parent) or (
        observation.operands[0] if observation and observation.operands else None
    )


def _is_kept(script: Script, node: ast.AST) -> bool:
    match script.parents[node]:
        case ast.Assign() | ast.Return() | ast.ListComp() | ast.DictComp():
            return True
        case ast.Tuple() | ast.List() | ast.Dict() as holder:
            return _is_kept(script, holder)
        case ast.Call(ast.Attribute(_, "append"), [_]):
            return True
    return False


def _is_new(script: Script, node: ast.expr | None) -> bool:
    if node and (parent := _sliced(script, node)):
        return _is_new(script, parent)
    if isinstance(node, ast.Call):
        # A function of the user's may return a mapped file, which a write to the slice changes.
        if results_of(script, node.func):
            return is_new(script, node) and "mmap_mode" not in script.text
        mapped = any(option.arg == "mmap_mode" for option in node.keywords)
        made = script.function(node.func).startswith(_MAKERS) and not mapped
        return made or getattr(node.func, "attr", "") in _MAKING_METHODS
    return isinstance(node, ast.BinOp)


def _is_dropped(script: Script, parent: ast.expr) -> bool:
    """Whether only the slice would be left of it, so that a copy can't be told from a view."""
    if not isinstance(parent, ast.Name):
        return _is_new(script, parent)
    statement = script.flow.statement_of(parent)
    source = last_mention(script, parent.id, statement)
    if source is None or not _is_new(script, value_given(source, parent.id)):
        return False
    return parent.id in binds(statement) or script.flow.fate(parent.id, statement) is Fate.GONE
