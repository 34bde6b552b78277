"""Scale images and other small integers to float32, where NumPy would make float64 of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.proposal import Proposal
from memguard.fixes.script import Script
from memguard.fixes.text import Edit, argument, keyword

_SMALL = ("uint8", "int8", "uint16", "int16", "bool")
_DOUBLE = ("builtins.float", "numpy.float64", "numpy.double", "float", "float64", "double")
_ARRAYS = ("numpy.array", "numpy.asarray", "numpy.stack")
_PIXEL_SCALES = (255, 256, 127.5, 65535)


def propose(script: Script) -> Iterator[Proposal]:
    edits = [
        edit for node in script.nodes() if (edit := _scaling(script, node) or _cast(script, node))
    ]
    changes = "the values are float32, with about seven digits, instead of float64"
    yield Proposal("Scale to float32", edits, changes)


def _scaling(script: Script, node: ast.AST) -> Edit | None:
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Div | ast.Mult | ast.Sub):
        return None
    sighting, pixels = script.seen(node), node.left
    if sighting is None:
        # One image is too small for the rehearsal to note, but its scale gives it away.
        if not isinstance(node.op, ast.Div) or script.constant(node.right) not in _PIXEL_SCALES:
            return None
        if isinstance(pixels, ast.BinOp) or _has_dtype(pixels):
            return None
    else:
        source, other = (*sighting.operands, None, None)[:2]
        if not source or other or not sighting.result or sighting.result.dtypes != ("float64",):
            return None
        if source.kind != "numpy.ndarray" or source.dtypes[0] not in _SMALL:
            return None
    if (
        isinstance(pixels, ast.Call)
        and script.function(pixels.func) in _ARRAYS
        and not _has_dtype(pixels)
    ):
        return script.with_keyword(pixels, "dtype", '"float32"')
    return (
        Edit(script.end(pixels), script.end(pixels), '.astype("float32")')
        if script.atom(pixels) == script.of(pixels)
        else script.append(pixels, '.astype("float32")')
    )


def _has_dtype(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return getattr(node.func, "attr", "") == "astype" or bool(
        keyword(node, "dtype")
        or (node.args[1:2] and getattr(node.func, "attr", "") in ("array", "asarray"))
    )


def _cast(script: Script, node: ast.AST) -> Edit | None:
    """``pixels.astype(float)`` and ``np.array(images, dtype=float)``."""
    if not isinstance(node, ast.Call):
        return None
    sighting, converts = script.seen(node), getattr(node.func, "attr", "") == "astype"
    given = argument(node, 0 if converts else 1, "dtype")
    if given is None or (script.function(given) or script.constant(given)) not in _DOUBLE:
        return None
    parent = script.parents[node]
    scaled = isinstance(parent, ast.BinOp) and script.constant(parent.right) in _PIXEL_SCALES
    source = sighting.operands[0] if sighting and sighting.operands else None
    small = source is not None and source.kind == "numpy.ndarray" and source.dtypes[0] in _SMALL
    images = sighting is not None and sighting.result is not None and len(sighting.result.shape) > 2
    known = converts or script.function(node.func) in _ARRAYS
    return script.replace(given, '"float32"') if known and (scaled or small or images) else None
