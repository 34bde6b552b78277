"""Tells from a call's result whether it keeps a graph, and how a model treats its rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from memguard.libraries.torch.details import InGraph, ModelRun
from memguard.rehearsal.model.calls import Call


def details_of(call: Call, result: Any) -> list[object]:
    found: list[object] = []
    parts = result.values() if isinstance(result, dict) else result
    if _has_graph(result):
        found.append(InGraph(result.dim()))
    elif isinstance(result, tuple | dict) and any(map(_has_graph, parts)):
        found.append(InGraph(None))
    if isinstance(call.receiver, nn.Module) and call.name in ("__call__", "forward"):
        layers = list(call.receiver.modules())
        shortcut = any(isinstance(layer, nn.TransformerEncoder) for layer in layers)
        found.append(ModelRun(_rows(call, result) * (not any(map(_mixes_rows, layers))), shortcut))
    return found


def _has_graph(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _rows(call: Call, result: Any) -> int:
    tensors = (*call.args, *call.kwargs.values(), result)
    if len(tensors) != 2 or not all(isinstance(t, torch.Tensor) and t.dim() for t in tensors):
        return 0
    return len(result) if len(result) == len(tensors[0]) else 0


def _mixes_rows(layer: Any) -> bool:
    if "BatchNorm" in type(layer).__name__:
        return bool(layer.training or getattr(layer, "running_mean", None) is None)
    if isinstance(layer, nn.Softmax | nn.LogSoftmax):
        return bool(layer.dim == 0)
    # Its first axis is then that of a sequence.
    return getattr(layer, "batch_first", True) is False
