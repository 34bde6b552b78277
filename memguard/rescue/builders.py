"""The functions that saved variables call as they are loaded.

A file names them by their keys in ``BUILDERS``, so those and their arguments are part of the
stored format.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import linecache
import marshal
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memguard.rescue import arrow_columns
from memguard.rescue.parts import call

# Marshal's format for numbers and text. Every Python since 3.4 reads it.
MARSHAL_VERSION = 4
_WORTH_SHARING = frozenset({str, bytes, int})

_filled_classes: weakref.WeakSet[type] = weakref.WeakSet()


def shared(seen: dict[Any, Any], item: Any) -> Any:
    """Equal texts that were one object become one again."""
    return seen.setdefault(item, item)


def atoms(seen: dict[Any, Any], data: bytes, is_shared: bytes) -> list[Any]:
    """A batch of numbers and text, with a flag for each that was shared."""
    items: list[Any] = marshal.loads(data)
    for place in itertools.compress(range(len(items)), is_shared):
        if type(item := items[place]) in _WORTH_SHARING:
            items[place] = seen.setdefault(item, item)
    return items


def extend(target: Any, items: list[Any]) -> Any:
    if hasattr(target, "extend"):
        target.extend(items)
    else:
        for item in items:
            target.append(item)
    return target


def update(target: Any, keys_and_values: list[Any]) -> Any:
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        target[key] = value
    return target


def set_state(target: Any, setter: Callable[[Any, Any], object], state: Any) -> Any:
    setter(target, state)
    return target


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)


def fill_class(kind: type, contents: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    """Give a class its attributes, and an enum's members theirs.

    A second restore gets the same class again, which must then stay as the user has it.
    """
    if kind not in _filled_classes:
        setter, state, members = contents
        setter(kind, state)
        for name, attributes in members.items():
            vars(getattr(kind, name)).update(attributes)
        _filled_classes.add(kind)


def module(name: str, submodules: list[str]) -> types.ModuleType:
    for submodule in submodules:
        with suppress(ImportError):
            importlib.import_module(submodule)
    return importlib.import_module(name)


def function(
    code: types.CodeType, namespace: dict[str, Any], closure: Any, source: str
) -> types.FunctionType:
    """A function that a cell defined. Its source is for tracebacks and forecasts."""
    if source and code.co_filename not in linecache.cache:
        lines = source.splitlines(keepends=True)
        linecache.cache[code.co_filename] = (len(source), None, lines, code.co_filename)
    return types.FunctionType(code, namespace, None, None, closure)


def cell() -> types.CellType:
    return types.CellType()


def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


class ObjectArray:
    """Fills a flat NumPy array of objects, a batch at a time."""

    def __init__(self, size: int) -> None:
        import numpy as np

        self.array, self._filled = np.empty(size, object), 0

    def extend(self, items: list[Any]) -> None:
        import numpy as np

        start, self._filled = self._filled, self._filled + len(items)
        self.array[start : self._filled] = np.fromiter(items, object, len(items))


BUILDERS: dict[str, Any] = {
    "arrow table": arrow_columns.table,
    "atoms": atoms,
    "cached": cached,
    "call": call,
    "cell": cell,
    "extend": extend,
    "fill class": fill_class,
    "function": function,
    "module": module,
    "object array": ObjectArray,
    "set attributes": set_attributes,
    "set state": set_state,
    "shared": shared,
    "update": update,
}
# The one other name that a file may ask for.
NAMESPACE = "namespace"
