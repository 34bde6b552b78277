"""What ``%memguard vars`` and ``free`` say."""

from __future__ import annotations

from memguard.records import Budget
from memguard.sizes import MB, format_size
from memguard.views import html
from memguard.views.model import Inventory, Variable
from memguard.views.style import MONO, MUTED, div, literal, prose, span
from memguard.views.tables import Column, html_head, html_row, text_table
from memguard.views.words import format_growth

MOST_VARIABLES = 20
_WORTH_A_ROW = MB // 10
_FEW = 5
_NAME, _FREES = Column("Variable", 150), Column("Deleting frees", 90, ">")
_WHAT = Column("", 240, grows=True)


def as_bundle(inventory: Inventory) -> dict[str, str]:
    shown = largest(inventory, MOST_VARIABLES)
    rows = [(names_of(v), v.description, frees(v), remark_on(v)) for v in shown]
    if rest := inventory.variables[len(shown) :]:
        rows.append((f"{len(rest):,} more", "", format_size(sum(v.own for v in rest)), ""))
    rows += [(name, "", format_size(size), what) for name, size, what in _others(inventory)]
    headline, advice = _headline(inventory), advice_on(inventory)
    groups = [(_NAME, _FREES), (_WHAT,)]
    content = div("margin-bottom:6px", "<b>Memory:</b> ", headline) + html_head(groups)
    for index, (name, description, size, remark) in enumerate(rows):
        label = span(MONO * (index < len(shown)), literal(name))
        content += html_row(groups, [label, size, described(description, remark)])
    content += div("margin-top:6px", prose(advice)) if advice else ""
    table = text_table([_NAME, _WHAT, _FREES, _WHAT], rows)
    return {
        "text/plain": "\n".join([f"Memory: {headline}", "", *table, "", f"  {advice}"])
        .replace("`", "")
        .rstrip(),
        "text/html": html.framed(content),
    }


def described(description: str, remark: str) -> str:
    """What a variable is, and any remark on it, as HTML."""
    return literal(description) + span(MUTED, "; " * bool(description and remark), prose(remark))


def largest(inventory: Inventory, most: int) -> list[Variable]:
    """The variables that are worth a row. If none is, a few all the same."""
    large = list(filter(is_large, inventory.variables))
    return (large or list(inventory.variables[:_FEW]))[:most]


def is_large(variable: Variable) -> bool:
    return variable.own + variable.shared + variable.mapped >= _WORTH_A_ROW


def names_of(variable: Variable) -> str:
    more = len(variable.names) - _FEW
    return ", ".join(variable.names[:_FEW]) + (f" and {more:,} more" if more > 0 else "")


def frees(variable: Variable) -> str:
    return ("" if variable.complete else "over ") + format_size(variable.own)


def remark_on(variable: Variable) -> str:
    remarks = []
    if variable.shared >= max(MB, variable.own // 50):
        partners = [name if " " in name else f"`{name}`" for name in variable.partners]
        others = ", ".join(partners) or "other objects"
        remarks.append(f"shares {format_size(variable.shared)} with {others}")
    if variable.mapped >= _WORTH_A_ROW:
        remarks.append(f"maps {format_size(variable.mapped)} of files, which is free")
    return "; ".join(remarks)


def advice_on(inventory: Inventory) -> str:
    if inventory.releasable < MB:
        return ""
    size = format_size(inventory.releasable)
    return f"`%memguard free` releases about {size}, and none of your variables."


def came_back(size: int) -> str:
    """What an action did to used memory, which fell by ``size``."""
    if size <= -MB:
        return f"memory rose by {format_size(-size)}"
    return f"{format_growth(size)} came back"


def freed(size: int, budget: Budget) -> str:
    used, free = format_size(budget.used), format_size(budget.free)
    return f"{came_back(size)}; {used} is used and {free} is free."


def _headline(inventory: Inventory) -> str:
    budget = inventory.budget
    rest = max(budget.used - inventory.in_variables - inventory.releasable, 0)
    return (
        f"{format_size(budget.used)} used and {format_size(budget.free)} free. Variables hold"
        f" {format_size(inventory.in_variables)}, and Python, libraries and workers"
        f" {format_size(rest)}."
    )


def _others(inventory: Inventory) -> list[tuple[str, int, str]]:
    rows = [
        ("Only in Out", inventory.in_results, "results that cells showed"),
        (
            "Only in a traceback",
            inventory.in_tracebacks,
            "the variables of the last error's frames",
        ),
        ("Allocators", inventory.in_allocators, "freed, and kept for reuse"),
    ]
    return [row for row in rows if row[1] >= MB]
