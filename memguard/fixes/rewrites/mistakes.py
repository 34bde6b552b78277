"""Cells that are large because of a likely bug: mismatched shapes, or a key that repeats."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import argument, keyword, literal
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.fixes.variables import last_mention, value_given
from memguard.rehearsal.model.details import Broadcast, JoinKeys


def matching_shapes(script: Script) -> Iterator[Proposal]:
    edits, changes = [], ""
    for node in script.nodes():
        observation = script.seen(node)
        broadcast = observation.detail(Broadcast) if observation else None
        shapes = broadcast.shapes if broadcast else None
        match node:
            case (
                ast.BinOp(left, _, right)
                | ast.Compare(left, _, [right])
                | ast.Call(_, [left, right])
            ):
                operands = [left, right]
            case _:
                continue
        if not shapes or sorted(map(tuple, shapes)) != [(shapes[0][0],), (shapes[0][0], 1)]:
            continue
        column, flat = operands if len(shapes[0]) == 2 else reversed(operands)
        if not _is_deliberate(script, column, flat):
            edits.append(script.append(column, ".ravel()"))
            changes = changes or (
                f"{script.quote(column)} is a column and {script.quote(flat)} is flat, so every "
                "value met every other, which is probably a bug; now each meets its own"
            )
    yield Proposal("Match the shapes", edits, changes)


def _is_deliberate(script: Script, column: ast.expr, flat: ast.expr) -> bool:
    """``x[:, None] - y`` asks for all the pairs."""
    if isinstance(column, ast.Name):
        source = last_mention(script, column.id, script.flow.statement_of(column))
        value = value_given(source, column.id) if source else None
        return value is not None and ast.unparse(flat) in ast.unparse(value) and _adds_axis(value)
    return _adds_axis(column)


def _adds_axis(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", "") in ("reshape", "expand_dims")
    keys = (
        node.slice.elts
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple)
        else []
    )
    return any(ast.unparse(key).rpartition(".")[2] in ("None", "newaxis") for key in keys)


def unique_keys(script: Script) -> Iterator[Proposal]:
    for call, observation in script.calls("pandas", "merge"):
        tables = [table for table in observation.operands if table]
        join = observation.detail(JoinKeys)
        key = join.on if join and join.multiplies and not join.by_nulls else None
        given = keyword(call, "on")
        if len(tables) < 2 or not key or not given:
            continue
        keys = [key] if isinstance(key, str) else list(key)
        left, right = (dict(zip(t.columns, t.dtypes, strict=True)) for t in tables[:2])
        repeats = f"{listed(keys)} repeat{'s' * (len(keys) == 1)} on both sides"
        repeats += ", which is probably a bug"
        shared = [
            label
            for label, dtype in left.items()
            if label not in keys and right.get(label) == dtype and not dtype.startswith("float")
        ]
        is_function = script.function(call.func) == "pandas.merge"
        other = argument(call, is_function, "right")
        # A frame merged with itself is meant to give pairs.
        if other is None or left == right:
            continue
        if shared:
            edit = script.replace(given, literal([*keys, *shared]))
            changes = f"{repeats}; now {listed(shared)} must match too, which gives fewer rows"
            yield Proposal("Join on all the shared columns", [edit], changes)
        edit = script.append(other, f".drop_duplicates({script.argument(given)})")
        changes = f"{repeats}; only the first match in {script.quote(other)} is kept"
        yield Proposal("Keep one match for each row", [edit], changes)
