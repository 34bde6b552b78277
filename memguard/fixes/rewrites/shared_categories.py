"""Give the frames of a merge or a concat the same categories, without which the result is text."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.cells.editing import STEP, Edit, argument, keyword, literal
from memguard.fixes.merges import Merge, MergeSide, merges
from memguard.fixes.proposal import Proposal, joined, listed
from memguard.fixes.script import Script
from memguard.fixes.wide_columns import wide_columns
from memguard.rehearsal.model.details import LostCategories
from memguard.values.pandas_compat import copies_on_write

_TITLE = "Give them the same categories"
_TEXT = ("object", "str")


def for_merge(script: Script) -> Iterator[Proposal]:
    for merge in merges(script):
        names = [side.node for side in (merge.left, merge.right)]
        # The frames are named again on the line above.
        if not all(isinstance(name, ast.Name) for name in names) or merge.keys.by_nulls:
            continue
        if merge.left.keys != merge.right.keys or not _can_precede(script, merge.call):
            continue
        keys = [key for key in merge.left.keys if _is_text_key(merge, key)]
        if not (keys := _may_be_categories(script, merge.call, keys)):
            continue
        shared = script.fresh("shared")
        lines, values = [f"{shared} = {{}}"], script.fresh("values")
        for key in keys:
            left, right = (_values(script, side, key) for side in (merge.left, merge.right))
            lines += [
                f"{values} = {{*{left}, *{right}}}",
                f"{shared}[{literal(key)}] = {_dtype_of(script, values)}",
            ]
        edits = [script.append(name, _cast(shared)) for name in names]
        sorts = merge.how == "outer" or keyword(merge.call, "sort") is not None
        order = "rows that lack the key come first, and not last" * sorts
        yield _proposal(script, merge.call, keys, lines, edits, order)
        return


def for_concat(script: Script) -> Iterator[Proposal]:
    for call, seen in script.calls("pandas", "concat"):
        lost, frames = seen.detail(LostCategories), argument(call, 0, "objs")
        items = frames.elts if isinstance(frames, ast.List | ast.Tuple) else [frames]
        if not lost or frames is None or not all(isinstance(item, ast.Name) for item in items):
            continue
        labels = _may_be_categories(script, call, lost.labels)
        if not labels or not _can_precede(script, call):
            continue
        shared, part, column, values = map(script.fresh, ("shared", "frame", "column", "values"))
        parts = script.argument(frames)
        each = f"{part}[{column}].cat.categories for {part} in {parts}"
        lines = [
            f"{shared} = {{}}",
            f"for {column} in {literal(labels)}:",
            f"{STEP}{values} = set().union(*({each}))",
            f"{STEP}{shared}[{column}] = {_dtype_of(script, values)}",
        ]
        edit = script.replace(frames, f"[{part}{_cast(shared)} for {part} in {parts}]")
        yield _proposal(script, call, labels, lines, [edit])
        return


def _proposal(
    script: Script,
    call: ast.Call,
    labels: list[Any],
    lines: list[str],
    edits: list[Edit],
    *more: str,
) -> Proposal:
    changes = (
        f"{listed(labels)} {'is' if len(labels) == 1 else 'are'} categorical in the result, and "
        "not text: a category refuses new values, and is counted even where no row has it"
    )
    above = script.before(script.flow.statement_of(call), lines)
    return Proposal(_TITLE, [above, *edits], joined(changes, *more))


def _can_precede(script: Script, call: ast.Call) -> bool:
    return script.flow.runs_once(call) and script.stands_alone(script.flow.statement_of(call))


def _is_text_key(merge: Merge, key: Any) -> bool:
    return all(side.dtype(key) in (*_TEXT, "category") for side in (merge.left, merge.right))


def _may_be_categories(script: Script, call: ast.Call, labels: list[Any]) -> list[Any]:
    """The labels that are text in a call's result, and that the cell would treat alike if not."""
    result = script.result(call)
    dtypes = dict(zip(result.columns, result.dtypes, strict=False)) if result else {}
    changes = {label: (dtypes[label], "category") for label in labels if dtypes.get(label) in _TEXT}
    needed = wide_columns(script, call, changes, sorted_categories=True).uses
    return [label for label in changes if label not in needed]


def _values(script: Script, side: MergeSide, key: Any) -> str:
    column = f"{script.of(side.node)}[{literal(key)}]"
    is_categorical = side.dtype(key) == "category"
    return f"{column}.cat.categories" if is_categorical else f"{column}.dropna().unique()"


def _dtype_of(script: Script, values: str) -> str:
    """In sorted order, categories sort and group as their text does."""
    return f"{script.module('pandas')}.CategoricalDtype(sorted({values}))"


def _cast(dtypes: str) -> str:
    """pandas 2 would copy the other columns too."""
    return f".astype({dtypes})" if copies_on_write() else f".astype({dtypes}, copy=False)"
