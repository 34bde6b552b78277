"""NumPy's arrays as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.values.table_types import TableType
from memguard.values.tables import Array, take_along


class NumpyArray(TableType):
    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        return take_along(value, {0: positions})

    def arrays(self, value: Any) -> Iterator[Array]:
        yield value


def table_type(kind: type) -> TableType | None:
    return NumpyArray() if issubclass(kind, np.ndarray) else None
