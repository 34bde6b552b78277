"""Finds the adapters in ``memguard.libraries``, each of which knows one library.

The rest of memguard never imports an adapter. It asks here for a part, such as ``rules``, and gets
that module from each adapter whose library is loaded. docs/contributing.md describes the parts.
"""

from __future__ import annotations

import functools
import glob
import importlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

Part = Literal[
    "values", "rules", "files", "rewrites", "guard", "forecast", "usage", "feed", "sandbox",
    "allowlist", "saving",
]  # fmt: skip

# Each adapter's folder, and the modules that make it needed. Rules are tried in this order.
ADAPTERS: dict[str, tuple[str, ...]] = {
    "numpy": ("numpy",),
    "arrow": ("pyarrow",),
    # Some of its rules serve NumPy's and Python's own ways of finding distinct values.
    "pandas": ("pandas", "numpy"),
    "sklearn": ("sklearn", "scipy"),
    "scipy": ("scipy",),
    "boosters": ("lightgbm", "xgboost"),
    "datasets": ("datasets",),
    "polars": ("polars",),
    "spacy": ("spacy", "thinc"),
    # Before PyTorch, since their models may be its modules too.
    "keras": ("keras",),
    "transformers": ("transformers",),
    "torch": ("torch",),
    "catboost": ("catboost",),
    "duckdb": ("duckdb",),
    "matplotlib": ("matplotlib",),
    "pillow": ("PIL",),
    "xarray": ("xarray",),
    "dask": ("dask", "distributed", "memguard.libraries.dask.block"),
    "ray": ("ray", "modin"),
}
# Libraries without an adapter that are known not to survive a fork, which saves trying one.
_WAIT_FOR_THREADS = ("jax", "jaxlib", "onnxruntime", "tensorflow")
# A smaller block isn't worth a file.
SMALLEST_SPILLED = 2**16
_PACKAGE = "memguard.libraries"
_FOLDER = os.path.join(os.path.dirname(__file__), "libraries")


@dataclass(frozen=True)
class Traits:
    """What is true of a whole library. An adapter's ``__init__`` may set ``TRAITS``."""

    # False if it waits for threads that a fork doesn't have.
    survives_fork: bool = True
    # Its objects' own pickling code only reads, and copies little beyond their arrays.
    pickling_only_reads: bool = False
    # tracemalloc, Arrow or a rule counts its allocations, so resident memory needn't be read.
    memory_is_visible: bool = False
    # Its work is done in native code, where the guard may be unable to interrupt it.
    is_compiled: bool = False
    # Why no call of it is rehearsed, unless a rule makes the call. It may have `{library}`.
    out_of_reach: str = ""
    # Its shared libraries whose large blocks may be spilled, as patterns in which `{folder}` is the
    # package's. None of them may hold the GIL while it waits for threads that allocate.
    spills: tuple[str, ...] = ()


def loaded(part: Part, also: Collection[str] = ()) -> list[Any]:
    """That part of each adapter whose library is imported, or is named in ``also``."""
    needed = (
        folder
        for folder in _folders_with(part)
        if any(module in sys.modules or module in also for module in ADAPTERS[folder])
    )
    return [_part(folder, part) for folder in needed]


def every(part: Part) -> list[Any]:
    """That part of each adapter that has it. Importing it must not import the library."""
    return [_part(folder, part) for folder in _folders_with(part)]


def listed(part: Part, name: str) -> list[Any]:
    """The items of the list with this name, in that part of every adapter."""
    return [item for module in every(part) for item in getattr(module, name, ())]


def of_package(package: str, part: Part) -> Any:
    """That part of the adapter for a top-level package; None if there is none."""
    folder = _folder_of(package)
    return folder and _part(folder, part)


@functools.lru_cache(maxsize=256)
def traits_of(package: str) -> Traits:
    folder = _folder_of(package)
    adapter = importlib.import_module(f"{_PACKAGE}.{folder}") if folder else None
    return getattr(adapter, "TRAITS", Traits(survives_fork=package not in _WAIT_FOR_THREADS))


def spilled_libraries() -> list[str]:
    """Patterns for the paths of the shared libraries that may be spilled, of loaded packages."""
    patterns = []
    for package in dict.fromkeys(module for modules in ADAPTERS.values() for module in modules):
        if path := getattr(sys.modules.get(package), "__file__", None):
            folder = glob.escape(os.path.dirname(path))
            patterns += [each.format(folder=folder) for each in traits_of(package).spills]
    return patterns


def _folder_of(package: str) -> str | None:
    if package in ADAPTERS:
        return package if package in ADAPTERS[package] else None
    return next((folder for folder, modules in ADAPTERS.items() if package in modules), None)


@functools.cache
def _folders_with(part: Part) -> list[str]:
    return [name for name in ADAPTERS if os.path.exists(os.path.join(_FOLDER, name, f"{part}.py"))]


@functools.cache
def _part(folder: str, part: Part) -> Any:
    exists = folder in _folders_with(part)
    return importlib.import_module(f"{_PACKAGE}.{folder}.{part}") if exists else None
