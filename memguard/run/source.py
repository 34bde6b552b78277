"""The text of a ``with`` block or a function, for forecasting it."""

from __future__ import annotations

import ast
import functools
import io
import linecache
import re
import sys
import tokenize
import warnings
from types import CodeType, FrameType
from typing import Any, NamedTuple

_OURS = re.compile("guard|spill")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class SourceBlock(NamedTuple):
    """A block's statements, moved to the margin, and the line of its file on which they begin."""

    code: str
    first_line: int

    def compiled(self) -> CodeType | None:
        """Code that mentions what the block does. It is only for looking at."""
        return _compile(self.code)


def with_block(frame: FrameType) -> SourceBlock | None:
    """The body of the ``with`` statement that ``frame`` is entering."""
    return _find(_text(frame.f_code, frame.f_globals), frame.f_lineno, None)


def function_body(code: CodeType, namespace: dict[str, Any]) -> SourceBlock | None:
    return _find(_text(code, namespace), code.co_firstlineno, code.co_name)


def _text(code: CodeType, namespace: dict[str, Any]) -> str:
    return "".join(linecache.getlines(code.co_filename, namespace))


@functools.lru_cache(maxsize=32)
def _find(text: str, line: int, function: str | None) -> SourceBlock | None:
    try:
        text, tree = _parse(text)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if function is None and isinstance(node, ast.With | ast.AsyncWith):
            if any(_spans(item.context_expr, line) for item in node.items) or node.lineno == line:
                return _body_after_guard(node, text)
        elif isinstance(node, _Function) and (node.name, _first_line(node)) == (function, line):
            return _dedent(node.body, text)
    return None


@functools.lru_cache(maxsize=32)
def _compile(text: str) -> CodeType | None:
    try:
        block = ast.parse(text)
        # In here `return` and `break` are allowed, and every name may be an older variable.
        names = {"_", *(node.id for node in ast.walk(block) if isinstance(node, ast.Name))}
        tree: Any = ast.parse(f"def block():\n global {', '.join(names)}\n for _ in (): pass")
        tree.body[0].body[1].body = block.body
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(tree, "<block>", "exec")
    except (SyntaxError, ValueError):
        return None


def _parse(text: str) -> tuple[str, ast.Module]:
    try:
        return text, ast.parse(text)
    except SyntaxError:
        # Some versions of IPython keep a cell's text as typed, with its `%` and `!` lines.
        transforms = sys.modules.get("IPython.core.inputtransformer2")
        if transforms is None:
            raise
        if text.startswith("%%"):
            text = "pass\n" + text.partition("\n")[2]
        text = transforms.TransformerManager().transform_cell(text)
        return text, ast.parse(text)


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return min([node.lineno, *(decorator.lineno for decorator in decorators)])


def _body_after_guard(node: ast.With | ast.AsyncWith, text: str) -> SourceBlock | None:
    """The body of a ``with`` statement.

    In ``with guard(), open(p):`` the later items become a nested block.
    """
    guards = [n for n, item in enumerate(node.items) if _OURS.search(ast.unparse(item))]
    later = node.items[(guards[0] if guards else 0) + 1 :]
    if not later:
        return _dedent(node.body, text)
    block = _dedent(node.body, text, indent="    ")
    keyword = "async with" if isinstance(node, ast.AsyncWith) else "with"
    header = f"{keyword} {', '.join(map(ast.unparse, later))}:\n"
    return SourceBlock(header + block.code, block.first_line - 1)


def _dedent(body: list[ast.stmt], text: str, indent: str = "") -> SourceBlock:
    """Move the statements to the margin, leaving the insides of multi-line strings alone."""
    first, column = _first_line(body[0]), body[0].col_offset
    lines = io.StringIO(text).readlines()[first - 1 : body[-1].end_lineno]
    # Columns count bytes. This also drops the header of `with guard(): x = 1`.
    margin = lines[0].encode()[:column].decode()
    lines[0] = lines[0][len(margin) :]
    verbatim = _lines_in_strings(margin * margin.isspace() + "".join(lines))
    for number in range(1, len(lines)):
        if number + 1 not in verbatim and lines[number].startswith(margin):
            lines[number] = indent + lines[number][len(margin) :]
    return SourceBlock(indent + "".join(lines), first)


def _lines_in_strings(code: str) -> set[int]:
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    inside: set[int] = set()
    for token in tokens:
        if token.type not in (tokenize.NEWLINE, tokenize.NL):
            inside.update(range(token.start[0] + 1, token.end[0] + 1))
    return inside
