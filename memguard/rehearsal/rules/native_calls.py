"""Which calls do their work in native code, where the guard may be unable to interrupt them."""

from __future__ import annotations

from typing import Any

from memguard import adapters
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.sampling.shapes import ScaledShapes
from memguard.values.tables import CONTAINERS, TEXT, is_table, shape_of
from memguard.words import names

# Compiled libraries that have no adapter.
_COMPILED = names("cv2 skimage numexpr bottleneck")


def is_native(call: Call, scaled_shapes: ScaledShapes) -> bool:
    """Whether it is a compiled library's, and runs no Python for each row or item."""
    compiled = call.library in _COMPILED or adapters.traits_of(call.library).is_compiled
    if not compiled or "apply" in call.name:
        return False
    functions = (*call.args, call.kwargs.get("func"))
    if any(callable(value) and not isinstance(value, type) for value in functions):
        return False
    # Only the data counts: a model's labels may well be text.
    return not any(
        _holds_objects(value, scaled_shapes) for value in (call.receiver, *call.args[:1])
    )


def _holds_objects(value: Any, scaled_shapes: ScaledShapes) -> bool:
    """Whether it stands for a long list, text or column of Python objects."""
    if isinstance(value, (*CONTAINERS, *TEXT)):
        return scaled_shapes.row_ratio(value) > 1
    if type(value).__name__ == "StringMethods":
        return True
    is_column = is_table(value) and len(shape_of(value) or ()) == 1
    return is_column and str(getattr(value, "dtype", "")) in ("object", "str", "string")
