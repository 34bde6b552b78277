"""The two forms of a batch: a frame, or a matrix of features with its targets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from memguard.lean.parts import Array, Block, arrays_of, frame_of, series_of
from memguard.lean.spool import Rows

_ROWS_WEIGHED = 200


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

    def pack(self, frame: pd.DataFrame) -> tuple[Rows, float]:
        arrays = dict(zip(frame.columns, arrays_of(frame), strict=True))
        features = np.empty((len(frame), len(self.columns)), np.float32, order="F")
        for position, label in enumerate(self.columns):
            features[:, position] = _as_feature(arrays[label], label)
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

    def unpack(self, rows: Rows) -> tuple[Array, Array]:
        targets = rows[1].astype(np.result_type(*self._target_dtypes), copy=False)
        return rows[0], targets[:, 0] if self._flat else targets


def _as_feature(values: Array, label: Hashable) -> Array:
    if values.dtype.kind not in "biuf":
        # Booleans with nulls are objects, and so is a column that has only nulls.
        if pd.api.types.infer_dtype(values) not in ("boolean", "empty", "decimal"):
            raise ValueError(
                f"Column {label!r} is {values.dtype}, and features must be numbers. Choose them"
                " with columns=, or leave out target= to get frames that you encode yourself."
            )
        values = series_of(values).to_numpy(np.float64, na_value=np.nan)
    elif not isinstance(values, np.ndarray):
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
