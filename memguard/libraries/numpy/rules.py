"""NumPy's rules: broadcasts, windows, and working memory that tracemalloc doesn't see."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import Broadcast
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.values.tables import is_table
from memguard.words import count

# Copies of the matrix that NumPy's LAPACK wrappers make, beyond their results.
_LAPACK_COPIES = {
    "solve": 1, "det": 1, "slogdet": 1, "cholesky": 1, "inv": 2, "lstsq": 1.05, "qr": 1,
    "eigvalsh": 1, "eigvals": 1, "eigh": 3, "eig": 4, "svd": 3, "pinv": 3, "matrix_rank": 1,
}  # fmt: skip
_FULL_SVD = ("full_matrices", "compute_uv")
# Working bytes for each point of a transform.
_FOURIER_BYTES = {"fft": 32, "ifft": 32, "rfft": 16, "irfft": 32}
# What `histogram` takes for one block of values.
_HISTOGRAM_BYTES = 3_000_000
_LAPACK_ERROR = 1.4
_BUFFER_ERROR = 1.5


def _lapack(call: Call, context: RunContext) -> Any:
    if "linalg" not in call.module or not call.args or not is_table(call.args[0]):
        return PASS
    size = context.full_bytes(call.args[0])
    copies = 1 if call.kwargs.get("compute_uv") is False else _LAPACK_COPIES[call.name]
    working = size * copies + _square_factor(call, context) * (call.name == "svd")
    return SizeOverride(extra_working=ByteRange.within(working, _LAPACK_ERROR))


def _square_factor(call: Call, context: RunContext) -> float:
    """The bytes of LAPACK's own copy of the larger factor of a full SVD."""
    scaled_shape = context.scaled_shapes.of(call.args[0])
    if not scaled_shape or not all(call.optional_argument(name, True) for name in _FULL_SVD):
        return 0
    return float(8 * max(scaled_shape.full[-2:]) ** 2)


def _fourier(call: Call, context: RunContext) -> Any:
    """Add pocketfft's table of roots and its copy of one line, which matter for a long signal."""
    scaled_shape = (
        context.scaled_shapes.of(call.args[0]) if "fft" in call.module and call.args else None
    )
    if scaled_shape is None or call.argument("n") is not None:
        return PASS
    length = scaled_shape.full[call.argument("axis", -1)]
    return SizeOverride(
        extra_working=ByteRange.within(length * _FOURIER_BYTES[call.name], _BUFFER_ERROR)
    )


def _histogram(call: Call, context: RunContext) -> Any:
    """Give `histogram` a fixed working memory: it takes blocks that are larger than a sample."""
    values = call.argument("a")
    if (
        not is_table(values)
        or context.scaled_shapes.row_ratio(values) == 1
        or "weights" in call.kwargs
    ):
        return PASS
    is_copied = isinstance(call.argument("bins"), str) or not np.asarray(values).flags.c_contiguous
    return SizeOverride(
        working=ByteRange.within(
            _HISTOGRAM_BYTES + context.full_bytes(values) * is_copied, _BUFFER_ERROR
        )
    )


def _broadcast(call: Call, context: RunContext) -> Any:
    shapes = [arg.shape for arg in call.args if isinstance(arg, np.ndarray)]
    if len(shapes) != 2 or shapes[0] == shapes[1]:
        return PASS
    try:
        cells = int(np.prod(np.broadcast_shapes(*shapes)))
    except ValueError:
        return PASS
    if cells <= 2 * max(int(np.prod(shape)) for shape in shapes):
        return PASS
    scaled_shapes = [context.scaled_shapes.of(arg) for arg in call.args]
    full = [
        tuple(round(n) for n in scaled_shape.full) for scaled_shape in scaled_shapes if scaled_shape
    ]
    try:
        result = np.broadcast_shapes(*full)
    except ValueError:
        return PASS
    left, right = (f"({', '.join(map(count, shape))}{',' * (len(shape) == 1)})" for shape in full)
    cause = f"shapes {left} and {right} broadcast to {' x '.join(map(count, result))}"
    return SizeOverride(shape=result, cause=cause, details=[Broadcast(full)])


def _windows(call: Call, context: RunContext) -> Any:
    """Make a view of overlapping windows whose windows have their real length."""
    values, length = call.argument("x"), call.argument("window_shape")
    scaled_shape = context.scaled_shapes.of(values)
    if (
        scaled_shape is None
        or scaled_shape.row_ratio == 1
        or not isinstance(length, int)
        or call.argument("axis", 0)
    ):
        return PASS
    values = np.asarray(values)
    longer = np.resize(values, (len(values) + length - 1, *values.shape[1:]))
    shape = (scaled_shape.full[0] - length + 1, *scaled_shape.full[1:], length)
    return SizeOverride(call.with_argument("x", longer).run, shape)


RULES: Rules = [
    ("numpy", "sliding_window_view", _windows),
    ("numpy", " ".join(_LAPACK_COPIES), _lapack),
    ("numpy scipy", " ".join(_FOURIER_BYTES), _fourier),
    ("numpy", "histogram", _histogram),
    (
        "numpy",
        "__add__ __sub__ __mul__ __truediv__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __pow__ "
        "__and__ __or__",
        _broadcast,
    ),
]
RULE_SET = RuleSet(RULES)
