"""Describes the variables that a cell reads: sizes, types, small values and functions' code."""

from __future__ import annotations

import collections
import itertools
import re
import types
from contextlib import suppress
from typing import Any

from memguard.cells.functions import (
    global_names,
    is_own_module,
    own_functions_of,
    package_of,
)
from memguard.cells.inputs import CellNames
from memguard.values.table_types import TableType, table_type_of
from memguard.words import names

_MOST_PARTS = 2000
# Containers and objects are followed this deep.
_DEEPEST = 4
# A longer container or table is data, whose values don't count. Its first items stand for all.
_SHORT, _FIRST_ITEMS = 64, 4
_LONGEST_TEXT = 10_000
_MOST_PATHS = 2000
_NUMBERS = (int, float, complex)
_PLAIN = (type(None), bool, range, slice)
_PLAIN_MODULES = names("datetime decimal fractions numpy numpy.dtypes re")
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
# A query, a formula or a magic's line may name variables.
_NAMING = re.compile(r"[@{$]|\bfrom\s", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z_]\w*")


class CannotDescribe(Exception):
    """A variable's size can't be told, as that of an iterator can't."""


class Inputs:
    """A ``digest`` of what a cell reads, and the ``texts`` in it, which may name files.

    Nothing here refers to a value of the user's once it has been made.
    """

    def __init__(self, cell: CellNames, namespace: dict[str, Any]) -> None:
        self.texts: dict[str, None] = {}
        self._parts: list[object] = []
        self._seen: set[tuple[int, object]] = set()
        self._namespace = namespace
        self._bound = frozenset[str]()
        for name, self._bound in cell.inputs.items():
            self._variable(name, namespace)
        self._bound = frozenset(cell.outputs)
        for text in cell.texts:
            self._text(text)
        self.digest = hash(tuple(self._parts))
        del self._namespace

    def _variable(self, name: str, scope: dict[str, Any]) -> None:
        made_by_cell = scope is self._namespace and name in self._bound
        if name in scope and not made_by_cell and name != "get_ipython" and self._new(scope, name):
            self._parts.append(name)
            self._add(scope[name], 0)

    def _new(self, value: object, part: object = None) -> bool:
        count = len(self._seen)
        self._seen.add((id(value), part))
        return len(self._seen) > count

    def _add(self, value: Any, depth: int, *, is_data: bool = False) -> None:
        kind, add = type(value), self._parts.append
        add(kind.__name__)
        if kind in _NUMBERS:
            add(is_data or (hash(value), value == -1))
        elif kind in (str, bytes):
            add(len(value) if is_data or len(value) > _LONGEST_TEXT else hash(value))
            if kind is str and not is_data:
                self._text(value)
        elif package_of(kind) == "pathlib":
            self._add(str(value), depth)
        elif table := table_type_of(kind):
            self._table(value, table)
        elif kind in _PLAIN or kind.__module__ in _PLAIN_MODULES or _is_pandas_time(kind):
            add(is_data or repr(value))
        elif depth > _DEEPEST or (depth and len(self._parts) > _MOST_PARTS):
            return
        elif base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
            self._container(value, base, depth, is_data)
        elif not depth and hasattr(kind, "__next__"):
            raise CannotDescribe
        else:
            self._object(value, depth)

    def _text(self, text: str) -> None:
        if len(text) <= _LONGEST_TEXT and text not in self.texts:
            self.texts[text] = None
            for word in _WORD.findall(text) if _NAMING.search(text) else ():
                self._variable(word, self._namespace)

    def _table(self, value: Any, table: TableType) -> None:
        shape = table.shape(value)
        self._parts += [shape, table.is_sparse and value.nnz]
        has_one = hasattr(type(value), "dtype")
        dtypes = (
            [value.dtype] if has_one else value.dtypes if hasattr(type(value), "dtypes") else []
        )
        self._parts += [(type(each).__name__, getattr(each, "itemsize", 0)) for each in dtypes]
        if len(shape) <= 1 and sum(shape) <= _SHORT and not table.is_sparse:
            self._parts += [hash(each.tobytes()) for each in table.arrays(value)]

    def _container(self, value: Any, base: Any, depth: int, is_data: bool) -> None:
        length = base.__len__(value)
        self._parts.append(length)
        is_long = length > _SHORT
        items = dict.values(value) if base is dict else base.__iter__(value)
        for item in itertools.islice(items, _FIRST_ITEMS if is_long or is_data else None):
            self._add(item, depth + 1, is_data=is_data or is_long)
        if is_long and length <= _MOST_PATHS and base in (list, tuple) and _is_path(value[0]):
            self.texts.update(dict.fromkeys(map(str, filter(_is_path, value))))

    def _object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind is types.MethodType:
            self._add(value.__self__, depth)
        for function in own_functions_of(value):
            if self._new(function):
                self._function(function, depth)
        if issubclass(
            kind, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType
        ):
            self._parts.append(value.__qualname__)
        elif kind is types.ModuleType and not is_own_module(value):
            self._parts.append(value.__name__)
        elif attributes := _attributes(value):
            if self._new(value):
                for attribute in attributes[:_MOST_PARTS]:
                    self._add(attribute, depth + 1)
        elif not depth and package_of(kind) != "numpy":
            # Nothing tells its size, so only this very object is alike, or any random generator.
            self._parts.append(id(value))
        # Settings, as in `CFG.rows`.
        owner = value if issubclass(kind, type) else kind
        if package_of(owner) == self._namespace.get("__name__") and self._new(owner, "settings"):
            for attribute in _attributes(owner):
                self._add(attribute, depth + 1)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        self._code(function.__code__)
        self._add((function.__defaults__, function.__kwdefaults__), depth)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                self._add(cell.cell_contents, depth + 1)
        for name in sorted(global_names(function.__code__)):
            self._variable(name, function.__globals__)

    def _code(self, code: types.CodeType) -> None:
        self._parts += [hash(code.co_code), code.co_names]
        for constant in code.co_consts:
            if type(constant) is types.CodeType:
                self._code(constant)
            else:
                self._add(constant, 0)


def _attributes(value: Any) -> list[Any]:
    """The values in an object's own dictionary. No code of its class runs."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [item for name, item in list(found.items()) if not str(name).startswith("__")]


def _is_pandas_time(kind: type) -> bool:
    return package_of(kind) == "pandas" and kind.__name__ in ("Timestamp", "Timedelta")


def _is_path(value: object) -> bool:
    return type(value) is str or package_of(type(value)) == "pathlib"
