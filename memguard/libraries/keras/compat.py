"""The parts of the private API of Keras and JAX that memguard uses."""

from __future__ import annotations

import sys
from typing import Any


def is_graph(layer: Any) -> bool:
    """Whether it is a functional or sequential model, whose `call` takes symbolic tensors."""
    return type(layer).__name__ in ("Functional", "Sequential")


def count_metrics(model: Any) -> int:
    """The metrics that the model was compiled with."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    return sum(each is not None for each in sys.modules["keras"].tree.flatten(given))


def jax_has_started() -> bool:
    """Whether JAX has its threads and its compiler already."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", None))
