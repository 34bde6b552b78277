"""Moves large variables that the cell doesn't use to disk, to make room for it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard import spilling, watch
from memguard.cells.flow import names_in
from memguard.cells.functions import global_names, own_functions_of
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.sizes import format_size
from memguard.values.tables import shallow_bytes, tables_in
from memguard.watch.frames import runs_alone

_MOST_NAMES = 5
# A variable is moved if it frees at least this share of the cell's peak, and of its own size.
_LEAST_SHARE, _MOST = 0.1, 0.95
_IPYTHONS = ("In", "Out")


def propose(script: Script) -> Iterator[Proposal]:
    forecast, used = script.forecast, _used_names(script)
    short = forecast.high - forecast.budget.free + watch.reserve(forecast.budget.free)
    first = next((s for s in script.body if not isinstance(s, ast.Import | ast.ImportFrom)), None)
    unused = {
        name: tables
        for name, value in list(script.namespace.items())
        if type(name) is str and name.isidentifier() and name[0] != "_" and name not in used
        if (tables := list(tables_in(value)))
    }
    if short <= 0 or not unused or first is None or getattr(first, "decorator_list", None):
        return
    if (room := spilling.disk_room()) is None or not (script.stands_alone(first) and runs_alone()):
        return
    from memguard.spilling.variables import movable_bytes

    chosen: list[str] = []
    moved = 0
    for name in sorted(unused, key=lambda name: -movable_bytes(unused[name]))[:_MOST_NAMES]:
        # Together, since they may share buffers.
        more = movable_bytes(unused[each] for each in (*chosen, name))
        # A rehearsal takes all of a variable to move.
        whole = max(forecast.peak * _LEAST_SHARE, sum(map(shallow_bytes, unused[name])) * _MOST)
        if moved < short and moved + whole <= more <= room:
            chosen, moved = [*chosen, name], more
    if chosen:
        line = f"{script.module('memguard')}.spill({', '.join(chosen)})"
        yield Proposal(
            f"Move {listed(chosen)} to disk first",
            [script.before(first, [line])],
            warning=f"it needs {format_size(moved)} of disk, and later cells read them from there",
        )


def _used_names(script: Script) -> set[str]:
    """The names in the cell, and in the user's functions that it names."""
    names = names_in(script.tree)
    functions = (each for name in names for each in own_functions_of(script.namespace.get(name)))
    return names.union(_IPYTHONS, *(global_names(each.__code__) for each in functions))
