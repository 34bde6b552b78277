"""Keeps what is known of the variables that hold a chunk's rows, as its steps are followed."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from memguard.cells.editing import Edit
from memguard.fixes.chunking.labels import RELABELLING, SELECTING, Origins
from memguard.fixes.expressions import is_steady, ufunc_at
from memguard.fixes.loads import ReadCall
from memguard.fixes.script import UNKNOWN, Script
from memguard.rehearsal.model.findings import TableSummary


@dataclass
class OwnCall:
    """A call of one of the user's functions, and what is learned by following it."""

    node: ast.Call
    definition: ast.FunctionDef
    arguments: dict[str, ast.expr]
    # The values of the parameters and variables that are plain data, and are bound only once.
    constants: dict[str, Any] = field(default_factory=dict)
    # What its arguments are like, as far as that decides what the body does.
    likeness: list[object] = field(default_factory=list)
    # It may change a frame that it is given.
    changes_argument: bool = False
    # It may even drop or relabel that frame's rows.
    changes_rows: bool = False
    size: TableSummary | None = None

    @property
    def steps(self) -> list[ast.stmt]:
        """The body, without its docstring and its last `return`."""
        body = self.definition.body[ast.get_docstring(self.definition) is not None :]
        return body[:-1] if body and isinstance(body[-1], ast.Return) else body

    @property
    def result(self) -> ast.expr | None:
        last = self.definition.body[-1]
        return last.value if isinstance(last, ast.Return) else None


class RowState(ABC):
    """The variables that hold a chunk's rows, and what is known of the steps on them."""

    def __init__(self, script: Script, load: ReadCall) -> None:
        self.script = script
        self.load = load
        self.names: set[str] = set()
        # What those variables would hold if the table were taken whole.
        self.sizes: dict[str, TableSummary | None] = {}
        # A chunk's dtype may be narrower than the whole's, until the chunks are joined.
        self.wavering = False
        self.filtered_after_wavering = False
        self.filters = 0
        # A step's dtype isn't proved to come out as the whole's even then.
        self.unproved: str = ""
        # A merge has numbered the rows afresh in each chunk.
        self.renumbered = False
        self.categorical = False
        # Values that are assigned to a column although they may lack some of its rows.
        self.partial: set[ast.AST] = set()
        # Edits that make a step settle in every chunk what pandas settles once for the whole.
        self.pins: dict[ast.AST, list[Edit]] = {}
        # The calls of the user's functions that are row-wise, and those being followed now.
        self.followed: dict[ast.AST, OwnCall] = {}
        self.calls: list[OwnCall] = []
        # The variables of the function being followed that hold one value.
        self._singles: set[str] = set()
        self._labels = Origins(load.call, RELABELLING)
        self._selections = Origins(load.call, SELECTING, masks=True)

    @abstractmethod
    def holds(self, node: ast.AST) -> bool:
        """Whether an expression is a table or array with a row for some of the chunk's."""

    @abstractmethod
    def combines(
        self, node: ast.expr, operands: Sequence[ast.expr], options: Sequence[ast.expr] = ()
    ) -> bool:
        """Whether a step's arguments are the same rows, and else single values."""

    @abstractmethod
    def method(self, call: ast.Call, method: str) -> bool:
        """Whether a method of a frame or column works row by row."""

    @abstractmethod
    def fills(self, table: ast.expr, value: ast.expr) -> bool:
        """Whether a value can be assigned to a column of a table, a chunk at a time."""

    @abstractmethod
    def locates(self, key: ast.expr) -> bool:
        """Whether a key of ``loc`` is ``[mask]``, ``[mask, columns]`` or ``[:, columns]``."""

    def is_value(self, node: ast.expr) -> bool:
        return self.holds(node) if self.touches(node) else self.is_single(node)

    def is_labels(self, key: ast.expr) -> bool:
        value = self.script.constant(key)
        labels = value if isinstance(value, list) else [value]
        return all(type(label) in (str, int) for label in labels)

    def touches(self, node: ast.AST) -> bool:
        held = any(self.script.flow.may_read(node, name) for name in self.names)
        return held or any(inner is self.load.call for inner in ast.walk(node))

    def is_fixed(self, node: ast.AST) -> bool:
        """Whether an expression is the same for every chunk."""
        return not self.touches(node) and is_steady(node)

    def is_single(self, node: ast.expr) -> bool:
        """Whether an expression that has none of the rows is one number or text."""
        match node:
            case ast.Name(name) if name in self._singles:
                return True
            case ast.BinOp(left, _, right):
                return self.is_single(left) and self.is_single(right)
            case ast.UnaryOp(_, operand):
                return self.is_single(operand)
            case ast.Call(function, given, []) if ufunc_at(self.script, function):
                return all(map(self.is_single, given))
        value = self.script.constant(node)
        value = self.script.lookup(node) if value is UNKNOWN else value
        return value is None or isinstance(value, str | Number)

    def size_of(self, node: ast.expr) -> TableSummary | None:
        if node in self.followed:
            return self.followed[node].size
        return self.script.result(node) or self.sizes.get(getattr(node, "id", ""))

    def is_array(self, node: ast.expr) -> bool:
        size = self.size_of(node)
        return size is not None and size.kind == "numpy.ndarray"

    def lines_up(self, node: ast.AST) -> bool:
        """Whether the rows that code combines meet the same others in a chunk as in the whole."""
        parts = (inner for inner in ast.walk(node) if isinstance(inner, ast.expr))
        by_position = any(self.is_array(part) and self.touches(part) for part in parts)
        mixed = by_position and self._selections.are_mixed(node)
        return not mixed and not self._labels.are_mixed(node)

    def changes_an_argument(self, node: ast.AST) -> bool:
        """Whether code calls a function that may change a frame which it is given."""
        calls = (self.followed.get(inner) for inner in ast.walk(node))
        return any(call and call.changes_argument for call in calls)

    def bind(self, name: str, value: ast.expr) -> None:
        self.sizes[name] = self.size_of(value)
        self.note_origin(name, value)
        self.names.add(name)

    def bind_fixed(self, name: str, value: ast.expr) -> None:
        single = self.is_single(value)
        self.forget({name})
        self.sizes.pop(name, None)
        self._singles = self._singles | {name} if single else self._singles - {name}

    def note_origin(self, name: str, value: ast.expr) -> None:
        self._labels.note(name, value)
        self._selections.note(name, value)

    def lose_track(self, values: Iterable[ast.expr]) -> None:
        """The frames that these name have other rows now, which line up with no others."""
        for name in (n for value in values for n in ast.walk(value) if isinstance(n, ast.Name)):
            if name.id in self.names:
                self._labels.renew(name)
                self._selections.renew(name)

    def forget(self, names: set[str]) -> None:
        self.names -= names
        self._labels.forget(names)
        self._selections.forget(names)

    @contextmanager
    def inside(self, call: OwnCall, moving: Mapping[str, ast.expr]) -> Iterator[None]:
        """Go by a function's own variables, of which ``moving`` are given rows."""
        outer = self.names, self.sizes, self._singles, self.calls
        labels, selections = self._labels, self._selections
        fixed = {name: value for name, value in call.arguments.items() if name not in moving}
        self._singles = {name for name, value in fixed.items() if self.is_single(value)}
        self.sizes = {name: self.size_of(value) for name, value in moving.items()}
        self.names, self.calls = set(moving), [*self.calls, call]
        self._labels, self._selections = labels.inside(moving), selections.inside(moving)
        try:
            yield
        finally:
            labels.note_call(call.node, self._labels, call.result)
            selections.note_call(call.node, self._selections, call.result)
            self.names, self.sizes, self._singles, self.calls = outer
            self._labels, self._selections = labels, selections
