"""What each backend takes to run a model, from the sizes of its weights and its layers.

The figures are empirical. The `keras_` cells in benchmarks/cells compare them with real peaks.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from memguard.libraries.keras.shapes import LayerSize

# The copies of each weight that an optimizer keeps. Most have two.
_SLOTS = {"SGD": 0, "RMSprop": 1, "Adagrad": 1, "Lion": 1, "Adafactor": 0}
# A batch's result, beside its values, until `predict` joins them.
BATCH_RESULT_BYTES = 400


@dataclass(frozen=True)
class Backend:
    """The costs of one backend."""

    # Its first operation.
    start: float
    # Compiling a training step: once, and for each layer. Inference takes a share of that.
    compiling: float
    compiling_layer: float
    # The copies of the weights that a step holds: gradients and updates.
    weight_copies: float
    # The copies of each layer's output, gates and patches that a training step holds.
    output_copies: float
    gate_copies: float
    patch_copies: float
    # How far off a step may be.
    error_factor: float


_BACKENDS = {
    "jax": Backend(40e6, 50e6, 3e6, 0.5, 2.5, 4, 2, 1.4),
    "torch": Backend(5e6, 20e6, 0, 3, 2, 4, 0, 1.4),
}
# TensorFlow also compiles a step, and has not been measured.
_UNMEASURED = Backend(30e6, 100e6, 3e6, 2, 2, 4, 1, 2.5)
_INFERENCE_SHARE = 0.4


def backend() -> Backend:
    return _BACKENDS.get(sys.modules["keras"].backend.backend(), _UNMEASURED)


def compiling(layers: int, *, trains: bool) -> float:
    costs = backend()
    return (costs.compiling + costs.compiling_layer * layers) * (1 if trains else _INFERENCE_SHARE)


def optimizer_slots(optimizer: Any) -> int:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    extras = (getattr(optimizer, name, 0) for name in ("momentum", "amsgrad", "use_ema"))
    return _SLOTS.get(type(optimizer).__name__, 2) + sum(map(bool, extras))


def training_step(layers: Sequence[LayerSize], weights: float) -> float:
    """Every layer's output is kept for the gradients."""
    costs = backend()
    outputs = sum(layer.outputs + layer.scores for layer in layers) * costs.output_copies
    gates = sum(layer.gates for layer in layers) * costs.gate_copies
    patches = sum(layer.patches for layer in layers) * costs.patch_copies
    return outputs + gates + patches + weights * costs.weight_copies


def inference_step(layers: Sequence[LayerSize]) -> float:
    """Only one layer's tensors are needed at a time."""
    return max((layer.inputs + 2 * layer.outputs + layer.scores for layer in layers), default=0)
