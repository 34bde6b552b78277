"""Forecast a notebook cell's peak RAM, stop it before the kernel dies, and rewrite it to fit.

The names in ``__all__`` are the public interface; every submodule is private. They are imported on
first use, so that ``import memguard`` changes nothing and loads neither pandas nor pyarrow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memguard.errors import MemoryLimitError
    from memguard.forecasting import forecast
    from memguard.host import budget
    from memguard.libraries.dask.block import on_dask
    from memguard.libraries.ray.stages import stages
    from memguard.notebook import dashboard, load_ipython_extension, unload_ipython_extension
    from memguard.readers import batches, chunks, read_csv, read_many, read_parquet, shrink
    from memguard.records import Budget, Fix, Forecast, Report, Stage, Step
    from memguard.run import guard, last_report, spill

__all__ = [
    "Budget",
    "Fix",
    "Forecast",
    "MemoryLimitError",
    "Report",
    "Stage",
    "Step",
    "batches",
    "budget",
    "chunks",
    "dashboard",
    "forecast",
    "guard",
    "last_report",
    "load_ipython_extension",
    "on_dask",
    "read_csv",
    "read_many",
    "read_parquet",
    "shrink",
    "spill",
    "stages",
    "unload_ipython_extension",
]

_HOMES = {
    "libraries.ray.stages": ("stages",),
    "errors": ("MemoryLimitError",),
    "forecasting": ("forecast",),
    "host": ("budget",),
    "libraries.dask.block": ("on_dask",),
    "readers": ("batches", "chunks", "read_csv", "read_many", "read_parquet", "shrink"),
    "notebook": ("dashboard", "load_ipython_extension", "unload_ipython_extension"),
    "records": ("Budget", "Fix", "Forecast", "Report", "Stage", "Step"),
    "run": ("guard", "last_report", "spill"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"memguard.{module}"), name)
            return value
    raise AttributeError(f"module 'memguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
