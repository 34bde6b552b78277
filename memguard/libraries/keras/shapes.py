"""Builds models without their weights, and follows a batch's shape through their layers."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.libraries.keras import compat

# The values that a recurrent layer computes for each unit at each step.
_GATES = {"LSTM": 4, "GRU": 3}
# Attention scores are there before and after their softmax.
_SCORE_COPIES = 2
# These give their input under another shape.
_VIEWS = ("Flatten", "Reshape", "InputLayer", "Identity")
_following = ContextVar("following", default=False)


@dataclass(frozen=True)
class LayerSize:
    """The bytes of one layer's tensors, for one batch."""

    inputs: float
    outputs: float
    # A recurrent layer's gates at every step, attention's scores, and a convolution's patches.
    gates: float = 0
    scores: float = 0
    patches: float = 0


def without_computing(work: Callable[[], Any], *, with_weights: bool = False) -> Any:
    """Run Keras code so that variables get only a shape, and JAX runs nothing.

    An optimizer or a metric can't be made that way. It needs ``with_weights``.
    """
    keras, results = sys.modules["keras"], []

    def run() -> None:
        stateless = keras.StatelessScope(initialize_variables=False)
        with contextlib.nullcontext() if with_weights else stateless:
            results.append(work())

    token = _following.set(True)
    try:
        if keras.backend.backend() == "jax":
            sys.modules["jax"].eval_shape(run)
        else:
            run()
    finally:
        _following.reset(token)
    return results[0]


def is_following() -> bool:
    """Whether this is inside ``without_computing``."""
    return _following.get()


def bytes_of(tensors: Any) -> float:
    """The size of the tensors or variables in any structure. An unknown length counts as one."""
    leaves = sys.modules["keras"].tree.flatten(tensors)
    shaped = (leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype"))
    return sum(math.prod(n or 1 for n in leaf.shape) * item_bytes(leaf.dtype) for leaf in shaped)


def item_bytes(dtype: Any) -> int:
    name = sys.modules["keras"].backend.standardize_dtype(dtype)
    return 2 if name == "bfloat16" else 8 if name == "string" else np.dtype(name).itemsize


def follow(model: Any, batch: Any) -> tuple[Any, list[LayerSize]]:
    """The symbolic output for a symbolic batch, and the size of each layer on the way."""
    keras = sys.modules["keras"]
    original, depth = keras.Layer.__call__, 0
    sizes: list[LayerSize] = []

    def recording(layer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if compat.is_graph(layer) and layer.built and args and not depth:
            return layer.call(args[0])
        is_standard = type(layer).__module__.startswith("keras.src.layers")
        seen, depth = len(sizes), depth + is_standard
        try:
            output = original(layer, *args, **kwargs)
        finally:
            depth -= is_standard
        if not depth and len(sizes) == seen and type(layer).__name__ not in _VIEWS:
            sizes.append(_size_of(layer, [*args, *kwargs.values()], output))
        return output

    if not model.built:
        without_computing(lambda: model(batch))
    keras.Layer.__call__ = recording
    try:
        return without_computing(lambda: model(batch)), sizes
    finally:
        keras.Layer.__call__ = original


def _size_of(layer: Any, given: list[Any], output: Any) -> LayerSize:
    leaves = sys.modules["keras"].tree.flatten(given)
    shapes = [leaf.shape for leaf in leaves if len(getattr(leaf, "shape", ())) > 2]
    gates = scores = 0.0
    if shapes:
        steps = math.prod(shapes[0][:2]) * item_bytes(layer.compute_dtype)
        gates = steps * sum(_gates_of(part) for part in _directions(layer))
        if "Attention" in type(layer).__name__ and not _is_fused(layer):
            heads = getattr(layer, "num_heads", None) or getattr(layer, "num_query_heads", 1)
            scores = steps * heads * shapes[-1][1] * _SCORE_COPIES
    outputs, patches = bytes_of(output), 0.0
    if hasattr(layer, "filters") and hasattr(layer, "kernel"):
        patches = outputs / layer.filters * math.prod(layer.kernel.shape[:-1])
    return LayerSize(bytes_of(given), outputs, gates, scores, patches)


def _is_fused(attention: Any) -> bool:
    """Whether PyTorch computes it in blocks, and never holds all the scores."""
    on_torch = sys.modules["keras"].backend.backend() == "torch"
    return on_torch and hasattr(attention, "num_heads") and not attention.dropout


def _directions(layer: Any) -> Iterable[Any]:
    both = hasattr(layer, "backward_layer")
    return (layer.forward_layer, layer.backward_layer) if both else (layer,)


def _gates_of(layer: Any) -> int:
    units: int = getattr(layer, "units", 0) if hasattr(layer, "cell") else 0
    return units * _GATES.get(type(layer).__name__, 1)
