"""The large values in the notebook, looked at without running any of the user's code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from memguard.cells.flow import Fate, names_in
from memguard.fixes.proposal import listed
from memguard.fixes.script import Script


def is_frame(value: object) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas")


def bytes_of(value: Any) -> int:
    """Roughly what a table, or a list or dict of them, holds."""
    from memguard.values.tables import is_table, shallow_bytes

    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        first = next(iter(items), None)
        return len(value) * (int(shallow_bytes(first)) if is_table(first) else 50)
    return int(shallow_bytes(value)) if is_table(value) else 0


def left_behind(script: Script, name: str) -> str:
    """A caveat for rebinding ``name`` to a copy, if the notebook has other names for its value."""
    value, variables = script.namespace[name], list(script.namespace.items())
    others = [n for n, v in variables if v is value and n != name and not str(n).startswith("_")]
    return f"{listed(others)} will no longer be the same frame as `{name}`" if others else ""


def inputs(script: Script) -> Iterator[tuple[str, Any]]:
    """The large variables that the cell takes from earlier ones, largest first."""
    named = set().union(*map(names_in, script.body))
    sizes = {name: bytes_of(script.namespace.get(name)) for name in sorted(named)}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if sizes[name] and script.flow.first_use(script.body, name) is Fate.USED:
            yield name, script.namespace[name]
