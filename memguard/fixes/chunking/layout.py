"""Moves a statement's text into a loop, with its comments."""

from __future__ import annotations

import ast

from memguard.cells.editing import STEP, Edit
from memguard.fixes.script import Script


def comments_above(script: Script, statement: ast.stmt) -> list[str]:
    block, start = script.flow.block_of(statement), statement.lineno - 1
    floor = max((s.end_lineno or 0 for s in block[: block.index(statement)]), default=start)
    while start > floor and script.lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return [line.strip() for line in script.lines[start : statement.lineno - 1]]


def with_comment(script: Script, statement: ast.stmt, code: str) -> str:
    """``code`` with the comment that ends the statement's last line."""
    return code + script.text[script.end(statement) :].partition("\n")[0].rstrip()


def removal(script: Script, statement: ast.stmt, lines_above: int = 0) -> Edit:
    end = script.in_place_of(statement).end
    return Edit(script.line_start(statement.lineno - lines_above), end, "")


def unbracketed(code: str) -> str:
    """An expression without brackets around the whole of it, unless it needs them."""
    try:
        inner = code[1:-1] if code[0] + code[-1] == "()" and "\n" not in code else code
        return code if isinstance(ast.parse(inner, mode="eval").body, ast.Tuple) else inner
    except SyntaxError:
        return code


def indented(code: str) -> str:
    """The lines of a string that spans several must stay as they are."""
    in_string = '"""' in code or "'''" in code or "\\\n" in code
    return STEP + (code if in_string else code.replace("\n", f"\n{STEP}"))
