"""Convert Arrow's tables and columns directly, without a Python object for each value."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from memguard.cells.editing import argument
from memguard.fixes.proposal import Proposal, Ranked, joined, listed
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import ArrowSource

_FLOATS = ("builtins.float", "numpy.float32", "numpy.float64", "float", "float32", "float64")
_NULLS = "a null becomes NaN"


class Detour(NamedTuple):
    """A call that makes a frame or an array of Python objects, and the expression for those."""

    call: ast.Call
    objects: ast.expr
    makes_frame: bool
    # The code for the dtype that the call asks for, if any.
    dtype: str = ""


def detours(script: Script) -> Iterator[Detour]:
    for call in script.nodes():
        if not isinstance(call, ast.Call) or not call.args:
            continue
        maker, given = call.func, len(call.args) + len(call.keywords)
        if isinstance(maker, ast.Attribute) and maker.attr in ("from_dict", "from_records"):
            # Given a dict, `from_records` sorts the columns.
            takes_rows = getattr(getattr(call.args[0], "func", None), "attr", "").endswith("list")
            maker = maker.value if takes_rows or maker.attr == "from_dict" else maker
        function, dtype = script.function(maker), argument(call, 1, "dtype")
        if function == "pandas.DataFrame" and given == 1:
            yield Detour(call, call.args[0], True)
        elif function in ("numpy.array", "numpy.asarray") and given == 1 + bool(dtype):
            if not dtype:
                yield Detour(call, call.args[0], False)
            # A null can't be cast to an integer, but its NaN would be.
            elif (script.function(dtype) or script.constant(dtype)) in _FLOATS:
                yield Detour(call, call.args[0], False, script.of(dtype))


def source_at(script: Script, node: ast.expr) -> ArrowSource | None:
    seen = script.seen(node)
    return seen.detail(ArrowSource) if seen else None


def frame_changes(script: Script, detour: Detour, source: ArrowSource) -> str:
    """What differs in a frame that is converted directly."""
    if source.retyped:
        kept = "keeps its type" if len(source.retyped) == 1 else "keep their types"
        return f"{listed(source.retyped)} {kept} from Arrow, in which a list is an array"
    seen = script.seen(detour.call)
    if seen is None or seen.times > 1:
        return "each column keeps its type from Arrow"
    return "" if _texts_are_alike() else "text is held as objects"


def _texts_are_alike() -> bool:
    """An Arrow that is older than pandas' own type for text doesn't make it."""
    import pandas as pd
    import pyarrow as pa

    return bool(pa.array([""]).to_pandas().dtype == pd.Series([""]).dtype)


def array_changes(detour: Detour, source: ArrowSource) -> str:
    """What differs in an array that is converted directly."""
    if detour.dtype:
        return ""
    narrow = source.dtype not in ("int64", "float64")
    return joined(f"the array is {source.dtype}, as the column is" * narrow, _NULLS)


def propose(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for detour in detours(script):
        source, seen = source_at(script, detour.objects), script.seen(detour.objects)
        match detour.objects:
            case ast.Call(ast.Attribute(owner), [], []) if source and seen:
                arrow = script.atom(owner)
            case _:
                continue
        if seen.library != "pyarrow" or source.is_table != detour.makes_frame:
            continue
        if detour.makes_frame:
            code = f"{arrow}.to_pandas({'ignore_metadata=True' * source.describes_frame})"
            changes.append(frame_changes(script, detour, source))
        elif source.dtype and source.depth < 2:
            numpy, dtype = script.module("numpy"), f", dtype={detour.dtype}" * bool(detour.dtype)
            function = "stack" if source.depth else "array"
            code = f"{numpy}.{function}({arrow}.to_numpy(zero_copy_only=False){dtype})"
            changes.append(array_changes(detour, source))
        else:
            continue
        edits.append(script.replace(detour.call, code))
    yield Proposal("Convert it straight from Arrow", edits, joined(*changes))


SAME_RESULT = (Ranked(45, propose),)
