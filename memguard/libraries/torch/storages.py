"""Makes blank tensors, and reports every storage to the ledger for as long as it lives."""

from __future__ import annotations

import collections
import gc
import mmap
import types
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from memguard.libraries.torch import compat
from memguard.libraries.torch.values import has_storage
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.measuring.heap import LARGEST_IN_HEAP
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse

# A blank up to this size is ordinary memory, which a library may write to through NumPy.
_WRITABLE_BYTES = 256_000
# The most that the run's tensors really take between them.
_REAL_BYTES = 40_000_000
# A tensor's and a storage's own records.
_RECORD_BYTES = 400
# What a block in the heap comes to, with the gaps that aligned blocks leave between them.
_WITH_GAPS = ByteRange(1.1, 1, 1.5)
_MOST_SEARCHED, _LONGEST_SEARCHED = 20_000, 2_000


class Layout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def on_meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    @property
    def nbytes(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0


def resident(size: float) -> ByteRange:
    """The memory that a block of this size takes."""
    return _WITH_GAPS.times(size) if size <= LARGEST_IN_HEAP else ByteRange.within(size)


class Storages:
    """Knows which storages are counted, and which lack their real values."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._blank: weakref.WeakSet[Any] = weakref.WeakSet()
        self._real_bytes = 0
        # The numbers of rows that tensors and datasets have had.
        self.lengths: set[int] = set()
        # The largest tensor that has been counted since this was last reset.
        self.largest: tuple[int, Layout | None] = (0, None)

    def count(self, tensor: torch.Tensor, *, is_first_write: bool = False) -> None:
        """Count a tensor's storage, if that hasn't been done.

        A first write to a part of it leaves open whether the rest will ever take memory.
        """
        storage = tensor.untyped_storage()
        if storage not in self._counted and (size := storage.nbytes()):
            self.never_count(tensor)
            taken = resident(size + _RECORD_BYTES)
            if is_first_write and size > LARGEST_IN_HEAP:
                taken = replace(taken, low=min(taken.low, tensor.numel() * tensor.element_size()))
            self._context.ledger.reported.add(storage, taken)
            if size > self.largest[0]:
                self.largest = size, Layout.of(tensor)

    def never_count(self, tensor: torch.Tensor) -> None:
        self._counted.add(tensor.untyped_storage())
        self.lengths.update(tensor.shape[:1])

    def length_near(self, rows: float, batch: float) -> int:
        """The rows of batches that would come to ``rows``, if the last weren't short."""
        return max((n for n in self.lengths if rows - batch < n <= rows), default=round(rows))

    def count_existing(self, values: Sequence[Any]) -> None:
        """Count the tensors within these values, so that the cell is seen to free them."""
        found, seen = list[Any](values), set(map(id, values))
        for value in found:
            kind = type(value)
            if issubclass(kind, torch.Tensor):
                tensors: list[Any] = [value, value.grad if value.is_leaf else None]
                for tensor in filter(has_storage, tensors):
                    self.count(tensor) if owns_memory(tensor) else self.never_count(tensor)
            elif len(seen) < _MOST_SEARCHED and _may_hold_tensors(value):
                parts = {id(part): part for part in gc.get_referents(value)}
                found += (part for key, part in parts.items() if key not in seen)
                seen.update(parts)

    def is_blank(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._blank

    def mark_blank(self, tensor: torch.Tensor) -> None:
        self._blank.add(tensor.untyped_storage())
        self._context.made_up_values = True

    def has_room(self, size: int) -> bool:
        return self._real_bytes + size <= _REAL_BYTES

    def take_room(self, tensor: torch.Tensor) -> None:
        """Note that a new tensor really takes memory."""
        storage = tensor.untyped_storage()
        self._real_bytes += storage.nbytes()
        weakref.finalize(storage, self._free_room, storage.nbytes())

    def _free_room(self, size: int) -> None:
        self._real_bytes -= size

    def blank(self, layout: Layout) -> torch.Tensor:
        """A tensor that reads as zeros. A large one is read-only, and so takes no memory."""
        size = layout.nbytes
        with compat.unobserved():
            if size <= _WRITABLE_BYTES and self.has_room(size):
                self.take_room(raw := torch.zeros(size, dtype=torch.uint8, device="cpu"))
            else:
                raw = torch.frombuffer(_zero_pages(size), dtype=torch.uint8)
            tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
            tensor.set_(raw.untyped_storage(), 0, layout.shape, layout.strides)
        self.mark_blank(tensor)
        return tensor


def owns_memory(tensor: torch.Tensor) -> bool:
    """False for a tensor that shares an array's memory."""
    return bool(tensor.untyped_storage().resizable())


def _zero_pages(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    except (OSError, AttributeError, OverflowError):
        raise CannotRehearse("it makes a tensor that is too large to rehearse here") from None


def _may_hold_tensors(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, list | tuple | dict | set | collections.deque):
        return len(value) <= _LONGEST_SEARCHED
    return not issubclass(kind, type | types.ModuleType | types.FunctionType)
