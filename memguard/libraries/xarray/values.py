"""xarray's ``DataArray`` and ``Dataset`` as tables, whose rows are their first dimension."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.libraries.xarray import compat
from memguard.values.table_types import TableType
from memguard.values.tables import Array, arrays_in


class LabelledArrays(TableType):
    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.sizes[name] for name in _dimensions(value))

    def take_rows(self, value: Any, positions: Array) -> Any:
        return value.isel({_dimensions(value)[0]: positions})

    def arrays(self, value: Any) -> Iterator[Array]:
        for variable in _variables(value):
            if isinstance(data := compat.stored_data(variable), np.ndarray):
                yield data
        for index in value.indexes.values():
            yield from arrays_in(index)


def table_type(kind: type) -> TableType | None:
    xarray = sys.modules["xarray"]
    return LabelledArrays() if issubclass(kind, xarray.DataArray | xarray.Dataset) else None


def _is_dataset(value: Any) -> bool:
    return hasattr(type(value), "data_vars")


def _variables(value: Any) -> list[Any]:
    if _is_dataset(value):
        return list(value.variables.values())
    return [value.variable, *value.coords.variables.values()]


def _dimensions(value: Any) -> list[Any]:
    """A dataset has those of its first variable with the most, which a sample of it has too."""
    if not _is_dataset(value):
        return list(value.dims)
    return list(max((variable.dims for variable in _variables(value)), key=len, default=()))
