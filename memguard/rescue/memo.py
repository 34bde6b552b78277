"""Which objects have been written, so that one object is restored as one."""

from __future__ import annotations

import ctypes
import enum
import sys
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from memguard.cells.functions import package_of
from memguard.words import names

if TYPE_CHECKING:
    import sqlite3

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_FOUND_AGAIN = (types.ModuleType, types.MethodDescriptorType, types.BuiltinFunctionType, enum.Enum)
_WITH_IMMUTABLE_VALUES = names("datetime dateutil decimal numpy pandas pathlib pyarrow re")
_SAME: Any = object.__eq__
_SHORT = 32
_MOST_IN_MEMORY = 3000
# The memo's own, and that of the call that counts.
_OWN_REFERENCES = 2


class Place(NamedTuple):
    """Where an object was written. One that isn't ``for_all`` serves only that file."""

    slot: int
    # Each attempt at a variable is a new file.
    file: int
    for_all: bool


class Memo:
    """Maps objects to their places. Beyond a few thousand it does so on disk, in ``path``.

    It keeps them alive, so that no other object gets the id of one.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._places: dict[int, Place] = {}
        self._objects: dict[int, object] = {}
        self._table: sqlite3.Connection | None = None

    def get(self, value: object) -> Place | None:
        place = self._places.get(id(value))
        if place is None and self._table:
            query = "SELECT slot, file, for_all FROM memo WHERE id = ?"
            row = self._table.execute(query, (id(value),)).fetchone()
            return row and Place(*row)
        return place

    def add(self, value: object, place: Place, *, in_memory: bool = False) -> None:
        if in_memory or len(self._places) < _MOST_IN_MEMORY or id(value) in self._places:
            self._places[id(value)], self._objects[id(value)] = place, value
            return
        self._table = self._table or _new_table(self._path)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        self._table.execute("REPLACE INTO memo VALUES (?, ?, ?, ?)", (id(value), *place))

    def release(self) -> None:
        """Let go of the objects that nothing else has."""
        objects = self._objects
        for identity in list(objects):
            if sys.getrefcount(objects[identity]) <= _OWN_REFERENCES:
                del self._places[identity], objects[identity]


def has_identity(value: Any) -> bool:
    """Whether it matters that two variables get the same object, and not two equal ones.

    One variable can be restored only with the others whose objects it has, so a dtype shouldn't.
    """
    kind = type(value)
    if kind is tuple:
        return len(value) > _SHORT or not ATOMS.issuperset(map(type, value))
    if issubclass(kind, type):
        return package_of(value) == "__main__"
    is_immutable = package_of(kind) in _WITH_IMMUTABLE_VALUES and kind.__hash__ is not None
    return not (issubclass(kind, _FOUND_AGAIN) or (is_immutable and kind.__eq__ is not _SAME))


def _new_table(path: str) -> Any:
    import sqlite3

    table = sqlite3.connect(path)
    table.executescript(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500;"
        "CREATE TABLE memo (id INTEGER PRIMARY KEY, slot, file, for_all)"
    )
    return table
