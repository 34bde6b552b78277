"""Gives a frame from an earlier cell other types, with an ``astype`` before its first use."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from memguard.cells.editing import Edit, literal, wrapped
from memguard.cells.flow import straight
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of, inputs, is_frame
from memguard.values import holdings
from memguard.values.pandas_compat import copies_on_write

# pandas warns when a column is added to a frame in more pieces than this.
_MOST_BLOCKS = 90


def frames_to_retype(script: Script) -> Iterator[tuple[str, Any]]:
    """The large frames whose names can be bound to a copy without the cell noticing."""
    for name, frame in inputs(script):
        notable = is_frame(frame) and script.is_notable(bytes_of(frame))
        if notable and frame.columns.is_unique and not _has_other_way_in(script, name):
            yield name, frame


def with_types(script: Script, name: str, dtypes: dict[Any, str]) -> Edit:
    frame = script.namespace[name]
    changed = {frame.dtypes[label] for label in dtypes}
    # `astype` leaves one piece a column, and the others as views that keep the old buffer alive.
    pinned = any(dtype in changed for label, dtype in frame.dtypes.items() if label not in dtypes)
    copy = ".copy()" * ((pinned and copies_on_write()) or frame.shape[1] > _MOST_BLOCKS)
    items = [f"{literal(label)}: {literal(dtype)}" for label, dtype in dtypes.items()]
    first = next(
        statement
        for statement in script.body
        if script.flow.mentions(straight([statement]), name)
        or script.flow.may_read(statement, name)
    )
    return script.before(first, wrapped(f"{name} = {name}.astype({{", items, f"}}){copy}"))


def _has_other_way_in(script: Script, name: str) -> bool:
    """Whether the cell could also write to the frame through another variable."""
    read = set().union(*map(script.flow.reads, script.body))
    values = {
        other: script.namespace[other]
        for other in read & script.namespace.keys()
        if not issubclass(type(script.namespace[other]), types.ModuleType | type)
    }
    holding = holdings.shares_of(values, [id(script.namespace)]).holdings.get(name)
    if holding is None:
        return False
    return not holding.own or (bool(holding.partners) and not copies_on_write())
