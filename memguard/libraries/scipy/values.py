"""SciPy's sparse matrices as tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.values.table_types import TableType
from memguard.values.tables import Array

_PARTS = ("data", "indices", "indptr", "row", "col")
# These formats give some of their rows without being converted.
_INDEXED_FORMATS = ("csr", "csc", "lil")
_ENTRIES_AT_ONCE = 1 << 20


class SparseMatrix(TableType):
    """A sparse matrix or array of any format."""

    is_sparse = True

    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        return _take_sparse(value, positions)

    def nbytes(self, value: Any) -> int:
        held = (getattr(value, part, None) for part in _PARTS)
        return sum(part.nbytes for part in held if isinstance(part, np.ndarray))

    def copies_all_to_take(self, value: Any) -> bool:
        return value.format not in (*_INDEXED_FORMATS, "coo")


def table_type(kind: type) -> TableType | None:
    is_sparse = str(kind.__module__).startswith("scipy.sparse") and hasattr(kind, "nnz")
    return SparseMatrix() if is_sparse else None


def _take_sparse(matrix: Any, positions: Array) -> Any:
    if matrix.format in _INDEXED_FORMATS:
        return matrix[positions]
    if matrix.format != "coo" or matrix.nnz <= _ENTRIES_AT_ONCE:
        return matrix.tocsr()[positions].asformat(matrix.format)
    rows, places = np.unique(positions, return_inverse=True)
    starts = range(0, matrix.nnz, _ENTRIES_AT_ONCE)
    found = (np.isin(matrix.row[start : start + _ENTRIES_AT_ONCE], rows) for start in starts)
    kept = np.concatenate([s + np.flatnonzero(f) for s, f in zip(starts, found, strict=True)])
    entries = matrix.data[kept], (np.searchsorted(rows, matrix.row[kept]), matrix.col[kept])
    return type(matrix)(entries, shape=(len(rows), matrix.shape[1])).tocsr()[places].tocoo()
