"""A rehearsal in the user's own process: on copies, and with only the calls known to be pure."""

from __future__ import annotations

import contextlib
import copy
import random
import tracemalloc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.host import pages
from memguard.rehearsal.anatomy import (
    ARROW,
    arrays_in,
    is_polars,
    is_table,
    library_of,
    shallow_bytes,
)
from memguard.rehearsal.cell import Cell
from memguard.rehearsal.findings import Findings, Sizing
from memguard.rehearsal.look import Look
from memguard.rehearsal.runs.director import Attempt, direct
from memguard.rehearsal.runs.performance import Performance
from memguard.rehearsal.stage import Direction
from memguard.rehearsal.words import names

# Nothing caps the memory here, so the samples are smaller: all pairs of their rows must be cheap.
_FACTOR = 1 / 8
_MOST_ITEMS = 20_000
_UNCHANGING = (
    type(None), int, float, complex, str, bytes, range, slice, type, types.ModuleType,
    types.FunctionType, types.BuiltinFunctionType, np.generic, np.dtype, np.ufunc, *ARROW,
)  # fmt: skip
_VALUE_LIBRARIES = names("datetime decimal fractions pathlib re enum")
_COPYABLE_LIBRARIES = names("numpy pandas scipy sklearn random")


class _Uncopyable(Exception):
    pass


def rehearse_in_process(
    cell: Cell, namespace: dict[str, Any], look: Look, *, seconds: float, memory: int
) -> Findings:
    if tracemalloc.is_tracing():
        return Findings(
            {0: Sizing(unknown="tracemalloc is in use, and a rehearsal would reset it")}
        )

    def attempt(direction: Direction) -> Attempt:
        copies: dict[str, Any] = {"__name__": namespace.get("__name__", "__main__")}
        with _restoring_global_state():
            performance = Performance(cell.text, copies, look, direction)
            models = performance.scale_models(namespace)
            copier = _Copier(performance)
            for name in look.variables:
                try:
                    copies[name] = copier.copy(models.pop(name, namespace[name]))
                except _Uncopyable:
                    performance.missing[name] = (
                        f"`{name}` might be changed, and the rehearsal isn't contained here"
                    )
            del copier
            review = performance.run(lambda *_: None)
        stage = performance.stage
        copies.clear()
        for file in stage.open_files:
            file.close()
        spent = review.seconds
        if spent > direction.seconds:
            return Attempt(stage.log.findings, None, "time", spent)
        return Attempt(stage.log.findings, review, "", spent)

    return direct(
        attempt, Direction(_FACTOR, seconds, memory, pages.resident_spare(), forked=False)
    )


@contextlib.contextmanager
def _restoring_global_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), pa.default_memory_pool()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        pa.set_memory_pool(states[2])


class _Copier:
    """Copies what the cell could change, and refuses what can't be copied without running code."""

    def __init__(self, performance: Performance) -> None:
        self._is_model = performance.stage.extents.knows
        self._copies: dict[int, Any] = {}
        self._items = 0

    def copy(self, value: Any) -> Any:
        if isinstance(value, _UNCHANGING) or library_of(value) in _VALUE_LIBRARIES:
            if isinstance(getattr(value, "__self__", None), list | dict | set | np.ndarray):
                raise _Uncopyable
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, self._new_copy(value))
        return self._copies[id(value)][1]

    def _new_copy(self, value: Any) -> Any:
        if is_polars(value):
            return value if self._is_model(value) else value.clone()
        if is_table(value):
            _require_plain_cells(value)
            if self._is_model(value):
                return value
            if shallow_bytes(value) > 8_000_000:
                raise _Uncopyable
            return np.array(value, order="K") if isinstance(value, np.ndarray) else value.copy()
        if isinstance(value, list | tuple | set | frozenset | dict):
            return self._container(value)
        if library_of(value) == "polars" and type(value).__name__ != "LazyFrame":
            return value
        if library_of(value) in _COPYABLE_LIBRARIES and not isinstance(value, Iterator):
            return self._library_object(value)
        raise _Uncopyable

    def _container(self, value: Any) -> Any:
        self._items += len(value)
        if library_of(value) not in ("builtins", "collections") or self._items > _MOST_ITEMS * 10:
            raise _Uncopyable
        if isinstance(value, dict):
            if getattr(value, "default_factory", None) not in (None, list, int, float, set, dict):
                raise _Uncopyable
            copied = value.copy()
            dict.update(copied, {key: self.copy(item) for key, item in value.items()})
            return copied
        items = [self.copy(item) for item in value]
        if self._is_model(value) and type(value) is list:
            value[:] = items
            return value
        return type(value)(items)

    def _library_object(self, value: Any) -> Any:
        """A generator of random numbers, a dtype or a small model."""
        held = list(getattr(value, "__dict__", {}).values())
        if any(callable(part) and not isinstance(part, type) for part in held):
            raise _Uncopyable
        if sum(shallow_bytes(part) for part in held) > 8_000_000 or hasattr(value, "estimators_"):
            raise _Uncopyable
        try:
            return copy.deepcopy(value)
        except Exception as error:
            raise _Uncopyable from error


def _require_plain_cells(table: Any) -> None:
    """A copy of a table shares the objects in its cells, so they must not be changeable."""
    for part in arrays_in(table):
        if part.dtype == object and part.size < 1_000_000:
            kinds = set(map(type, part.flat))
            safe = (*_UNCHANGING, tuple)
            if not all(
                issubclass(kind, safe)
                or kind.__module__.startswith(("pandas", "datetime", "decimal"))
                for kind in kinds
            ):
                raise _Uncopyable
