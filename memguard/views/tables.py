"""Small tables, as HTML and as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memguard.views.style import GREY, MUTED, WRAPPING, div, flexible, tint
from memguard.views.text import printable

RULE = f"border-top:1px solid {tint(GREY, 0.25)}"
HEAD = f"font-size:11px;{MUTED}"


class Column(NamedTuple):
    """A column's title, the pixels that it wants, and its alignment, ``<`` or ``>``."""

    title: str
    width: int
    align: str = "<"
    # It takes what the others leave, and is the first to give way.
    grows: bool = False


# The columns of a group stay on one line. A group wraps below the one before where it lacks room.
Groups = Sequence[Sequence[Column]]


def html_head(groups: Groups) -> str:
    return html_row(groups, [column.title for group in groups for column in group], HEAD)


def html_row(groups: Groups, cells: Sequence[str], style: str = RULE) -> str:
    """A row of ``cells``, which are HTML. It uses divs, since front ends restyle a real table."""
    contents = iter(cells)

    def cell(column: Column) -> str:
        side = "right" if column.align == ">" else "left"
        give = 999 if column.grows else 1
        return div(
            f"{flexible(column.width, give)};flex-shrink:{give};text-align:{side}", next(contents)
        )

    def line(group: Sequence[Column]) -> str:
        growth = 999 if any(column.grows for column in group) else 1
        size = flexible(sum(column.width for column in group), growth)
        return div(f"display:flex;align-items:baseline;{size}", *map(cell, group))

    return div(
        f"{WRAPPING};align-items:baseline;column-gap:12px;padding:3px 0;{style}", *map(line, groups)
    )


def text_table(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [[column.title for column in columns], *(list(map(printable, row)) for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    formats = [f"{column.align}{width}" for column, width in zip(columns, widths, strict=True)]
    return ["  " + "   ".join(map(format, line, formats)).rstrip() for line in lines]
