"""Telling, just before a statement runs, whether all the code that it can reach is listed.

What listed code makes of listed values is listed too. So it is enough to follow the names that the
statement mentions, through the user's own functions, classes and containers. No user code is run.
"""

from __future__ import annotations

import builtins
import gc
import itertools
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from memguard.values.holdings.blocks import numpy_array_type
from memguard.watch import allowlist, bytecode, classes, frames
from memguard.watch.shared_state import Refusable

_SCALARS = frozenset(
    map(id, (type(None), bool, int, float, complex, str, bytes, bytearray, range, slice))
)
_MOST_VALUES = 400
# A longer container is judged by this many items at its start, and a list by its last one too.
_MOST_ITEMS, _SAMPLE = 32, 4
# Where NumPy keeps what it offers at the top. Any other part of a package counts as a name.
_INNER_PACKAGES = {"_core", "core", "lib"}
# The C halves of listed modules, where they have other names.
_ALIASES = {"posix": "os", "genericpath": "posixpath", "sre": "re"}


class Statement(NamedTuple):
    """What the guard has found out about a statement before it runs."""

    refusable: Refusable = Refusable.NO
    # What it may reserve and never fill.
    slack: int = 0
    # Whether it could catch the error of a refused allocation.
    catches: bool = False
    # The NumPy arrays that it reaches.
    arrays: tuple[Any, ...] = ()


def examine(code: CodeType, variables: Mapping[str, Any]) -> Statement:
    walk = _NameWalk()
    walk.code(code, variables)
    walk.finish()
    return Statement(walk.refusable(), walk.slack(), walk.catches, tuple(walk.arrays))


class _NameWalk:
    """Follows a statement's names to all the code and values that it can reach."""

    def __init__(self) -> None:
        self.catches = False
        self.arrays: list[Any] = []
        self._listed = True
        self._packages: set[str] = set()
        self._names: set[str] = set()
        self._own_modules: list[ModuleType] = []
        self._queue: deque[Any] = deque()
        # The values are kept, so that no two of them have one id.
        self._seen: dict[int, Any] = {}

    def code(self, code: CodeType, variables: Mapping[str, Any]) -> None:
        found = bytecode.mentions(code)
        self.catches |= found.catches
        self._names |= found.names
        self._listed &= not found.awaits and found.with_arguments.isdisjoint(allowlist.SIZED_READS)
        for name in found.variables:
            if name in variables:
                self._add([variables[name]])
            elif name in allowlist.OTHER_BUILTINS:
                self._listed = False
            elif type(value := vars(builtins).get(name)) is not type:
                self._add([value])
        for module in found.imports:
            if module in sys.modules:
                self._add([sys.modules[module]])
            else:
                self._use(module)

    def finish(self) -> None:
        while self._queue and len(self._seen) <= _MOST_VALUES:
            self._visit(self._queue.popleft())
            if not self._queue:
                for members in map(classes.members, self._own_modules):
                    self._add(members[name] for name in self._names if name in members)
        self._listed &= not self._queue

    def refusable(self) -> Refusable:
        names, packages = self._names, self._packages
        if not self._listed or not names.isdisjoint(allowlist.RESERVING):
            return Refusable.NO
        if packages & allowlist.GPU_USERS and os.path.exists("/dev/nvidiactl"):
            return Refusable.NO
        found = (allowlist.refusable(package, names) for package in packages)
        return min(found, default=Refusable.AT_ANY_LIMIT)

    def slack(self) -> int:
        uses_blas = "numpy" in self._packages and not self._names.isdisjoint(allowlist.BLAS)
        return allowlist.BLAS_BUFFER * ((os.cpu_count() or 1) + 1) if uses_blas else 0

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(type(value)) not in _SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append(value)

    def _use(self, module: object) -> str:
        """Note that code of this module may run. Returns its package."""
        package, *parts = str(module).split(".")
        package = package.lstrip("_")
        package = _ALIASES.get(package, package)
        if package in allowlist.LIBRARIES:
            self._packages.add(package)
            self._names.update(set(parts[:1]) - _INNER_PACKAGES)
        else:
            self._listed = False
        return package

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType and frames.is_users_file(value.__code__.co_filename):
            self.code(value.__code__, value.__globals__)
            self._add([value.__closure__, value.__defaults__, value.__kwdefaults__])
        elif kind is FunctionType and vars(value).get("__wrapped__") is builtins.open:
            self._use("io")  # IPython's own `open`.
        elif kind is FunctionType:
            self._use(value.__globals__.get("__name__"))
            self._names.add(value.__name__)
            self._add([vars(value).get("__wrapped__")])
        elif kind is BuiltinFunctionType:
            self._names.add(value.__name__)
            if type(value.__self__) is not ModuleType and value.__self__ is not None:
                self._add([value.__self__])
                self._listed &= value.__name__ not in allowlist.SIZED_READS
            else:
                is_builtin = self._use(value.__module__) == "builtins"
                self._listed &= not (is_builtin and value.__name__ in allowlist.OTHER_BUILTINS)
        elif issubclass(kind, ModuleType):
            if frames.is_users_module(name := classes.members(value).get("__name__")):
                self._own_modules.append(value)
            else:
                self._use(name)
        elif issubclass(kind, type):
            self._names.add(classes.name(value))
            self._class(value)
        elif kind is not CodeType:
            self._class(kind)
            self._add(self._contents(value))

    def _class(self, kind: type) -> None:
        module = classes.module(kind)
        if frames.is_users_module(module):
            members = classes.members(kind)
            self.catches |= "__exit__" in members
            for base in classes.bases(kind)[1:]:
                self._class(base)
            # What `dataclass` and the like note on a class is not code that runs.
            self._add(v for k, v in members.items() if k[:2] != "__" or type(v) is FunctionType)
        elif self._use(module) == "builtins":
            # PyO3 and C extensions leave their classes in this module unless they name another.
            self._listed &= classes.is_pythons_own(kind)

    def _contents(self, value: Any) -> Iterable[Any]:
        """What an object holds, where that could be other code than its class's own."""
        kind, array = type(value), numpy_array_type()
        for container in (list, tuple, set, frozenset, deque, OrderedDict, dict):
            if issubclass(kind, container):
                return _items(value, container)
        if kind is array:
            self.arrays.append(value)
            return value.flat[:_SAMPLE] if value.dtype.kind == "O" else ()
        package = str(classes.module(kind)).partition(".")[0].lstrip("_")
        if package == "numpy" and callable(value):
            self._use(getattr(value, "__module__", package))
            self._names.add(getattr(value, "__name__", ""))
        elif package in allowlist.PYTHON or frames.is_users_module(classes.module(kind)):
            return gc.get_referents(value)
        return ()


def _items(value: Any, container: Any) -> list[Any]:
    size = container.__len__(value)
    count = size if size <= _MOST_ITEMS else _SAMPLE
    found = list(itertools.islice(container.__iter__(value), count))
    if issubclass(container, dict):
        found += itertools.islice(dict.values(value), count)
    elif container is list and size:
        found.append(list.__getitem__(value, -1))
    return found
