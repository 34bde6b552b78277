"""Stands in for `torch.save`, which writes from native code, and for `torch.load`."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from memguard.libraries.torch.operators import Operators
from memguard.libraries.torch.storages import Layout, Storages
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import CannotRehearse

# Of a larger file only the shapes are read.
_READ_BYTES = 16_000_000


class _Checkpoints(dict[str, Any]):
    """What the cell would have saved, by its path."""


def save(call: Call, context: RunContext) -> None:
    if path := _path_of(call):
        context.state_of(_Checkpoints)[path] = call.argument("obj")


def load(call: Call, context: RunContext) -> Any:
    path, saved = _path_of(call), context.state_of(_Checkpoints)
    if path in saved:
        return copy.deepcopy(saved[path])
    storages = Operators.of(context).storages
    if path and os.path.getsize(path) > _READ_BYTES:
        return _as_blanks(call.with_argument("map_location", "meta").run(), storages)
    storages.count_existing([loaded := call.run()])
    return loaded


def _path_of(call: Call) -> str:
    path = call.argument("f")
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else ""


def _as_blanks(value: Any, storages: Storages) -> Any:
    if isinstance(value, torch.Tensor):
        storages.count(blank := storages.blank(Layout.of(value)))
        return blank
    if isinstance(value, dict):
        value.update({key: _as_blanks(item, storages) for key, item in value.items()})
    elif type(value) in (list, tuple):
        return type(value)(_as_blanks(item, storages) for item in value)
    elif hasattr(value, "__dict__"):
        raise CannotRehearse("it loads a large object that isn't only tensors")
    return value
