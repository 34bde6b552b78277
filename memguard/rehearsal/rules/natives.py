"""Working memory that native code takes out of tracemalloc's sight, or in blocks of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import is_table
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count

# Copies of the matrix that NumPy's LAPACK wrappers make, beyond their results.
_LAPACK_COPIES = {
    "solve": 1, "det": 1, "slogdet": 1, "cholesky": 1, "inv": 2, "lstsq": 1.05, "qr": 1,
    "eigvalsh": 1, "eigvals": 1, "eigh": 3, "eig": 4, "svd": 3, "pinv": 3, "matrix_rank": 1,
}  # fmt: skip
_FOURIER_BYTES = {"fft": 32, "ifft": 32, "rfft": 16, "irfft": 32}
_BLOCKS = 3_000_000
_LARGEST_UNCAPPED = 30_000_000


def _lapack(call: Call, stage: Stage) -> Any:
    if "linalg" not in call.module or not call.args or not is_table(call.args[0]):
        return PASS
    size = stage.full_bytes(call.args[0])
    copies = 1 if call.kwargs.get("compute_uv") is False else _LAPACK_COPIES[call.name]
    return Ruling(extra_working=Amount.within(size * copies, 1.4))


def _fourier(call: Call, stage: Stage) -> Any:
    """pocketfft keeps a table of roots and a copy of one line, which matters for a long signal."""
    extent = stage.extents.of(call.args[0]) if "fft" in call.module and call.args else None
    if extent is None or call.argument(1, "n") is not None:
        return PASS
    length = extent.full[call.argument(2, "axis", -1)]
    return Ruling(extra_working=Amount.within(length * _FOURIER_BYTES[call.name], 1.5))


def _histogram(call: Call, stage: Stage) -> Any:
    """NumPy takes the values in blocks, each larger than a sample."""
    values = call.argument(0, "a")
    if not is_table(values) or stage.extents.row_ratio(values) == 1 or "weights" in call.kwargs:
        return PASS
    is_copied = (
        isinstance(call.argument(1, "bins"), str) or not np.asarray(values).flags.c_contiguous
    )
    return Ruling(working=Amount.within(_BLOCKS + stage.full_bytes(values) * is_copied, 1.5))


def _broadcast(call: Call, stage: Stage) -> Any:
    shapes = [arg.shape for arg in call.args if isinstance(arg, np.ndarray)]
    if len(shapes) != 2 or shapes[0] == shapes[1]:
        return PASS
    try:
        cells = int(np.prod(np.broadcast_shapes(*shapes)))
    except ValueError:
        return PASS
    if cells <= 2 * max(int(np.prod(shape)) for shape in shapes):
        return PASS
    if cells * 8 > _LARGEST_UNCAPPED and not stage.direction.forked:
        raise MemoryError
    extents = [stage.extents.of(arg) for arg in call.args]
    full = [tuple(round(n) for n in extent.full) for extent in extents if extent]
    try:
        result = np.broadcast_shapes(*full)
    except ValueError:
        return PASS
    left, right = (f"({', '.join(map(count, shape))}{',' * (len(shape) == 1)})" for shape in full)
    cause = f"shapes {left} and {right} broadcast to {' x '.join(map(count, result))}"
    return Ruling(shape=result, cause=cause, facts={"broadcast": full})


def _windows(call: Call, stage: Stage) -> Any:
    """A view of overlapping windows, each as long as it really is."""
    values, length = call.args[0], call.argument(1, "window_shape")
    extent = stage.extents.of(values)
    if (
        extent is None
        or extent.row_ratio == 1
        or not isinstance(length, int)
        or call.argument(2, "axis", 0)
    ):
        return PASS
    values = np.asarray(values)
    longer = np.resize(values, (len(values) + length - 1, *values.shape[1:]))
    shape = (extent.full[0] - length + 1, *extent.full[1:], length)
    return Ruling(call.with_argument(0, "x", longer).run, shape)


def _untraced(call: Call, stage: Stage) -> Any:
    if any(extent.scaled for extent in stage.meter.extents_of(call)):
        raise Halt(f"`{call.name}` allocates in native code, where a rehearsal can't see")
    return PASS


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
    (
        "scipy",
        "splu spsolve factorized Delaunay Voronoi linprog milp griddata query_ball_tree "
        "query_pairs",
        _untraced,
    ),
]
