"""Pickles variables for a spawned child, without running unknown code or copying much.

Pickling happens in the kernel, and calls an object's own ``__reduce__`` or ``__getstate__``. So
an object is sent only if its class has none, or has one from a library that is known to only read.
"""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from memguard import adapters
from memguard.cells.functions import global_names, is_own, is_own_module, source_of
from memguard.rehearsal.sampling.variables import grouping_of, regroup
from memguard.values.table_types import Unsendable
from memguard.values.tables import library_of, table_type
from memguard.words import names

_PROTOCOL = 5
# The pickler keeps a note of each, and the child makes each anew.
_MOST_OBJECTS = 600_000
_MOST_MODULES = 100
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
_KNOWN = names(
    "abc array builtins collections copyreg dataclasses datetime decimal enum fractions functools "
    "logging operator pathlib random re types typing uuid weakref zoneinfo dateutil pytz"
)
_HEAP_TYPE = 1 << 9
_SIMPLE = frozenset({int, float, bool, type(None)})
_BUFFERS = frozenset({str, bytes, bytearray})
_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__dict__")


class _Capped(io.BytesIO):
    """A buffer that raises ``Unsendable`` instead of growing past a size."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def make_room(self, size: int) -> None:
        if self.tell() + size > self._most:
            raise Unsendable("too much data")

    def write(self, data: Any, /) -> int:
        self.make_room(memoryview(data).nbytes)
        return super().write(data)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value after another, within ``most`` bytes in all. They may share parts.

    ``samples`` has, by a large value's id, the number of its sample or why that can't be sent.
    The functions of ``namespace`` are sent without their globals, which gather in ``wanted``.
    The user's own modules are sent empty, and gather in ``modules``.
    After an ``Unsendable`` the packer is of no more use.
    """

    def __init__(
        self, namespace: dict[str, Any], samples: Mapping[int, int | str], most: int
    ) -> None:
        self._file = _Capped(most)
        super().__init__(self._file, _PROTOCOL)
        self._namespace, self._samples = namespace, samples
        self._objects = 0
        self._vetted: set[type] = set()
        self._sources: dict[str, str] = {}
        self.wanted: set[str] = set()
        self.modules: dict[str, types.ModuleType] = {}

    def add(self, value: Any) -> Packer:
        try:
            self.dump(value)
        except Unsendable:
            raise
        except Exception as error:
            raise Unsendable("something that can't be pickled") from error
        return self

    def note_module(self, module: Any) -> bool:
        """Add a module to ``modules`` if it is the user's own, and say whether it is."""
        if not is_own_module(module) or self._is_namespace(vars(module)):
            return False
        if module.__name__ not in self.modules and len(self.modules) >= _MOST_MODULES:
            raise Unsendable("too many of your own modules")
        self.modules[module.__name__] = module
        return True

    def data(self) -> bytes:
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | str | None:
        kind = type(value)
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise Unsendable("too many objects")
        if kind in _SIMPLE:
            return None
        if kind in _BUFFERS:
            self._file.make_room(len(value))
            return None
        if kind is dict and self._is_namespace(value):
            return "namespace"
        if isinstance(sample := self._samples.get(id(value)), str):
            raise Unsendable(sample)
        return sample

    def _is_namespace(self, scope: dict[Any, Any]) -> bool:
        """A guarded block's namespace is a copy of its module's, with its locals added."""
        name = scope.get("__name__")
        alike = type(name) is str and name == self._namespace.get("__name__")
        return scope is self._namespace or (alike and "__builtins__" in scope)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            self.note_module(value)
            return importlib.import_module, (value.__name__,)
        if kind not in self._vetted:
            if not self._only_reads(kind):
                raise Unsendable(f"a `{kind.__name__}`")
            self._vetted.add(kind)
        if kind.__name__ == "_lru_cache_wrapper" and is_own(value.__wrapped__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is memoryview:
            self._file.make_room(value.nbytes)
        if table := table_type(value):
            self._file.make_room(table.nbytes(value))
            own = table.for_pickling(value)
            return NotImplemented if own is value else own.__reduce_ex__(_PROTOCOL)
        if grouping := grouping_of(value):
            return regroup, grouping
        if check := getattr(
            adapters.of_package(library_of(value), "values"), "check_sendable", None
        ):
            check(value)
        return NotImplemented

    def _only_reads(self, kind: type) -> bool:
        if "cython_function" in kind.__name__:
            return True  # It is pickled as its name.
        if kind in self.dispatch_table:
            return _is_known(kind, None)
        owners = (
            next(((base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)), None)
            for name in _PICKLING
        )
        return all(_is_known(*owner) for owner in owners if owner)

    def _class(self, kind: type) -> Any:
        """A class of the user's module is sent as it is now, which its file may not say."""
        home = sys.modules.get(kind.__module__)
        if (
            not self.note_module(home)
            or kind.__module__ in cloudpickle.list_registry_pickle_by_value()
        ):
            return super().reducer_override(kind)
        cloudpickle.register_pickle_by_value(home)
        try:
            return super().reducer_override(kind)
        finally:
            cloudpickle.unregister_pickle_by_value(home)

    def _function(self, function: types.FunctionType) -> Any:
        """The user's function keeps its source, and gets the child's own namespace or module."""
        scope, code = function.__globals__, function.__code__
        home: Any = sys.modules.get(scope.get("__name__", ""))
        if self._is_namespace(scope):
            home = scope
            self.wanted |= global_names(code)
        elif getattr(home, "__dict__", None) is not scope:
            return super().reducer_override(function)
        elif not self.note_module(home) and super().reducer_override(function) is NotImplemented:
            return NotImplemented
        # It may import one of the user's modules when it runs.
        for name in global_names(code) if is_own(function) else ():
            self.note_module(sys.modules.get(name))
        if is_own(function) and code.co_filename not in self._sources:
            self._sources[code.co_filename] = source_of(function)
        cells = {}
        for place, cell in enumerate(function.__closure__ or ()):
            if cell != types.CellType():
                cells[place] = cell.cell_contents
        state = {name: getattr(function, name) for name in _FUNCTION_STATE}, cells
        arguments = (code, home, function.__name__, self._sources.get(code.co_filename, ""))
        return _new_function, arguments, state, None, None, _fill_function


def _is_known(owner: type, method: Any) -> bool:
    """Whether a pickling method is a known library's. Native classes may claim to be builtins."""
    module = method.__module__ if type(method) is types.FunctionType else owner.__module__
    if module == "builtins":
        return not owner.__flags__ & _HEAP_TYPE
    package = str(module).partition(".")[0].lstrip("_")
    return package in _KNOWN or adapters.traits_of(package).pickling_only_reads


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_function(code: types.CodeType, home: Any, name: str, source: str) -> types.FunctionType:
    if source:
        lines = source.splitlines(keepends=True)
        linecache.cache[code.co_filename] = (len(source), None, lines, code.co_filename)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, home if type(home) is dict else vars(home), name, None, cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for place, value in state[1].items():
        function.__closure__[place].cell_contents = value


class Unpacker(pickle.Unpickler):
    """Gives the values of one ``Packer``, in their order."""

    def __init__(
        self, data: bytes, namespace: dict[str, Any], sample: Callable[[int], Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace, self._sample = namespace, sample

    def persistent_load(self, name: int | str) -> Any:
        return self._sample(name) if isinstance(name, int) else self._namespace
