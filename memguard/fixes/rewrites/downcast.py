"""Read numbers in narrower types, with a ``dtype`` map that is proved on every file."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from typing import Any

from memguard import readers
from memguard.cells.editing import Edit, argument
from memguard.fixes.loads import (
    ReadCall,
    head_of,
    lean_call,
    loads,
    real_arguments,
    size_of,
    with_dtypes,
)
from memguard.fixes.proposal import NARROWER, Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.wide_columns import narrowable, wide_columns

_LEAST_SAVING = 0.12
# No text file is parsed faster than this, so a larger one isn't started on.
_BYTES_A_SECOND = 150_000_000


def propose(script: Script) -> Iterator[Proposal]:
    candidates = [load for load in loads(script) if _is_promising(script, load)]
    if not candidates:
        return
    load = max(candidates, key=lambda load: size_of(load.frame) if load.frame else 0)
    assert load.frame
    # A frame of thousands of columns is seen without their labels.
    seen = narrowable(load.frame.columns, load.frame.dtypes)
    free = len(seen) - len(wide_columns(script, load.call, seen).uses)
    if load.frame.columns and not _saves_enough(load, free):
        return
    others = set(load.frame.columns) - seen.keys()
    # The sample may have shown integers where the whole file has a gap, and so floats.
    proved = _proved(script, load)
    changes = {label: (_as_read(new), new) for label, new in proved.items() if label not in others}
    wide = wide_columns(script, load.call, changes)
    dtypes = {label: new for label, (_, new) in changes.items() if label not in wide.uses}
    if not _saves_enough(load, len(dtypes)) or not (edits := with_dtypes(script, load, dtypes)):
        return
    count = f"{len(dtypes):,} {'column becomes' if len(dtypes) == 1 else 'columns become'}"
    caveat = joined(f"{count} 32-bit: {NARROWER}", wide.caveat(script, changes))
    edits += _made_lean(script, load)
    yield Proposal("Read it in narrower types", edits, caveat, replaces_read=True)


def _as_read(narrow: str) -> str:
    return narrow.replace("32", "64")


def _saves_enough(load: ReadCall, columns: int) -> bool:
    frame = load.frame
    return frame is not None and columns * 4 * frame.shape[0] >= size_of(frame) * _LEAST_SAVING


def _is_promising(script: Script, load: ReadCall) -> bool:
    """A look at the first rows saves reading a whole file for nothing."""
    import numpy as np

    # A map that is proved for these files must not end up in code that reads others.
    in_cell = isinstance(script.flow.scope_of(load.call), ast.Module)
    repeats = any(isinstance(n, ast.For | ast.While) for n in script.flow.ancestors(load.call))
    arguments = real_arguments(load)
    if (
        not arguments
        or not load.frame
        or not in_cell
        or repeats
        or not script.flow.runs_once(load.call)
    ):
        return False
    if load.reader == "read_parquet":
        return _saves_enough(
            load, sum(dtype in ("int64", "float64") for dtype in load.frame.dtypes)
        )
    head = head_of(load)
    if head is None or sum(map(os.path.getsize, arguments[0])) > script.seconds * _BYTES_A_SECOND:
        return False
    numbers = head.select_dtypes(["int64", "float64"]).fillna(0).to_numpy("float64")
    with np.errstate(over="ignore"):
        return _saves_enough(load, int((numbers == numbers.astype("float32")).all(axis=0).sum()))


def _proved(script: Script, load: ReadCall) -> dict[Any, str]:
    import pandas as pd

    paths, options = real_arguments(load) or ([], {})
    arguments = (paths, getattr(pd, load.reader))
    proved = readers.narrow_dtypes(readers.read_many, arguments, options, seconds=script.seconds)
    return {column: dtype for column, dtype in proved.items() if type(column) in (str, int)}


def _made_lean(script: Script, load: ReadCall) -> list[Edit]:
    """pandas' own ``read_parquet`` takes no ``dtype``."""
    if load.many and load.reader == "read_parquet":
        reader = argument(load.call, 1, "reader") or load.call
        return [script.replace(reader, f"{script.module('memguard')}.read_parquet")]
    function = None if load.lean else lean_call(script, load)
    return [script.replace(load.call.func, function)] if function else []
