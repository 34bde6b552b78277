"""Small tables, as HTML and as text. A column's ``align`` is ``<`` or ``>``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memguard.views.style import GREY, MUTED, div, tint
from memguard.views.text import printable

RULE = f"border-top:1px solid {tint(GREY, 0.25)}"
_CELL = "display:table-cell;padding:3px 8px 3px 0;vertical-align:middle"


class Column(NamedTuple):
    title: str
    # In CSS; empty for what the others leave.
    width: str = ""
    align: str = "<"


def html_head(columns: Sequence[Column]) -> str:
    return html_row(columns, [column.title for column in columns], f"font-size:11px;{MUTED}")


def html_row(columns: Sequence[Column], cells: Sequence[str], style: str = RULE) -> str:
    """``cells`` are HTML. Divs, since each front end restyles a real table in its own way."""

    def cell(column: Column, content: str) -> str:
        side = "right" if column.align == ">" else "left"
        return div(f"{_CELL};text-align:{side};width:{column.width or 'auto'}", content)

    return div(f"display:table;table-layout:fixed;width:100%;{style}", *map(cell, columns, cells))


def text_table(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [[column.title for column in columns], *(list(map(printable, row)) for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    formats = [f"{column.align}{width}" for column, width in zip(columns, widths, strict=True)]
    return ["  " + "   ".join(map(format, line, formats)).rstrip() for line in lines]
