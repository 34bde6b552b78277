"""Which variables a dying statement may have left half changed."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterator
from typing import Any

from memguard.cells.functions import global_names, own_functions_of
from memguard.rescue.index import Index
from memguard.watch import frames

_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, range)
_NO_DATA = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def names_in_use(namespace: dict[str, Any], statement: types.CodeType | None) -> list[str]:
    """The variables that the running code assigns, or reads and could change in place.

    That code is the statement, what any thread runs of the cells, and the functions that they name.
    """
    stacks = map(frames.stack, sys._current_frames().values())
    queue = [frame.f_code for stack in stacks for frame in stack if frame.f_globals is namespace]
    queue += [statement] if statement else []
    read: set[str] = set()
    assigned: set[str] = set()
    for code in queue:
        assigned.update(_assigned(code))
        for name in (global_names(code) & namespace.keys()) - read:
            read.add(name)
            queue += [function.__code__ for function in own_functions_of(namespace[name])]
    mutable = {name for name in read if not issubclass(type(namespace[name]), _UNCHANGING)}
    found = mutable | (assigned & read)
    return sorted(name for name in found if not issubclass(type(namespace[name]), _NO_DATA))


def doubtful(rescue: Index) -> set[str]:
    """The names in use, and those of the variables that have a part in common with them."""
    data = {each.number: each for each in rescue.saved() if not each.is_definition}
    used = set(rescue.in_use or ())
    found = {n for n, each in data.items() if rescue.in_use is None or used & set(each.names)}
    parts = {each.number for each in rescue.with_needs(list(found))} & data.keys()
    for number in data:
        if any(each.number in parts for each in rescue.with_needs([number])):
            found.add(number)
    return {name for number in found for name in data[number].names}


def _assigned(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            yield instruction.argval
