"""Convert a dataset or its column directly, without a Python object for each value."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.libraries.arrow.rewrites import (
    Detour,
    array_changes,
    detours,
    frame_changes,
    source_at,
)
from memguard.rehearsal.model.details import ArrowSource

_RESTORED = "the frame gets the index and types of the one that the dataset was made from"
_UNEVEN = "rows of unequal length give an array of arrays instead of an error"


def propose(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for detour in detours(script):
        source, taken = _taken(script, detour)
        if source is None or source.is_table != detour.makes_frame:
            continue
        if detour.makes_frame:
            code = f"{script.atom(taken)}.to_pandas()"
            changes += [frame_changes(script, detour, source), _RESTORED * source.describes_frame]
        elif source.dtype and isinstance(taken, ast.Subscript):
            code = _as_array(script, detour, taken, source)
            made = source if source.dtype.startswith("float") else replace(source, dtype="int64")
            changes += [array_changes(detour, made), _UNEVEN * bool(source.depth)]
        else:
            continue
        edits.append(script.replace(detour.call, code))
    yield Proposal("Convert the dataset directly", edits, joined(*changes))


def _taken(script: Script, detour: Detour) -> tuple[ArrowSource | None, ast.expr]:
    """What is converted, and the expression for that dataset or column."""
    if whole := source_at(script, detour.call):
        return whole, detour.objects
    seen = script.seen(detour.objects)
    source = seen.detail(ArrowSource) if seen and seen.library == "datasets" else None
    match detour.objects:
        case ast.Subscript(whole_value, ast.Slice(None, None, None)):
            return source, whole_value
        case ast.Call(ast.Attribute(whole_value, "to_dict" | "to_list"), [], []):
            return source, whole_value
        # Before datasets 4, a column is a list.
        case ast.Subscript() if source and not source.is_table:
            return source, detour.objects
    return None, detour.objects


def _as_array(script: Script, detour: Detour, column: ast.Subscript, source: ArrowSource) -> str:
    # Left to itself, the format makes float32 of every float, and int64 of every integer.
    own = source.dtype.startswith("float") and source.dtype != "float32"
    dtype = detour.dtype or f'"{source.dtype}"' * own
    formatted = (
        f'{script.atom(column.value)}.with_format("numpy"{f", dtype={dtype}" * bool(dtype)})'
    )
    code = f"{formatted}[{script.of(column.slice)}][:]"
    # A column of plain numbers would be a read-only view of Arrow's.
    return code + ".copy()" * (not source.depth)
