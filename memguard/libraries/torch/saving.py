"""Saving tensors without copying them. PyTorch's own pickling copies each storage twice."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from memguard.rescue.parts import PIECE_BYTES, Bytes, Call, Reduction


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    if type(value) is torch.TypedStorage and _is_in_ram(storage := value.untyped()):
        # All the views of a tensor have this one object, so they stay views.
        return Call(torch.TypedStorage, wrap_storage=storage, dtype=value.dtype, _internal=True)
    if type(value) is not torch.UntypedStorage or not _is_in_ram(value):
        return None
    size = value.nbytes()
    memory = (ctypes.c_ubyte * size).from_address(value.data_ptr())
    tensor = Call(torch.frombuffer, Bytes(size, [memory]), dtype=torch.uint8)
    # Only a copy can be resized, which is worth it where that costs nothing.
    tensor = Call(torch.Tensor.clone, tensor) if size < PIECE_BYTES else tensor
    return Call(torch.Tensor.untyped_storage, tensor)


def _is_in_ram(storage: Any) -> bool:
    return bool(storage.device.type == "cpu" and storage.nbytes())
