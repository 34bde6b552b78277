"""How to take apart an object that isn't one of Python's plain containers."""

from __future__ import annotations

import array
import enum
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from memguard import adapters
from memguard.cells.functions import package_of, source_of
from memguard.rescue import builders
from memguard.rescue.parts import Bytes, Call, Items, Reduction

PROTOCOL = 5
_OF_A_FUNCTION = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_OF_EVERY_MEMBER = ("_name_", "_value_", "__objclass__", "_sort_order_")
_CACHED = type(functools.cache(int))


class Unsavable(Exception):
    """Raised for a value that can't be saved. The message says why, for the user."""


class Reducer:
    """Reduces objects as ``pickle`` would, but for what cells defined and what would be copied."""

    def __init__(self, namespace: dict[str, Any], is_written: Callable[[object], bool]) -> None:
        self._namespace, self._is_written = namespace, is_written
        self._cloud = cloudpickle.Pickler(io.BytesIO(), PROTOCOL)
        self._adapters: dict[type, Any] = {}

    def adapter_for(self, kind: type) -> Any:
        """The ``saving`` part of the adapter of a class, or of the first base that has one."""
        if kind not in self._adapters:
            found = (adapters.of_package(package_of(base), "saving") for base in kind.__mro__)
            self._adapters[kind] = next(filter(None, found), None)
        return self._adapters[kind]

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """The parts of an object, or None for one that is imported by its name."""
        kind = type(value)
        adapter = self.adapter_for(kind)
        own = adapter.reduce(value, self._is_written) if adapter else self._pythons(value, kind)
        if own is not None:
            return own.parts
        if kind is types.FunctionType or issubclass(kind, type):
            parts = self._cloud.reducer_override(value)
            if parts is NotImplemented:
                return None
            return _class(value, parts) if issubclass(kind, type) and len(parts) == 6 else parts
        method = self._cloud.dispatch_table.get(kind)
        parts = method(value) if method else value.__reduce_ex__(PROTOCOL)
        if not isinstance(parts, str):
            return _sentinel(value, parts) or tuple(parts)
        if getattr(value, "__module__", None) == "__main__":
            raise Unsavable(f"a `{kind.__name__}` is pickled only by its name")
        return None

    def _pythons(self, value: Any, kind: type) -> Reduction | None:
        if kind is types.FunctionType and value.__globals__ is self._namespace:
            return self._function(value)
        if kind is types.CellType:
            state = {}
            with suppress(ValueError):  # It is empty.
                state["cell_contents"] = value.cell_contents
            return Reduction(builders.cell, (), state, None, None, builders.set_attributes)
        if kind in (set, frozenset, tuple):
            return Call(kind, Items(value))
        if kind is array.array:
            return Call(kind, value.typecode, Bytes(len(value) * value.itemsize, [value]))
        if kind is _CACHED and getattr(value, "__module__", None) == "__main__":
            return Call(builders.cached, value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:
            state = {"attrname": value.attrname}
            return Reduction(kind, (value.func,), state, None, None, builders.set_attributes)
        if name := module_name(value):
            return Call(builders.module, name, [])
        if kind is io.TextIOWrapper:
            # cloudpickle would read it whole, and give back something else.
            raise Unsavable("an open file can't be pickled")
        return None

    def _function(self, function: Any) -> Reduction:
        """A cell's function gets the next kernel's variables as its globals."""
        state = {name: getattr(function, name) for name in _OF_A_FUNCTION}
        with suppress(NameError):  # From Python 3.14 they are worked out only now.
            state["__annotations__"] = function.__annotations__
        arguments = function.__code__, self._namespace, function.__closure__, source_of(function)
        return Reduction(builders.function, arguments, state, None, None, builders.set_attributes)


def _class(kind: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    members = kind.__members__ if issubclass(kind, enum.Enum) else {}
    attributes = {
        name: {key: item for key, item in vars(member).items() if key not in _OF_EVERY_MEMBER}
        for name, member in members.items()
    }
    return (*parts[:2], (parts[5], parts[2], attributes), None, None, builders.fill_class)


def _sentinel(value: object, parts: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A library's object that has no state, like ``dataclasses.MISSING``, is known by identity."""
    kind = type(value)
    is_bare = len(parts[1]) == 1 and parts[1][0] is kind and all(p is None for p in parts[2:])
    home = sys.modules.get(kind.__module__) if is_bare and kind.__module__ != "__main__" else None
    names = (name for name, item in vars(home).items() if item is value) if home else ()
    return next(((getattr, (home, name)) for name in names), None)


def module_name(value: Any) -> str | None:
    """The name by which a module is imported. None for any other value."""
    name = value.__name__ if issubclass(type(value), types.ModuleType) else None
    return name if name and sys.modules.get(name) is value else None


def by_name(value: object) -> Call:
    """A function or class of a module. ``pickle`` finds its name, and checks it."""
    return Call(pickle.loads, pickle.dumps(value, PROTOCOL))
