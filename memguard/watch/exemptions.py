"""The calls that run with the address-space limit lifted.

Some reserve far more than they use, some hand the limit on to another program, and some crash when
an allocation fails. The watcher goes on measuring and signalling during all of them.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

from memguard.watch.clamp import Clamp
from memguard.watch.patches import Patches

# Each is a module, a path of attributes in it, and the names to exempt there.
_CALLS = (
    ("os", "", ("system", "posix_spawn", "posix_spawnp")),
    ("_posixsubprocess", "", ("fork_exec",)),
    ("subprocess", "", ("_fork_exec",)),
    # Private mappings of files count as data, though their pages can be dropped.
    ("torch", "UntypedStorage", ("from_file",)),
    ("torch", "_C", ("_cuda_init",)),
)
# Loading native code: OpenBLAS, CUDA and others reserve their arenas then, and hang if they can't.
_LOADERS = (("_imp", ("create_dynamic", "exec_dynamic")), ("ctypes", ("_dlopen",)))


def exempt_loaders(patches: Patches, clamp: Clamp, on_load: Callable[[], None]) -> None:
    for module, names in _LOADERS:
        for name in names:
            patches.wrap(
                sys.modules.get(module), name, functools.partial(clamp.exempt, after=on_load)
            )


def exempt_calls(patches: Patches, clamp: Clamp) -> None:
    """Exempt what is loaded by now. Calling this again picks up what was imported since."""
    for module, path, names in _CALLS:
        owner = sys.modules.get(module)
        for name in names:
            patches.wrap(vars(owner).get(path) if owner and path else owner, name, clamp.exempt)
    for name in ("getrlimit", "setrlimit"):
        patches.wrap(sys.modules.get("resource"), name, clamp.at_own_limit)
    _exempt_lightgbm(patches, clamp)
    patches.wrap(mmap, "mmap", lambda original: _mapping_class(original, clamp))


def uses_a_gpu() -> bool:
    """GPU drivers reserve address space at any time, and what they leave unfilled is no threat."""
    users = ("torch", "tensorflow", "jax", "cupy", "cudf")
    return any(name in sys.modules for name in users) and os.path.exists("/dev/nvidiactl")


def _exempt_lightgbm(patches: Patches, clamp: Clamp) -> None:
    """LightGBM calls its C functions as attributes of one library object, which caches them."""

    def exempt(library: Any, name: str) -> None:
        # These two are given types, which only the real functions take.
        if name.startswith("LGBM_") and not name.endswith(("LastError", "Callback")):
            patches.wrap(library, name, clamp.exempt)

    def on_first_use(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def look_up(library: Any, name: str) -> Any:
            found = original(library, name)
            exempt(library, name)
            return vars(library).get(name, found)

        return look_up

    patches.wrap(ctypes.CDLL, "__getattr__", on_first_use)
    loaded = getattr(sys.modules.get("lightgbm.basic"), "_LIB", None)
    for name in list(getattr(loaded, "__dict__", ())):
        exempt(loaded, name)


def _mapping_class(original: type, clamp: Clamp) -> type:
    """Stands in for ``mmap.mmap``: it makes plain mappings, and counts them as its instances."""
    create = clamp.exempt(original.__new__)

    class Likeness(type):
        def __new__(cls, name: str, bases: tuple[type, ...], *args: Any, **kwargs: Any) -> Any:
            # A class that the cell derives from the stand-in outlives the run.
            if any(isinstance(base, Likeness) for base in bases):
                bases = tuple(original if isinstance(base, Likeness) else base for base in bases)
                return type(name, bases, *args, **kwargs)
            return super().__new__(cls, name, bases, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original)

    class Mapping(original, metaclass=Likeness):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return create(original if cls is Mapping else cls, *args, **kwargs)

    # Pickle finds a class by its names.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Mapping, name, getattr(original, name))
    return Mapping
