"""Turning the ``%%memguard`` line into a comment, so that the rest runs as an ordinary cell.

A cell magic gets its body as a string and has to run it itself, which loses top-level ``await``,
``;`` and the editor's line numbers. With only the header replaced, all of those stay IPython's.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
import textwrap
from dataclasses import dataclass
from types import FrameType
from typing import Any

MARKER = "# guarded by %%memguard"

_HEADER = re.compile(rf"\s*(?:%%memguard|{MARKER})(?:\s+(.*?))?\s*")
_BELOW_ANOTHER = re.compile(r"\s*(?:%%.*\n\s*)+?%%memguard\b")
# IPython's methods that are on the stack while a magic is at work, and our own transformer's.
_INSIDE_A_MAGIC = {"run_cell_magic", "run_line_magic", "python_of"}


@dataclass(frozen=True)
class FlaggedCell:
    """A cell's flags and its code, which begins at ``first_line`` in the editor.

    ``flags`` is None for a cell without the magic.
    """

    flags: str | None
    code: str
    first_line: int = 2


def split(lines: list[str]) -> FlaggedCell | None:
    """The parts of a cell that starts with the magic."""
    for index, line in enumerate(lines):
        if line.strip():
            match = _HEADER.fullmatch(line)
            code = "".join(lines[index + 1 :])
            if line[0] in " \t":
                code = textwrap.dedent(code)
            return match and FlaggedCell(match[1] or "", code, first_line=index + 2)
    return None


def marked_cell(cell_name: str, raw_cell: str) -> FlaggedCell | None:
    """The parts of a cell that IPython is about to run, if its header became the marker."""
    if "%%memguard" in raw_cell and linecache.getline(cell_name, 1).startswith(MARKER):
        return split(raw_cell.splitlines(keepends=True))
    return None


def is_under_another_magic(raw_cell: str) -> bool:
    return _BELOW_ANOTHER.match(raw_cell) is not None


def has_the_magic(raw_cell: str) -> bool:
    return raw_cell.lstrip().startswith("%%memguard") or is_under_another_magic(raw_cell)


def python_of(shell: Any, cell: FlaggedCell) -> str:
    """The cell as Python under the marker, with each line where the editor has it."""
    lines = cell.code.splitlines(keepends=True)
    blank = next((index for index, line in enumerate(lines) if line.strip()), 0)
    try:
        # On its own, so that a second cell magic or a pasted prompt is still on the first line.
        python = shell.input_transformer_manager.transform_cell(cell.code)
        if len(python.splitlines()) == 1:
            with shell.builtin_trap:  # `pip list` and the like, without their %
                python = shell.prefilter_manager.prefilter_lines(python) + "\n"
    except SyntaxError:
        # IPython meets it again in the whole cell, and reports it on the right line.
        python = "".join(lines[blank:])
    header = "" if cell.flags is None else f"{MARKER} {cell.flags}".rstrip()
    return header + "\n" * (cell.first_line - 1 + blank) + str(python)


def statements_of(shell: Any, cell: FlaggedCell) -> tuple[list[ast.stmt], str]:
    """The statements of a cell that IPython hasn't seen, and its name in tracebacks."""
    lines = python_of(shell, cell).splitlines(keepends=True)
    for transform in shell.input_transformers_post:
        lines = transform(lines)
    python = "".join(lines)
    number = shell.displayhook.prompt_count
    name = shell.compile.cache(python, number, raw_code=python)
    return shell.transform_ast(shell.compile.ast_parse(python, filename=name)).body, name


class HeaderTransformer:
    """The input transformer that turns the magic's line into a comment.

    IPython may call it any number of times for one cell.
    """

    # Keeps it out of `check_complete`, where the cell should count as a cell magic.
    has_side_effects = True

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        cell = split(lines)
        # A magic such as %%time runs its body by itself and would take the marker for a mere
        # comment. There, and for an empty cell, the header is left to the real cell magic.
        if cell is None or not cell.code.strip() or _inside_a_magic():
            return lines
        return python_of(self._shell, cell).splitlines(keepends=True)


def _inside_a_magic() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in _INSIDE_A_MAGIC:
        frame = frame.f_back
    return frame is not None
