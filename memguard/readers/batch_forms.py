"""The two forms of a batch: a frame, or a matrix of features with its targets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.long_integers import (
    FLOAT64_LIMIT,
    INTEGER_LIMIT,
    bounds_of,
    first_rounded,
    has_fractions,
)
from memguard.readers.parts import Array, Block, arrays_of, frame_of, series_of
from memguard.readers.spool import Rows

_ROWS_WEIGHED = 200
_FLOAT32_LIMIT = 2**24


def row_bytes(frame: pd.DataFrame) -> float:
    some = frame.take(np.arange(0, len(frame), max(len(frame) // _ROWS_WEIGHED, 1)))
    sizes = (
        series_of(values).memory_usage(index=False, deep=True)
        if values.dtype.kind == "O" and not isinstance(values, pd.Categorical)
        else getattr(values.dtype, "itemsize", 4) * len(some)
        for values in arrays_of(some)
    )
    return float(8 + sum(sizes) / max(len(some), 1))


class Frames:
    """Columns of one NumPy dtype travel as one matrix, since the cost of a batch is per array."""

    def __init__(self, model: pd.DataFrame) -> None:
        self.columns = model.columns
        alike: dict[Any, list[int]] = defaultdict(list)
        self._others: dict[int, Any] = {}
        for position, dtype in enumerate(model.dtypes):
            if isinstance(dtype, np.dtype):
                alike[dtype].append(position)
            else:
                self._others[position] = dtype
        self._groups = list(alike.values())

    def pack(self, frame: pd.DataFrame) -> tuple[Rows, float]:
        """The frame's rows, and the bytes of one."""
        arrays = arrays_of(frame)
        matrices = [np.column_stack([arrays[k] for k in group]) for group in self._groups]
        others = [
            arrays[k].codes if isinstance(arrays[k], pd.Categorical) else arrays[k]
            for k in self._others
        ]
        return [frame.index, *matrices, *others], row_bytes(frame)

    def unpack(self, rows: Rows) -> pd.DataFrame:
        index, *parts = rows
        blocks: list[Block] = [
            (np.ascontiguousarray(parts.pop(0).T), group) for group in self._groups
        ]
        for (position, dtype), values in zip(self._others.items(), parts, strict=True):
            if isinstance(dtype, pd.CategoricalDtype):
                values = pd.Categorical.from_codes(values, dtype=dtype)
            blocks.append((values, [position]))
        return frame_of(blocks, index, self.columns)


class Pairs:
    """Features as float32. Targets get the dtype that holds those of every piece."""

    def __init__(
        self, model: pd.DataFrame, target: Any, columns: list[Hashable] | None, source: str
    ) -> None:
        self._flat = not isinstance(target, list)
        self._targets = [target] if self._flat else target
        for label in self._targets:
            if label not in model.columns:
                raise ValueError(f"{source} has no column {label!r} to be the target.")
        chosen = model.columns if columns is None else columns
        self.columns = pd.Index([label for label in chosen if label not in self._targets])
        if self.columns.empty:
            raise ValueError(f"{source} has no column for features beside the target.")
        self._target_dtypes: set[Any] = set()
        # A value of each column that its array's floats would round. It matters only for a column
        # of whole numbers, which isn't known before the last piece.
        self._rounded: dict[Hashable, int] = {}
        self._fractional: set[Hashable] = set()

    def pack(self, frame: pd.DataFrame) -> tuple[Rows, float]:
        arrays = dict(zip(frame.columns, arrays_of(frame), strict=True))
        features = np.empty((len(frame), len(self.columns)), np.float32, order="F")
        for position, label in enumerate(self.columns):
            values = _as_numbers(arrays[label], label)
            features[:, position] = _as_float32(values, label)
            self._note(label, values, np.float32)
        for label in self._targets:
            if arrays[label].dtype.kind in "iuf":
                self._note(label, arrays[label], np.float64)
        try:
            targets = np.column_stack([_as_target(arrays[label]) for label in self._targets])
        except TypeError:
            raise ValueError(
                f"No array holds the targets {self._targets} together. Leave out target= to get"
                " frames."
            ) from None
        self._target_dtypes.add(targets.dtype)
        size = features[0].nbytes + targets[0].nbytes * (8 if targets.dtype == object else 1)
        return [np.ascontiguousarray(features), targets], size

    def check_integers(self) -> None:
        """After the last piece, raise if a column of whole numbers has had any of them rounded."""
        float_targets = np.result_type(*self._target_dtypes).kind == "f"
        for label, number in self._rounded.items():
            if label in self._fractional:
                continue
            if label not in self._targets:
                raise ValueError(
                    f"Column {label!r} has whole numbers that float32 would round, such as"
                    f" {number}. Leave it out with columns=, allow the rounding with"
                    f" dtype={{{label!r}: 'float32'}}, or leave out target= to get frames."
                )
            if float_targets:
                raise ValueError(
                    f"The target {label!r} has whole numbers that floats round, such as {number},"
                    " and nulls or other targets make floats of them. Allow that with"
                    f" dtype={{{label!r}: 'float32'}}, or leave out target= to get frames."
                )

    def _note(self, label: Hashable, values: Array, dtype: Any) -> None:
        if label in self._fractional or values.dtype.kind == "b":
            return
        if has_fractions(values):
            self._fractional.add(label)
        elif label not in self._rounded:
            low, high = bounds_of(values)
            largest = max(low, high, key=abs)
            if dtype is np.float64 and values.dtype == np.float64:  # pandas may have rounded it
                if FLOAT64_LIMIT <= abs(largest) <= INTEGER_LIMIT:
                    self._rounded[label] = int(largest)
            elif (
                abs(largest) > _FLOAT32_LIMIT and (row := first_rounded(values, dtype)) is not None
            ):
                self._rounded[label] = int(values[row])

    def unpack(self, rows: Rows) -> tuple[Array, Array]:
        targets = rows[1].astype(np.result_type(*self._target_dtypes), copy=False)
        return rows[0], targets[:, 0] if self._flat else targets


def _as_numbers(values: Array, label: Hashable) -> Array:
    if values.dtype.kind in "biuf":
        return values
    # Booleans with nulls are objects, and so is a column that has only nulls.
    if pd.api.types.infer_dtype(values) not in ("boolean", "empty", "decimal"):
        raise ValueError(
            f"Column {label!r} is {values.dtype}, and features must be numbers. Choose them"
            " with columns=, or leave out target= to get frames that you encode yourself."
        )
    return series_of(values).to_numpy(np.float64, na_value=np.nan)


def _as_float32(values: Array, label: Hashable) -> Array:
    if not isinstance(values, np.ndarray):
        values = values.to_numpy(np.float64, na_value=np.nan)
    try:
        with np.errstate(over="raise"):
            return values.astype(np.float32)
    except FloatingPointError:
        raise ValueError(
            f"Column {label!r} has a value too large for float32. Leave out target= to get frames."
        ) from None


def _as_target(values: Array) -> Array:
    if isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return np.asarray(values)
    if values.isna().any():
        return values.to_numpy(np.float64, na_value=np.nan)
    return values.to_numpy(values.dtype.numpy_dtype)
