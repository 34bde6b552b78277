"""Reads a sample of an array that stays in a file until it is sliced, such as h5py's or Zarr's."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, Evidence
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.values.tables import is_table

# A smaller slice is read as it is.
_SMALL = 3_000_000
# The library's caches, which don't grow with the slice.
_CACHES = ByteRange(4e6, 0, 40e6)


def _is_stored(value: Any) -> bool:
    kind = type(value)
    if is_table(value) or not all(hasattr(kind, name) for name in ("chunks", "__array__")):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype) and bool(value.shape)


def _slice(call: Call, context: RunContext) -> Any:
    if len(call.args) != 2 or not _is_stored(stored := call.args[0]):
        return PASS
    key = [*(call.args[1] if type(call.args[1]) is tuple else call.args[1:])]
    if not all(part is ... or isinstance(part, slice | int | np.integer) for part in key):
        return PASS
    place = next((n for n, part in enumerate(key) if part is ...), len(key))
    key[place : place + 1] = [slice(None)] * (len(stored.shape) - len(key) + (place < len(key)))
    picked = [range(n)[_real(part)] for n, part in zip(stored.shape, key, strict=True)]
    axes = [axis for axis, part in enumerate(picked) if isinstance(part, range)]
    shape = tuple(len(picked[axis]) for axis in axes)
    size = math.prod(shape) * stored.dtype.itemsize
    if size < _SMALL:
        return PASS
    first = picked[axes[0]]
    picked[axes[0]] = first[: context.scale.rows(len(first), size / len(first))]
    fewer = tuple(slice(p.start, p.stop, p.step) if isinstance(p, range) else p for p in picked)
    return SizeOverride(
        lambda: stored[fewer], shape, working=_CACHES, basis="its shape", evidence=Evidence.FILE
    )


def _real(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*map(at_full_size, (part.start, part.stop, part.step)))
    return at_full_size(part)


def _convert(call: Call, context: RunContext) -> Any:
    """`np.array(stored)` reads all of it, and copies no further unless the dtype changes."""
    if not (call.args and _is_stored(call.args[0])):
        return PASS
    whole = context.call(call.site, operator.getitem, call.args[0], ())
    keeps = call.library == "numpy" and len(call.args) == 1 and not call.kwargs
    return whole if keeps else context.measure(replace(call, args=(whole, *call.args[1:])))


RULES: Rules = [
    ("*", "__getitem__ getitem", _slice),
    ("numpy pandas", "array asarray DataFrame", _convert),
]
