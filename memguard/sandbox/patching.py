"""Replace functions in the child. Nothing is ever put back: the child is thrown away."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Py_TPFLAGS_IMMUTABLETYPE, which native classes have.
_IMMUTABLE = 1 << 8
# What was replaced stays alive, so that no finalizer runs.
_replaced: list[object] = []
_waiting: dict[str, list[Callable[[Any], None]]] = {}


def nothing(*_: object, **__: object) -> None:
    return None


def loaded(module: str, name: str) -> Any:
    """An attribute of a module that is already imported, else None."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def replace(owner: object, **attributes: object) -> None:
    """Set attributes of a module, class or object, unless it is None because it isn't loaded."""
    if owner is not None:
        for name, value in attributes.items():
            _replaced.append(getattr(owner, name, None))
            if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
                gc.get_referents(vars(owner))[0][name] = value
                ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
            else:
                setattr(owner, name, value)


def when_imported(name: str, patch: Callable[[Any], None], *, required: bool = False) -> None:
    """Patch a module now if it is loaded, or else when the work imports it.

    A patch that doesn't suit the library's version is skipped, unless it is ``required``: then the
    import fails.
    """
    if not required:
        patch = functools.partial(_if_it_suits, patch)
    if module := sys.modules.get(name):
        patch(module)
        return
    if _PatchOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _PatchOnImport)
    _waiting.setdefault(name, []).append(patch)


def _if_it_suits(patch: Callable[[Any], None], module: ModuleType) -> None:
    with contextlib.suppress(AttributeError):
        patch(module)


class _PatchOnImport:
    """An import hook that applies the waiting patches."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None, /) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in _waiting[name]:
                patch(module)

        replace(spec.loader, exec_module=execute_and_patch)
        return spec
