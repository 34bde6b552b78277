"""Splitting a cell at the statements that turn the always-on mode on or off."""

from __future__ import annotations

import ast
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from memguard.notebook.header import FlaggedCell

_SWITCH = re.compile(r"memguard\s+(on|off)\b|unload_ext\s+memguard\b")
_ONLY_COMMANDS = re.compile(
    r"(?:\s*(?:%memguard\b|%(?:un|re)?load_ext +memguard\b|#).*(?:\n|\Z))+\s*"
)
_LONGEST_COMMANDS = 400
_BLANK_LINES = re.compile(r"\A\s*\n")


class CellPart(NamedTuple):
    """Statements that run under one setting of the mode, and their text."""

    nodes: list[ast.stmt]
    cell: FlaggedCell
    # They may change the mode as they run, so no forecast may refuse them.
    switches: bool = False

    @property
    def is_only_commands(self) -> bool:
        """Whether it is only memguard's own line magics, which leave the last report as it is."""
        code = self.cell.code
        if len(code) < _LONGEST_COMMANDS and _ONLY_COMMANDS.fullmatch(code):
            return True
        return self.switches and all(map(is_only_a_switch, self.nodes))


def parts_of(
    shell: Any, raw_cell: str, nodes: list[ast.stmt], after_line: int = 0
) -> list[CellPart]:
    """The parts of a cell without the magic. ``nodes`` are its statements below ``after_line``."""
    # IPython drops these, and counts lines without them.
    code = _BLANK_LINES.sub("", raw_cell)
    if not after_line and not _SWITCH.search(code):
        return [CellPart(nodes, FlaggedCell(None, code, first_line=1))]
    lines, parts = _numbered_lines(shell, code), []
    # A statement that shares its line with one that has run has no text of its own to forecast.
    runs = itertools.groupby(
        _by_line(nodes), lambda group: group[0].lineno <= after_line or _has_switch(group)
    )
    done = after_line
    for switches, groups in runs:
        together = [node for group in groups for node in group]
        end = len(lines) if together[-1] is nodes[-1] else max(map(last_line, together))
        cell = FlaggedCell(None, "".join(lines[done:end]), first_line=done + 1)
        parts.append(CellPart(together, cell, switches))
        done = end
    return parts


def is_only_a_switch(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and _is_switch(statement.value)


def last_line(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def _numbered_lines(shell: Any, code: str) -> list[str]:
    """The lines as typed, or as Python where joining a magic's lines has changed their numbers."""
    python = shell.input_transformer_manager.transform_cell(code)
    typed, transformed = (io.StringIO(text, newline=None).readlines() for text in (code, python))
    return typed if len(typed) == len(transformed) else transformed


def _by_line(nodes: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Group the statements that share a line."""
    group: list[ast.stmt] = []
    for node in nodes:
        if group and node.lineno > last_line(group[-1]):
            yield group
            group = []
        group.append(node)
    if group:
        yield group


def _has_switch(statements: list[ast.stmt]) -> bool:
    return any(_is_switch(node) for statement in statements for node in ast.walk(statement))


def _is_switch(node: ast.AST) -> bool:
    match node:
        case ast.Call(
            ast.Attribute(_, "run_line_magic"), [ast.Constant(str(magic)), ast.Constant(str(line))]
        ):
            return _SWITCH.match(f"{magic} {line}") is not None
    return False
