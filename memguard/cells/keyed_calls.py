"""Finds the keys of a cell's joins and pivots in its text, for the always-on mode's estimate."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from memguard.cells import key_estimate
from memguard.cells.constants import PlainValues


class KeyedCalls:
    """Is shown a cell's nodes in order, and sizes its joins and pivots of variables."""

    def __init__(self, namespace: dict[str, Any], values: PlainValues) -> None:
        self._namespace, self._values = namespace, values
        # The names that the cell has bound or written to so far.
        self._changed: set[str] = set()
        # The columns that are picked by name, and those of them that are only summed up.
        self._labels: set[str] = set()
        self._no_keys: set[str] = set()
        self._keeps_rows = self._has_unknown_keys = False

    def note(self, node: ast.AST) -> None:
        self._changed |= _changed_by(node)
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(_, "groupby")), picked):
                self._no_keys |= _labels_in(self._values.value(picked)) or set()
            case ast.Subscript(_, ast.Constant(str(label))):
                self._labels.add(label)
            case ast.Call(ast.Attribute(_, "pivot" | "pivot_table" as name)):
                self._note_pivot(node, name)

    def joined_cells(self, call: ast.Call, owner: ast.expr) -> float | None:
        """The cells in a `merge` of two variables; None for any other."""
        # `pd.merge` takes both as arguments.
        sides = [self._frame_at(node) for node in (owner, *call.args)[-2:]]
        if len(call.args) not in (1, 2) or any(side is None for side in sides):
            return None
        given = self._keywords(call)
        how = given.get("how", "inner")
        if given.keys() & {"left_index", "right_index", None}:
            return None
        if type(how) is not str or how == "cross":
            return None
        left_on, right_on = (given.get(name, given.get("on")) for name in ("left_on", "right_on"))
        return key_estimate.joined_cells(sides[0], sides[1], left_on, right_on)

    def spread_cells(self, used: Mapping[str, set[str] | None], words: set[str]) -> float | None:
        """The cells in the pivots of the ``used`` variables; None if their keys aren't found."""
        named, has_dummies = words | self._labels, "get_dummies" in words
        for name, columns in used.items():
            if has_dummies and columns is None and key_estimate.is_frame(self._namespace[name]):
                named |= key_estimate.text_labels(self._namespace[name])
        if self._has_unknown_keys:
            return None
        values, by_row = map(self._namespace.get, used), has_dummies or self._keeps_rows
        return key_estimate.spread_cells(values, named - self._no_keys, by_row=by_row)

    def _note_pivot(self, call: ast.Call, name: str) -> None:
        given = self._keywords(call)
        if name == "pivot_table" and call.args:
            given.setdefault("values", self._values.value(call.args[0]))
        self._no_keys |= _labels_in(given.get("values")) or set()
        keys = [_labels_in(given[axis]) for axis in ("index", "columns") if axis in given]
        self._labels.update(*filter(None, keys))
        self._has_unknown_keys |= None in keys or None in given
        self._keeps_rows |= name == "pivot" and "index" not in given

    def _keywords(self, call: ast.Call) -> dict[str | None, Any]:
        return {option.arg: self._values.value(option.value) for option in call.keywords}

    def _frame_at(self, node: ast.expr) -> Any:
        """The frame that a name will still stand for when the cell gets there, if any."""
        name = node.id if isinstance(node, ast.Name) else ""
        value = self._namespace.get(name)
        return value if name not in self._changed and key_estimate.is_frame(value) else None


def _changed_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return {name}
        case (
            ast.Subscript(part, _, ast.Store() | ast.Del())
            | ast.Attribute(part, _, ast.Store())
            | ast.Attribute(part, "insert" | "pop" | "update")
        ):
            return _names_under(part)
        case ast.Call(function, _, options) if any(each.arg == "inplace" for each in options):
            return _names_under(function)
        # A later round meets what an earlier one has made.
        case ast.For() | ast.While():
            return _names_under(node)
    return set()


def _names_under(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _labels_in(value: Any) -> set[str] | None:
    """The texts in a label or a list of labels; None if it has anything else."""
    labels = value if type(value) in (list, tuple) else [value]
    return set(labels) if all(type(label) is str for label in labels) else None
