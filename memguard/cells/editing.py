"""Source text with its tree, and edits that leave the rest of the text as it was."""

from __future__ import annotations

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from memguard.cells.parsing import ipython_call, parse_python

WIDTH = 100
STEP = "    "
_TIMED = re.compile(r"\s*%time\s+")
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.ListComp, ast.Dict)


@dataclass(frozen=True)
class Edit:
    """Puts ``text`` in place of the characters from ``start`` to ``end``."""

    start: int
    end: int
    text: str


class CellText:
    """A cell's text and its tree. Makes edits at the places of the tree's nodes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self.lines)]
        self.tree = parse_python(text)
        self.tree.body = [self._untimed(statement) for statement in self.tree.body]
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    def _untimed(self, statement: ast.stmt) -> ast.stmt:
        """The statement of a `%time` line, placed where it stands in that line."""
        line = self.lines[statement.lineno - 1]
        prefix = _TIMED.match(line)
        if not (prefix and isinstance(statement, ast.Expr) and ipython_call(statement.value)):
            return statement
        with suppress(SyntaxError, ValueError):
            (inner,) = ast.parse(line[prefix.end() :]).body
            for node in ast.walk(inner):
                if hasattr(node, "col_offset"):
                    placed: Any = node
                    placed.col_offset += prefix.end()
                    placed.end_col_offset += prefix.end()
            return ast.increment_lineno(inner, statement.lineno - 1)
        return statement

    def _offset(self, line: int, column: int) -> int:
        before = self.lines[line - 1].encode()[:column].decode(errors="ignore")
        return self._starts[line - 1] + len(before)

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def line_start(self, line: int) -> int:
        return min(self._starts[line - 1], len(self.text))

    def of(self, node: ast.AST, edits: Iterable[Edit] = ()) -> str:
        """A node as it was written, with any edits inside it."""
        return self.between(self.start(node), self.end(node), edits)

    def between(self, start: int, end: int, edits: Iterable[Edit]) -> str:
        return _spliced(self.text, edits, start, end)

    def atom(self, node: ast.expr) -> str:
        """An expression in a form that an attribute or subscript can follow."""
        return self.of(node) if isinstance(node, _ATOMS) else f"({self.of(node)})"

    def argument(self, node: ast.expr) -> str:
        """An expression in a form that can stand among a call's arguments."""
        text = self.of(node)
        bare = isinstance(node, ast.Tuple) and not text.startswith("(")
        return f"({text})" if bare or isinstance(node, ast.NamedExpr) else text

    def indent(self, statement: ast.stmt) -> str:
        line = self.lines[statement.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def stands_alone(self, statement: ast.stmt) -> bool:
        """Whether a statement has its lines to itself."""
        before = self.text[self.line_start(statement.lineno) : self.start(statement)]
        after = self.text[self.end(statement) :].partition("\n")[0].strip()
        return not before.strip() and after[:1] in ("", "#")

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def append(self, node: ast.expr, suffix: str) -> Edit:
        """Follow an expression with a method call or the like."""
        return self.replace(node, self.atom(node) + suffix)

    def before(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        place = self.line_start(statement.lineno)
        return Edit(place, place, self._block(statement, lines))

    def after(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        place = self.line_start((statement.end_lineno or 0) + 1)
        return Edit(place, place, self._block(statement, lines))

    def in_place_of(self, statement: ast.stmt, lines: Sequence[str] = ()) -> Edit:
        """Replace, or remove, the whole lines of a statement that stands alone."""
        end = self.line_start((statement.end_lineno or 0) + 1)
        return Edit(self.line_start(statement.lineno), end, self._block(statement, lines))

    def _block(self, statement: ast.stmt, lines: Sequence[str]) -> str:
        # Only a piece's first line is indented: its others may be inside a string.
        return "".join(f"{self.indent(statement)}{line}\n" if line else "\n" for line in lines)

    def with_keyword(self, call: ast.Call, name: str, value: str) -> Edit:
        """Give a call a keyword argument, in place of the one that it has."""
        if (given := keyword(call, name)) is not None:
            return self.replace(given, value)
        arguments: list[ast.AST] = [*call.args, *call.keywords]
        if not arguments:
            return Edit(self.end(call) - 1, self.end(call) - 1, f"{name}={value}")
        last: Any = max(arguments, key=self.end)
        if self.end(last) == self.end(call):  # A generator that borrows the call's brackets.
            return self.replace(last, f"({self.of(last)}, {name}={value})")
        rest = self.text[self.end(last) : self.end(call) - 1]
        # The argument may have brackets of its own, which `ast` leaves out.
        closing = re.match(r"(?:(?:\s|#.*\n)*\))*", rest)
        place = self.end(last) + (closing.end() if closing else 0)
        lead = self.text[self.line_start(last.lineno) : self.start(last)]
        gap = " " if lead.strip() else f"\n{lead}"
        return Edit(place, place, f",{gap}{name}={value}")

    def edited(self, edits: Iterable[Edit]) -> str:
        """The text with edits made. A comment that an edit would remove moves above it."""
        edits = list(edits)
        kept = []
        for place, comment in self._comments():
            for edit in edits:
                if edit.start <= place < edit.end and not any(comment in e.text for e in edits):
                    line = self._statement_line(edit.start)
                    indent = re.match(r"[ \t]*", self.lines[line - 1])
                    start = self.line_start(line)
                    kept.append(Edit(start, start, f"{indent[0] if indent else ''}{comment}\n"))
        return _spliced(self.text, [*kept, *edits], 0, len(self.text))

    def _statement_line(self, place: int) -> int:
        line = self.text.count("\n", 0, place) + 1
        starts = [node.lineno for node in self.parents if isinstance(node, ast.stmt)]
        return max((start for start in starts if start <= line), default=1)

    def _comments(self) -> Iterator[tuple[int, str]]:
        plain = re.sub(r"(?m)^[ \t]*[!%].*", "", self.text)
        with suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(plain).readline):
                if token.type == tokenize.COMMENT:
                    yield self._starts[token.start[0] - 1] + token.start[1], token.string


def _spliced(text: str, edits: Iterable[Edit], start: int, end: int) -> str:
    ordered = sorted(edits, key=lambda edit: (edit.start, edit.end))
    if any(one.end > other.start for one, other in pairwise(ordered)):
        raise ValueError("Two edits overlap.")
    pieces = []
    for edit in ordered:
        pieces += [text[start : edit.start], edit.text]
        start = edit.end
    return "".join([*pieces, text[start:end]])


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == name), None)


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        spread = any(isinstance(given, ast.Starred) for given in call.args[: position + 1])
        return None if spread else call.args[position]
    return keyword(call, name)


def literal(value: object) -> str:
    """Plain data as source, in double quotes where that is safe."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(str(value))
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    return repr(value)


def wrapped(opening: str, items: Sequence[str], closing: str) -> list[str]:
    """A bracketed list as lines that fit the page."""
    if len(whole := f"{opening}{', '.join(items)}{closing}") <= WIDTH:
        return [whole]
    rows = [STEP]
    for item in items:
        if rows[-1] != STEP and len(rows[-1]) + len(item) >= WIDTH:
            rows.append(STEP)
        rows[-1] += f"{item}, "
    return [opening, *(row.rstrip() for row in rows), closing]
