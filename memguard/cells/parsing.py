"""Parses a cell into Python statements. IPython's syntax is translated, and lines stay in place."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from memguard.cells.bindings import DEFINITIONS
from memguard.words import names

MAX_CHARACTERS = 200_000
# Cell magics that run their body once, as ordinary Python.
_WRAPPING_MAGIC = re.compile(r"\A(\s*)%%(time|capture|memguard|prun)\b.*")
_TIMEIT_OPTIONS = re.compile(r"\A(?:-[nrp] ?\d+\s+|-[tcqo]+\s+)*")
_COLLECTING = names("add append appendleft extend insert put setdefault update write")
_HARMLESS_MAGICS = names(
    "autoreload config env load_ext ls matplotlib memguard precision pinfo pinfo2 pwd "
    "reload_ext who whos xmode"
)


@dataclass(frozen=True)
class Cell:
    """A parsed cell. ``statements`` has all outside definitions, nested ones too, in order."""

    text: str
    tree: ast.Module
    statements: tuple[ast.stmt, ...]

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def code_of(self, index: int) -> str:
        """The statement as written; of a compound statement, its header."""
        statement = self.statements[index]
        body = getattr(statement, "body", None)
        end = max(statement.lineno, body[0].lineno - 1) if body else statement.end_lineno
        shown = [line.strip() for line in self._lines[statement.lineno - 1 : end]]
        return " ".join(line for line in shown if line and not line.startswith("#"))


def parse_cell(text: str) -> Cell:
    """Raises ``SyntaxError`` where IPython would."""
    tree = parse_python(text)
    tree = _LineMagics().visit(tree)
    return Cell(text, tree, tuple(_statements(tree)))


def parse_python(text: str) -> ast.Module:
    """The tree of a cell, whose positions hold for every line that is plain Python."""
    while _WRAPPING_MAGIC.match(text):
        text = _WRAPPING_MAGIC.sub(r"\1", text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except SyntaxError:
            return ast.parse(_without_ipython_syntax(text))


def _without_ipython_syntax(text: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    body = text.lstrip("\n")
    # IPython joins a continued `!` or `%` line; empty lines keep the rest where it was.
    body = re.sub(
        r"(?m)^[ \t]*[!%](?:.*\\\n)+.*",
        lambda found: found[0].replace("\\\n", " ") + "\n" * found[0].count("\n"),
        body,
    )
    leading = len(text) - len(text.lstrip("\n"))
    return "\n" * leading + str(TransformerManager().transform_cell(body))


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*DEFINITIONS, ast.expr)):
            yield from _statements(child)


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def ipython_call(node: ast.AST) -> tuple[str, list[str]] | None:
    """The method and arguments of the ``get_ipython()`` call that a `!` or `%` line became."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            return method, [str(getattr(argument, "value", "")) for argument in arguments]
    return None


def why_not_python(node: ast.AST) -> str:
    """The reason why a `!` or `%` line can't be sized; empty for anything else."""
    if (magic := ipython_call(node)) is None:
        return ""
    return (
        "it runs a program" if magic[0] in ("system", "getoutput") else "it uses an IPython magic"
    )


class _LineMagics(ast.NodeTransformer):
    """Puts the statement in place of `%time statement`, and drops magics that need no memory."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt | list[ast.stmt]:
        match ipython_call(node.value):
            case ("run_line_magic", ["time", statement]):
                try:
                    return [_placed(inner, node) for inner in ast.parse(statement).body] or node
                except SyntaxError:
                    return node
            case ("run_line_magic", ["timeit", line]) if repeated := _repeatable(line):
                return _placed(ast.Expr(repeated), node)
            case ("run_line_magic", [name, _]) if name in _HARMLESS_MAGICS:
                return ast.copy_location(ast.Pass(), node)
        return node


def _repeatable(line: str) -> ast.expr | None:
    """What `%timeit` is given, if that is an expression which doesn't plainly collect anything."""
    try:
        tree = ast.parse(_TIMEIT_OPTIONS.sub("", line), mode="eval")
    except SyntaxError:
        return None
    collects = any(getattr(node, "attr", "") in _COLLECTING for node in ast.walk(tree))
    return None if collects else tree.body


def _placed(statement: ast.stmt, place: ast.stmt) -> ast.stmt:
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement
