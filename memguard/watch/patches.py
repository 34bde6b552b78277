"""Attributes that are replaced for the length of a run."""

from __future__ import annotations

import functools
import itertools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from memguard.watch import frames

_INHERITED = object()


class _StandIn(functools.partial[Any]):
    """Takes the place of a module's function. Code may keep it, and pickle it after the run."""

    __wrapped__: Any
    _place: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._place,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        # Making the wrappers afresh would be most of what a short run costs.
        self._earlier: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        self._older_modules = 0
        self._references = 0

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace ``owner.name`` with ``wrapper`` of it, if it exists and isn't replaced yet.

        A replacement serves again in later runs, so one attribute always takes the same wrapper.
        """
        key = id(owner), name
        if owner is None or key in self._made or not hasattr(owner, name):
            return
        current, original = getattr(owner, name), vars(owner).get(name, _INHERITED)
        _, wrapped, replacement = self._earlier.get(key, (None, _INHERITED, None))
        if wrapped is not current:
            replacement = wrapper(current)
            if isinstance(owner, type) and isinstance(original, staticmethod):
                replacement = staticmethod(replacement)
            if isinstance(owner, ModuleType) and isinstance(replacement, FunctionType):
                replacement = _StandIn(replacement)
                functools.update_wrapper(replacement, current, updated=())
                replacement._place = f"{owner.__name__}:{name}"
            self._earlier[key] = owner, current, replacement
        if not self._made:
            self._older_modules = len(sys.modules)
        with suppress(TypeError, AttributeError):  # The class is immutable.
            setattr(owner, name, replacement)
            self._made[key] = owner, original, replacement

    def count_references(self) -> None:
        """Call before the run's code: if the count is the same after it, nothing was copied."""
        self._references = self._count()

    def undo(self) -> None:
        """Put everything back, except what the cell has itself replaced since."""
        while self._made:
            (_, name), (owner, original, replacement) = self._made.popitem()
            if (found := vars(owner).get(name)) is not replacement:
                # It may have put back what it saved in an earlier run, as `mock.patch` does.
                if type(found) is _StandIn:
                    setattr(owner, name, found.__wrapped__)
            elif original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def take_back_copies(self) -> None:
        """``from mmap import mmap``, in the cell or a module that it imported, bound a wrapper."""
        if len(sys.modules) == self._older_modules and self._count() == self._references:
            return
        originals = {
            id(replacement): original
            for owner, original, replacement in self._made.values()
            if isinstance(owner, ModuleType) and original is not _INHERITED
        }
        for names in self._namespaces() if originals else ():
            with suppress(RuntimeError):  # Another thread is importing into it.
                if not originals.keys().isdisjoint(map(id, names.values())):
                    copies = [name for name, value in names.items() if id(value) in originals]
                    names.update({name: originals[id(names[name])] for name in copies})

    def _count(self) -> int:
        return sum(sys.getrefcount(made[2]) for made in self._made.values())

    def _namespaces(self) -> list[dict[str, Any]]:
        """Those of the running code and of the modules that are new."""
        found = [f.f_globals for f in frames.stack(sys._getframe()) if frames.is_users(f)]
        modules = [sys.modules.get("__main__")]
        if len(sys.modules) > self._older_modules:
            modules += itertools.islice(sys.modules.copy().values(), self._older_modules, None)
        # Any ordinary look at a lazy module would load it.
        look = ModuleType.__getattribute__
        found += [look(m, "__dict__") for m in modules if issubclass(type(m), ModuleType)]
        return list({id(names): names for names in found}.values())
